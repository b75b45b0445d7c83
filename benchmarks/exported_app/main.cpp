// Runs a model through the C++ wrapper, on the arguments of example.c: SIZE=N ... INPUT ... OUTPUT ...
#include <fstream>
#include <iterator>
#include <map>

#include "model.hpp"

namespace model = tilewright::model;

int main(int argc, char **argv) {
    const model_description &about = model::description();
    char **paths = argv + argc - about.input_count - about.output_count;
    std::map<std::string, std::int64_t> sizes;
    for (std::string word : std::vector<std::string>(argv + 1, paths))
        sizes[word.substr(0, word.rfind('='))] = std::stoll(word.substr(word.rfind('=') + 1));

    std::vector<std::string> files(about.input_count);
    std::vector<model::Shape> shapes(about.input_count);
    std::vector<model::View> inputs;
    for (std::size_t k = 0; k < about.input_count; k++) {
        const model_port &port = model::input(k);
        std::ifstream file(*paths++, std::ios::binary);
        files[k].assign(std::istreambuf_iterator<char>(file), {});
        for (int i = 0; i < port.ndim; i++)
            shapes[k].push_back(port.size_names[i] ? sizes.at(port.size_names[i]) : port.shape[i]);
        inputs.push_back(model_tensor{
            files[k].data(), {MODEL_CPU, 0}, port.ndim, port.dtype, shapes[k].data(), nullptr, 0});
    }
    std::size_t k = 0;
    for (const model::Tensor &output : model::Instance().run(inputs)) {
        std::streamsize bytes = output.size() * model::output(k++).element_bytes;
        std::ofstream(*paths++, std::ios::binary)
            .write(static_cast<const char *>(output.dlpack().data), bytes);
    }
}
