/* The rules and per-step coefficients of Adam and AdamW. The formula is in kernels/update.inc. */
#include "optimizer.h"

#include <float.h>

static fstep_status check(const fstep_hyper *hyper, fstep_error *error) {
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_DECAY_FACTOR, "betas", hyper->beta1));
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_DECAY_FACTOR, "betas", hyper->beta2));
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_EPSILON, "eps", hyper->eps));
    if ((unsigned)hyper->variant > FSTEP_HUGGINGFACE) {
        return fstep_fail(error, FSTEP_BAD_CHOICE, "variant");
    }
    return FSTEP_OK;
}

static size_t moment_count(const fstep_hyper *hyper) { return hyper->amsgrad ? 3 : 2; }

/* The second moment never exceeds the largest square that it has seen, so only that must fit. */
static float gradient_limit(const fstep_group *group) {
    (void)group;
    return FSTEP_SAFE_GRADIENT;
}

/* Sets up a moving average. Returns its bias correction, 1 - beta^step, or 1 for step 0. */
FSTEP_NOINLINE static double average(double beta, uint64_t step, fstep_average *c) {
    c->keep = (float)beta;
    c->gain = (float)(1 - beta);
    double power = step ? 1 : 0;
    for (; step; step >>= 1, beta *= beta) {
        if (step & 1) {
            power *= beta;
        }
    }
    return 1 - power;
}

/* Both variants, with or without bias correction, reduce to one formula:
 *     w = keep * w - step_size * m / (sqrt(v) + eps) */
static inline __attribute__((always_inline)) void derive(const fstep_slot *slot, double keep,
                                                         fstep_adam_coefficients *c) {
    const fstep_hyper *hyper = &slot->group->hyper;
    const uint64_t step = hyper->correct_bias ? fstep_next_count(slot->step) : 0;
    const double root = (double)__builtin_sqrtf((float)average(hyper->beta2, step, &c->second));
    double step_size = slot->group->progress.lr * (root / average(hyper->beta1, step, &c->first));
    double eps = hyper->eps;
    if (hyper->variant == FSTEP_TORCH) {
        eps *= root;
    } else {
        step_size *= keep;
    }
    c->keep = (float)keep;
    c->step_size = (float)step_size;
    c->eps = (float)eps > FLT_MIN ? (float)eps : FLT_MIN;
    /* The largest change comes with a first moment of 2^64, and a second of zero. */
    c->plain =
        !hyper->amsgrad && __builtin_fabsf(c->step_size) < c->eps * (FSTEP_SAFE_CHANGE / 0x1p64f);
}

static void derive_adam(const fstep_slot *slot, fstep_coefficients *c) {
    derive(slot, 1, &c->adam);
    c->adam.weight_decay = (float)slot->group->hyper.weight_decay;
}

static void derive_adamw(const fstep_slot *slot, fstep_coefficients *c) {
    derive(slot, 1 - slot->group->progress.lr * slot->group->hyper.weight_decay, &c->adam);
}

const fstep_algorithm *fstep_adam(void) {
    static const fstep_algorithm adam = {
        .defaults = {.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .correct_bias = true},
        .id = FSTEP_ADAM,
        .check = check,
        .moment_count = moment_count,
        .gradient_limit = gradient_limit,
        .derive = derive_adam,
        .update = FSTEP_KERNEL_TABLE(adam),
    };
    return &adam;
}

const fstep_algorithm *fstep_adamw(void) {
    static const fstep_algorithm adamw = {
        .defaults = {.lr = 1e-3,
                     .weight_decay = 1e-2,
                     .beta1 = 0.9,
                     .beta2 = 0.999,
                     .eps = 1e-8,
                     .correct_bias = true},
        .id = FSTEP_ADAMW,
        .check = check,
        .moment_count = moment_count,
        .gradient_limit = gradient_limit,
        .derive = derive_adamw,
        .update = FSTEP_KERNEL_TABLE(adamw),
    };
    return &adamw;
}
