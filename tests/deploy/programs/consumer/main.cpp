// Three models in one program, of which two are linked statically.
#include <array>
#include <iostream>

#include "doubler.hpp"
#include "lookup.hpp"
// From here on, a tensor is DLPack's own type.
#include <dlpack/dlpack.h>

#include "sums.hpp"

namespace tw = tilewright;

template <class Elements> void print(const Elements &elements) {
    for (auto x : elements) std::cout << x << ' ';
    std::cout << '\n';
}

template <class Error, class Action> void print_refusal(Action action) {
    try {
        action();
    } catch (const Error &error) {
        std::cout << error.status() << ' ' << error.what() << '\n';
    }
}

int main() {
    tw::doubler::Instance doubler;
    const std::vector<float> x{1, 2, 3, 4};
    std::array<float, 4> y{};
    doubler.run({x}, {y});
    print(y);
    auto twice = doubler.run({doubler.run({x})[0]});
    print(std::vector<float>(twice[0].data<float>(), twice[0].data<float>() + twice[0].size()));

    doubler_instance *plain;
    const void *from = x.data();
    void *to = y.data();
    y = {};
    if (doubler_create(nullptr, &plain, nullptr) || doubler_run(plain, &from, 1, &to, 1, nullptr)) return 1;
    doubler_destroy(plain);
    print(y);

    tw::lookup::Options options;
    options.threads = 1;
    tw::lookup::Instance lookup(options);
    std::vector<std::int64_t> ids{2, 0};
    auto rows = lookup.run({{ids, {2}}});
    print(rows[0].shape());
    print(std::vector<float>(rows[0].data<float>(), rows[0].data<float>() + rows[0].size()));

    std::int64_t shape[] = {2, 2}, transposed[] = {1, 2};
    DLTensor matrix{const_cast<float *>(x.data()), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, transposed, 0};
    std::array<float, 2> totals{};
    tw::sums::Instance().run({matrix}, {{totals.data(), totals.size(), {2}}});
    print(totals);
    std::cout << tw::sums::input(0).size_names[0] << ' ' << tw::sums::output(0).type_name << '\n';

    print_refusal<tw::doubler::Error>([&] { doubler.run({ids}); });
    print_refusal<tw::doubler::Error>([&] { doubler.run({totals}); });
    print_refusal<tw::doubler::Error>([&] { doubler.run({y}, {x}); });
    print_refusal<tw::doubler::Error>([&] { doubler.run({x, x}); });
    print_refusal<tw::doubler::Error>([&] { twice[0].data<std::uint32_t>(); });
    print_refusal<tw::lookup::Error>([&] { lookup.run({{ids, {1, 2}}}); });
    options.weights_path = "/dev/null";
    print_refusal<tw::lookup::Error>([&] { tw::lookup::Instance{options}; });
}
