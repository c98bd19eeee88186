// What the C++ sample in docs/executorch.md takes for granted. Its step must move the weight.
#include "firmstep_executorch.hpp"

#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/runtime.h>

using executorch::runtime::Error;

static Error sample(const firmstep::NamedTensors &parameters,
                    const firmstep::NamedTensors &gradients) {
#include "sample.inc"
    return Error::Ok;
}

int main() {
    executorch::runtime::runtime_init();
    float w = 1, g = 1;
    const auto weight = executorch::extension::from_blob(&w, {1});
    const auto gradient = executorch::extension::from_blob(&g, {1});
    return sample({{"w", *weight}}, {{"w", *gradient}}) != Error::Ok || w > 0.998f;
}
