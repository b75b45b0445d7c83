// A model compiled by Tilewright, for C++17. It wraps @name@.h, and throws Error where that returns a status.
//
//     tilewright::@name@::Instance instance;
//     auto outputs = instance.run({image});  // or, with dynamic shapes, {{ids, {1, 12}}}
//     const float *scores = outputs[0].data<float>();
#ifndef TW_HPP_INCLUDED
#define TW_HPP_INCLUDED

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "@name@.h"

namespace tilewright::@name@ {

using Shape = std::vector<std::int64_t>;

class Error : public std::runtime_error {
public:
    Error(tw_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
    tw_status status() const noexcept { return status_; }

private:
    tw_status status_;
};

namespace detail {

template <class Function, class... Arguments> void call(Function function, Arguments... arguments) {
    tw_error error;
    if (tw_status status = function(arguments..., &error)) throw Error(status, error.message);
}

// Where C++ has no such type, as for float16, unsigned integers of the same size hold the bits.
template <class T> bool holds(tw_dtype dtype) {
    static_assert(std::is_arithmetic_v<T>, "elements are numbers");
    constexpr int code = std::is_same_v<T, bool> ? 6
        : std::is_floating_point_v<T>            ? 2
        : std::is_signed_v<T>                    ? 0
                                                 : 1;
    bool is_native = dtype.bits >= 8 && (dtype.code < 2 || (dtype.code == 2 && dtype.bits > 16));
    return (dtype.bits + 7u) / 8 == sizeof(T) && (dtype.code == code || (code == 1 && !is_native));
}

inline std::size_t elements(const tw_tensor &tensor) {
    std::size_t count = 1;
    for (int i = 0; i < tensor.ndim; i++) count *= static_cast<std::size_t>(tensor.shape[i]);
    return count;
}

template <class Function> const tw_port &port(Function function, std::size_t index) {
    const tw_port *found;
    call(function, index, &found);
    return *found;
}

}  // namespace detail

inline const tw_description &description() {
    const tw_description *found;
    detail::call(tw_describe, &found);
    return *found;
}

inline const tw_port &input(std::size_t index) { return detail::port(tw_input, index); }
inline const tw_port &output(std::size_t index) { return detail::port(tw_output, index); }

// An output, which owns its elements.
class Tensor {
public:
    Tensor() = default;
    Tensor(Tensor &&other) noexcept : tensor_(std::exchange(other.tensor_, tw_tensor{})) {}
    Tensor &operator=(Tensor other) noexcept { return std::swap(tensor_, other.tensor_), *this; }
    ~Tensor() { tw_release(&tensor_, 1); }

    const tw_tensor &dlpack() const noexcept { return tensor_; }
    Shape shape() const { return Shape(tensor_.shape, tensor_.shape + tensor_.ndim); }
    std::size_t size() const noexcept { return tensor_.data ? detail::elements(tensor_) : 0; }

    template <class T> T *data() const {
        if (!detail::holds<std::remove_cv_t<T>>(tensor_.dtype))
            throw Error(TW_BAD_ARGUMENT, "the tensor's elements have another type. Its port names it.");
        return static_cast<T *>(tensor_.data);
    }

private:
    friend class Instance;
    tw_tensor tensor_{};
};

// An argument, which refers to the caller's elements. It needs a shape only if that is dynamic.
class View {
public:
    View(const tw_tensor &tensor) : tensor_(tensor) {}
    View(const Tensor &tensor) : tensor_(tensor.dlpack()) {}

    template <class T>
    View(T *data, std::size_t count)
        : count_(count), holds_(detail::holds<std::remove_cv_t<T>>), is_constant_(std::is_const_v<T>) {
        tensor_.data = const_cast<std::remove_cv_t<T> *>(data);
    }
    template <class T> View(T *data, std::size_t count, Shape shape) : View(data, count) {
        shape_ = std::move(shape);
    }

    // Of a vector, an array, a span, or the like.
    template <class Elements, class = decltype(std::declval<Elements &>().data())>
    View(Elements &&elements) : View(elements.data(), elements.size()) {}
    template <class Elements, class = decltype(std::declval<Elements &>().data())>
    View(Elements &&elements, Shape shape) : View(elements.data(), elements.size(), std::move(shape)) {}

private:
    friend class Instance;

    tw_tensor bound(const tw_port &port, bool is_written) const {
        if (!holds_) return tensor_;
        auto refuse = [&](const std::string &why) {
            throw Error(TW_BAD_ARGUMENT, "'" + (port.name + ("' " + why)));
        };
        if (!holds_(port.dtype)) refuse(std::string("must be ") + port.type_name + ".");
        if (is_written && is_constant_) refuse("is an output or a state, so its elements cannot be const.");
        if (shape_ && shape_->size() != static_cast<std::size_t>(port.ndim))
            refuse("must have " + std::to_string(port.ndim) + " dimensions.");
        tw_tensor tensor;
        detail::call(tw_wrap, &port, tensor_.data, shape_ ? shape_->data() : nullptr, &tensor);
        if (std::size_t wanted = detail::elements(tensor); wanted != count_)
            refuse("has " + std::to_string(count_) + " elements, but its shape has " +
                std::to_string(wanted) + ".");
        return tensor;
    }

    tw_tensor tensor_{};
    std::size_t count_ = 0;
    std::optional<Shape> shape_;
    bool (*holds_)(tw_dtype) = nullptr;  // null for a whole tensor
    bool is_constant_ = false;
};

// The options of @name@.h, at their defaults.
struct Options : tw_options {
    Options() : tw_options TW_DEFAULT_OPTIONS {}
};

// Several threads may run one instance at once.
class Instance {
public:
    explicit Instance(const Options &options = {}) {
        tw_instance *made;
        detail::call(tw_create, &options, &made);
        instance_.reset(made);
    }

    std::vector<Tensor> run(const std::vector<View> &inputs) const {
        auto given = bound(inputs, input, false);
        std::vector<Tensor> outputs(description().output_count);
        std::vector<tw_tensor> made(outputs.size());
        detail::call(
            tw_run_allocating, instance_.get(), given.data(), given.size(), made.data(), made.size());
        for (std::size_t k = 0; k < made.size(); k++) outputs[k].tensor_ = made[k];
        return outputs;
    }

    void run(const std::vector<View> &inputs, const std::vector<View> &outputs) const {
        auto given = bound(inputs, input, false), wanted = bound(outputs, output, true);
        detail::call(
            tw_run_tensors, instance_.get(), given.data(), given.size(), wanted.data(), wanted.size());
    }

private:
    struct Destroy {
        void operator()(tw_instance *made) const noexcept { tw_destroy(made); }
    };

    static std::vector<tw_tensor> bound(
        const std::vector<View> &views, const tw_port &(*port)(std::size_t), bool are_written) {
        std::vector<tw_tensor> tensors;
        for (const View &view : views) {
            bool is_state = static_cast<std::ptrdiff_t>(tensors.size()) == @state@;  // of a language model
            tensors.push_back(view.bound(port(tensors.size()), are_written || is_state));
        }
        return tensors;
    }

    std::unique_ptr<tw_instance, Destroy> instance_;
};

}  // namespace tilewright::@name@
#endif
