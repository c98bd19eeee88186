// The C++ adapter, on ExecuTorch's own tensors. Prints each check that fails.
#include "firmstep_executorch.hpp"

#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/runtime.h>

#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::runtime::Error;
using firmstep::Group;
using firmstep::NamedTensors;
using firmstep::Optimizer;

namespace {

int failures = 0;
size_t allocations = 0;

#define CHECK(condition) (void)((condition) || (++failures, std::printf("line %d\n", __LINE__)))

bool near(float value, double expected) { return std::fabs(value - expected) < 1e-6; }

fstep_hyper with_lr(const fstep_algorithm *algorithm, double lr) {
    fstep_hyper hyper = fstep_default_hyper(algorithm);
    hyper.lr = lr;
    hyper.weight_decay = 0;
    return hyper;
}

void groups_step_without_allocating_and_outlive_their_descriptions() {
    float a = 1, b = 1, g = 1;
    Optimizer optimizer(fstep_adamw());
    unsigned char arena[4096];
    {
        const std::string names = "ab"; // views of it have no terminator
        const std::string_view view = names;
        const auto first = from_blob(&a, {1}), second = from_blob(&b, {});
        const NamedTensors fast{{view.substr(0, 1), *first}}, slow{{view.substr(1), *second}};
        Group groups[] = {{fast, with_lr(fstep_adamw(), 0.1)},
                          {slow, with_lr(fstep_adamw(), 0.01)}};
        groups[1].hyper.weight_decay = 1e-6;
        const size_t before = allocations;
        CHECK(optimizer.init(groups, arena, sizeof arena) == Error::Ok);
        CHECK(optimizer.init(groups, arena, sizeof arena) == Error::InvalidArgument);
        CHECK(allocations == before);
    }
    const auto vector = from_blob(&g, {1}), scalar = from_blob(&g, {});
    const NamedTensors both{{"a", *vector}, {"b", *scalar}}, one{{"a", *vector}};
    const size_t before = allocations;
    CHECK(before > 0);
    CHECK(optimizer.step(both) == Error::Ok && near(a, 0.9) && near(b, 0.99));
    g = -1;
    CHECK(optimizer.set_lr(1e7) == Error::InvalidArgument); // too much for the second group's decay
    CHECK(optimizer.step(one) == Error::Ok && near(a, 0.9052632) && near(b, 0.99));
    CHECK(optimizer.set_lr(NAN) == Error::InvalidArgument);
    CHECK(optimizer.set_lr(0) == Error::Ok);
    CHECK(optimizer.step(both) == Error::Ok && near(a, 0.9052632) && near(b, 0.99));
    CHECK(allocations == before);
}

void the_plan_is_exact_at_any_alignment() {
    float weights[70] = {};
    const auto w = from_blob(weights, {6, 10}), b = from_blob(weights + 60, {10});
    const auto empty = from_blob(nullptr, {3, 0});
    const NamedTensors parameters{{"w", *w}, {"b", *b}, {"empty", *empty}};
    const Group all{parameters, with_lr(fstep_adamw(), 0.1)};
    const size_t required = *Optimizer(fstep_adamw()).plan(all);
    for (size_t offset = 0; offset < 64; ++offset) {
        Optimizer optimizer(fstep_adamw());
        for (size_t size = 0; size <= required; ++size) {
            std::vector<unsigned char> arena(offset + size);
            const Error result = optimizer.init(all, arena.data() + offset, size);
            CHECK(result == (size < required ? Error::MemoryAllocationFailed : Error::Ok));
            CHECK(size == required || (optimizer.error().required == required &&
                                       optimizer.error().available == size && !optimizer.handle()));
        }
    }
}

void bad_gradients_are_named_and_change_nothing() {
    float first[6] = {}, second[6] = {}, values[12] = {1, 2, 3, 4, 5, 6}, infinite[6] = {};
    infinite[5] = INFINITY;
    const auto a = from_blob(first, {2, 3}), b = from_blob(second, {2, 3});
    const auto transposed = from_blob(values, {2, 3}, {1, 2});
    const NamedTensors parameters{{"a", *a}, {"b", *b}};
    Optimizer optimizer(fstep_sgd());
    CHECK(optimizer.step(parameters) == Error::InvalidArgument);
    CHECK(optimizer.set_lr(1) == Error::InvalidArgument);
    unsigned char arena[4096];
    CHECK(optimizer.init(Group{parameters, with_lr(fstep_sgd(), 1)}, arena, sizeof arena) ==
          Error::Ok);

    for (const auto &bad :
         {from_blob(values, {2, 3}, ScalarType::Double),
          from_blob(values, {2, 3}, ScalarType::Half), from_blob(values, {2, 3}, ScalarType::Int),
          from_blob(values, {3, 2}), from_blob(values, {2, 2}), from_blob(nullptr, {0}),
          from_blob(infinite, {2, 3}), from_blob(values, {1, 1, 1, 1, 1, 1, 1, 2, 3}), a}) {
        CHECK(optimizer.step({{"a", *transposed}, {"b", *bad}}) == Error::InvalidArgument);
        CHECK(optimizer.error().subject == std::string("b"));
    }
    for (const std::string &name :
         {std::string("c"), std::string("b\0c", 3), std::string(5000, 'b')}) {
        const NamedTensors extra{{"a", *transposed}, {"b", *transposed}, {name, *transposed}};
        CHECK(optimizer.step(extra) == Error::InvalidArgument);
    }
    CHECK(std::count(first, first + 6, 0.0f) == 6 && std::count(second, second + 6, 0.0f) == 6);

    const float expected[] = {-1, -3, -5, -2, -4, -6};
    CHECK(optimizer.step({{"a", *transposed}}) == Error::Ok);
    CHECK(std::equal(first, first + 6, expected));
}

void more_gradients_than_were_planned_are_refused() {
    float a = 1, b = 1, g = 1;
    const auto first = from_blob(&a, {}), gradient = from_blob(&g, {});
    const NamedTensors parameters{{"a", *first}};
    const fstep_hyper hyper = with_lr(fstep_sgd(), 1);
    Optimizer optimizer(fstep_sgd());
    unsigned char arena[4096];
    CHECK(optimizer.init(Group{parameters, hyper}, arena, sizeof arena) == Error::Ok);
    const fstep_tensor later{"b", &b, FSTEP_FLOAT32, 0, nullptr, nullptr};
    const fstep_group_spec group{hyper, &later, 1, nullptr};
    CHECK(fstep_add_groups(optimizer.handle(), &group, 1, nullptr) == FSTEP_OK);
    CHECK(optimizer.step({{"a", *gradient}, {"b", *gradient}}) == Error::InvalidArgument);
    CHECK(optimizer.step({{"b", *gradient}}) == Error::Ok && a == 1 && b == 0);
}

} // namespace

void *operator new(size_t size) { return ++allocations, std::malloc(size); }
void operator delete(void *block) noexcept { std::free(block); }
void operator delete(void *block, size_t) noexcept { std::free(block); }

int main() {
    executorch::runtime::runtime_init();
    groups_step_without_allocating_and_outlive_their_descriptions();
    the_plan_is_exact_at_any_alignment();
    bad_gradients_are_named_and_change_nothing();
    more_gradients_than_were_planned_are_refused();
    return failures != 0;
}
