/* Counts the instructions and the stack of whole calls to fstep_step, on QEMU's mps2-an386. */
#include "board.h"
#include "firmstep.h"
#include "firmware_meter.h"

enum {
    TENSORS = 4,
    WEIGHTS = 2410,
    STEPS = 20
};

static float weights[WEIGHTS], gradient[WEIGHTS];
static fstep_tensor parameters[TENSORS], gradients[TENSORS];
static unsigned char arena[FSTEP_ARENA_BOUND(1, TENSORS, 13, WEIGHTS, 2, FSTEP_FLOAT32)];

/* A 64-32-10 network. */
static void describe(fstep_tensor *tensors, float *data) {
    static const char *const names[] = {"hidden.weight", "hidden.bias", "output.weight",
                                        "output.bias"};
    static const size_t sizes[TENSORS][2] = {{32, 64}, {32, 1}, {10, 32}, {10, 1}};
    for (size_t t = 0; t < TENSORS; data += sizes[t][0] * sizes[t][1], ++t) {
        tensors[t] = (fstep_tensor){names[t], data, FSTEP_FLOAT32, 2 - t % 2, sizes[t], NULL};
    }
}

static void fill(float *values) {
    static uint32_t seed;
    for (size_t i = 0; i < WEIGHTS; ++i) {
        seed = seed * 1664525u + 1013904223u;
        values[i] = (float)(int32_t)seed * 0x1p-31f;
    }
}

static void check(fstep_status status) {
    if (status != FSTEP_OK) {
        board_exit((int)status);
    }
}

static void measure(const char *label, const fstep_algorithm *algorithm, const fstep_codec *state,
                    double momentum, double max_grad_norm) {
    const fstep_config config = {algorithm, state, .max_grad_norm = max_grad_norm};
    fstep_group_spec group = {fstep_default_hyper(algorithm), parameters, TENSORS, NULL};
    group.hyper.momentum = momentum;
    fstep_optimizer *optimizer;
    check(fstep_create(&config, &group, 1, arena, sizeof arena, &optimizer, NULL));

    meter cost = {0};
    for (int step = 0; step < STEPS; ++step) {
        fill(gradient);
        MEASURE(cost, check(fstep_step(optimizer, gradients, TENSORS, NULL, NULL)));
    }
    board_print(label);
    board_print_number("\t", cost.instructions);
    board_print_number("\t", STEPS * WEIGHTS);
    board_print_number("\t", cost.stack);
    board_print("\n");
}

int main(void) {
    describe(parameters, weights);
    describe(gradients, gradient);
    fill(weights);
    measure("AdamW", fstep_adamw(), NULL, 0, 0);
    measure("AdamW, clipped", fstep_adamw(), NULL, 0, 1);
    measure("AdamW, bfloat16 state", fstep_adamw(), fstep_bfloat16_state(), 0, 0);
    measure("AdamW, int8 state", fstep_adamw(), fstep_int8_state(), 0, 0);
    measure("SGD", fstep_sgd(), NULL, 0, 0);
    measure("SGD with momentum", fstep_sgd(), NULL, 0.9, 0);
    return 0;
}
