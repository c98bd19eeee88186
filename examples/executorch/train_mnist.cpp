// Trains the program from export_mnist.py with no Python. Run it in the folder that holds its
// files.
#include "firmstep_executorch.hpp"

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::extension::Module;
using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::Result;

namespace {

constexpr int EPOCHS = 3, BATCH = 25, SIDE = 28, DIGITS = 10;

[[noreturn]] void fail(const std::string &message) {
    std::fprintf(stderr, "train_mnist: %s\n", message.c_str());
    std::exit(EXIT_FAILURE);
}

template <typename T> T must(Result<T> result, const std::string &what) {
    if (!result.ok()) {
        fail("cannot " + what + ": " + executorch::runtime::to_string(result.error()));
    }
    return std::move(*result);
}

void must(Error result, const firmstep::Optimizer &optimizer) {
    if (result != Error::Ok) {
        const fstep_error &error = optimizer.error();
        fail(std::string(error.subject ? error.subject : "") + " " +
             fstep_reason_text(error.reason));
    }
}

template <typename T> std::vector<T> read(const std::string &path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    std::vector<T> values(file ? size_t(file.tellg()) / sizeof(T) : 0);
    if (!file.seekg(0).read(reinterpret_cast<char *>(values.data()), values.size() * sizeof(T))) {
        fail("cannot read " + path);
    }
    return values;
}

struct Data {
    explicit Data(const std::string &name)
        : images(read<float>(name + ".images")), labels(read<int64_t>(name + ".labels")) {
        if (labels.empty() || labels.size() % BATCH ||
            images.size() != labels.size() * SIDE * SIDE) {
            fail(name + " must hold whole batches, with one image for each label");
        }
    }

    // Runs the batch that starts at `row`, after any inputs that the method takes first.
    std::vector<EValue> run(Module &module, const char *method, std::vector<EValue> inputs,
                            size_t row) {
        const auto x = from_blob(&images[row * SIDE * SIDE], {BATCH, 1, SIDE, SIDE});
        const auto y = from_blob(&labels[row], {BATCH}, ScalarType::Long);
        inputs.insert(inputs.end(), {x, y});
        return must(module.execute(method, inputs), "run the model");
    }

    std::vector<float> images;
    std::vector<int64_t> labels;
};

double accuracy(Module &module, const std::vector<EValue> &weights, Data &test) {
    size_t correct = 0;
    for (size_t row = 0; row < test.labels.size(); row += BATCH) {
        const auto outputs = test.run(module, "firmstep_evaluate", weights, row);
        const float *logits = outputs[1].toTensor().const_data_ptr<float>();
        for (size_t i = 0; i < BATCH; ++i, logits += DIGITS) {
            correct += std::max_element(logits, logits + DIGITS) - logits == test.labels[row + i];
        }
    }
    return 100.0 * double(correct) / double(test.labels.size());
}

} // namespace

int main() {
    Data train("train"), test("test");
    Module module("mnist.pte");

    // The method's outputs end with its gradients and then its parameters, at fixed addresses.
    // An app that has ExecuTorch's TrainingModule gets the same two maps from it.
    const auto names = must(module.execute("__et_training_fqn_forward"), "load mnist.pte");
    const auto outputs = must(module.get_outputs("forward"), "load the training method");
    const std::vector<EValue> weights(outputs.end() - names.size(), outputs.end());
    firmstep::NamedTensors parameters, gradients;
    for (size_t i = 0; i < names.size(); ++i) {
        parameters.emplace(names[i].toString(), weights[i].toTensor());
        gradients.emplace(names[i].toString(), (outputs.end() - 2 * names.size())[i].toTensor());
    }

    firmstep::Group all{parameters, fstep_default_hyper(fstep_adamw())};
    all.hyper.lr = 3e-3;
    firmstep::Optimizer optimizer(fstep_adamw());
    static unsigned char arena[48 * 1024];
    must(optimizer.init(all, arena, sizeof arena), optimizer);

    for (int epoch = 1; epoch <= EPOCHS; ++epoch) {
        for (size_t row = 0; row < train.labels.size(); row += BATCH) {
            train.run(module, "forward", {}, row);
            must(optimizer.step(gradients), optimizer);
        }
        std::printf("epoch %d: test accuracy %.1f%%\n", epoch, accuracy(module, weights, test));
    }
}
