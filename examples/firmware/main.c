/* Trains on handwritten digits, saves to flash after each epoch, and resumes after a power cut. */
#include "board.h"
#include "firmstep_plan.h"
#include "flash.h"
#include "network.h"

#include <string.h>

enum {
    EPOCHS = 10,
    BATCH = 16,
    STEPS_PER_EPOCH = TRAINING_DIGITS / BATCH,
    STEPS = EPOCHS * STEPS_PER_EPOCH
};

static network weights, gradient;
static unsigned char arena[FIRMSTEP_ARENA_BYTES];
static fstep_error error;

static const size_t HIDDEN_SHAPE[] = {HIDDEN, PIXELS}, OUTPUT_SHAPE[] = {CLASSES, HIDDEN};

#define TENSORS 4
#define DESCRIBE(net)                                                                              \
    {                                                                                              \
        {"hidden.weight", net.hidden_weight, FSTEP_FLOAT32, 2, HIDDEN_SHAPE, NULL},                \
        {"hidden.bias", net.hidden_bias, FSTEP_FLOAT32, 1, HIDDEN_SHAPE, NULL},                    \
        {"output.weight", net.output_weight, FSTEP_FLOAT32, 2, OUTPUT_SHAPE, NULL},                \
        {"output.bias", net.output_bias, FSTEP_FLOAT32, 1, OUTPUT_SHAPE, NULL},                    \
    }

static const fstep_tensor parameters[TENSORS] = DESCRIBE(weights);
static const fstep_tensor gradients[TENSORS] = DESCRIBE(gradient);

static void check(fstep_status status) {
    if (status != FSTEP_OK) {
        board_print(error.subject ? error.subject : "firmstep:");
        board_print(" ");
        board_print(fstep_reason_text(error.reason));
        board_print("\n");
        board_exit(1);
    }
}

static fstep_optimizer *create_optimizer(void) {
    const fstep_config config = {.algorithm = fstep_adamw(), .max_grad_norm = 1};
    fstep_group_spec group = {fstep_default_hyper(config.algorithm), parameters, TENSORS, NULL};
    group.hyper.lr = 0.01;
    group.hyper.schedule = (fstep_schedule){FSTEP_COSINE, STEPS / 20, STEPS};
    fstep_optimizer *optimizer;
    check(fstep_create(&config, &group, 1, arena, sizeof arena, &optimizer, &error));
    return optimizer;
}

/* The batch depends on the step alone, so a resumed run sees the same ones. */
static void train_step(fstep_optimizer *optimizer, size_t step) {
    const digit *batch = &training_digits[step % STEPS_PER_EPOCH * BATCH];
    memset(&gradient, 0, sizeof gradient);
    for (size_t i = 0; i < BATCH; ++i) {
        add_gradient(&weights, &batch[i], 1.0f / BATCH, &gradient);
    }
    check(fstep_step(optimizer, gradients, TENSORS, NULL, &error));
}

static void report(uint64_t step) {
    unsigned right = 0;
    for (size_t i = 0; i < HELD_OUT_DIGITS; ++i) {
        right += classify(&weights, &held_out_digits[i]) == held_out_digits[i].label;
    }
    board_print_number("step ", step);
    board_print_number(": ", right);
    board_print_number(" of ", HELD_OUT_DIGITS);
    board_print(" held-out digits right\n");
}

int main(void) {
    weights = initial_weights;
    fstep_optimizer *optimizer = create_optimizer();
    board_print_number("arena: ", fstep_used_bytes(optimizer));
    board_print_number(" bytes used of ", sizeof arena);
    board_print("\n");

    const fstep_status loaded = fstep_store_load(optimizer, NULL, &flash, &error);
    if (loaded != FSTEP_NOT_FOUND) {
        check(loaded);
        const bool stale = error.reason == FSTEP_MAY_BE_STALE;
        board_print(stale ? "resumed from flash, but a newer save may be lost\n"
                          : "resumed from flash\n");
    }
    const fstep_progress *progress = fstep_get_progress(fstep_next_group(optimizer, NULL));
    report(progress->step);
    while (progress->step < STEPS) {
        train_step(optimizer, (size_t)progress->step);
        if (progress->step % STEPS_PER_EPOCH == 0) {
            check(fstep_store_save(optimizer, NULL, &flash, &error));
            report(progress->step);
        }
    }
    return 0;
}
