/* AdamW's rules and per-step coefficients. The formula itself is in kernels/update.inc. */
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

/* The second moment never exceeds the largest square that it has seen. */
static float gradient_limit(const fstep_group *group) {
    (void)group;
    return FSTEP_SAFE_GRADIENT;
}

/* 1 - beta^step, by squaring. */
FSTEP_NOINLINE static double bias_correction(double beta, uint64_t step) {
    double power = 1;
    for (; step; step >>= 1, beta *= beta) {
        if (step & 1) {
            power *= beta;
        }
    }
    return 1 - power;
}

/* Both variants, with or without bias correction, reduce to one formula:
 *     w = keep * w - step_size * m / (sqrt(v) + eps) */
static void derive(const fstep_slot *slot, fstep_coefficients *c) {
    const fstep_hyper *hyper = &slot->group->hyper;
    const double lr = slot->group->progress.lr;
    const double keep = 1 - lr * hyper->weight_decay;
    double step_size = lr, eps = hyper->eps;
    if (hyper->correct_bias) {
        const uint64_t step = fstep_next_count(slot->step);
        const double root = (double)__builtin_sqrtf((float)bias_correction(hyper->beta2, step));
        step_size *= root / bias_correction(hyper->beta1, step);
        eps *= hyper->variant == FSTEP_TORCH ? root : 1;
    }
    c->adamw = (fstep_adamw_coefficients){
        .beta1 = (float)hyper->beta1,
        .gain1 = (float)(1 - hyper->beta1),
        .beta2 = (float)hyper->beta2,
        .gain2 = (float)(1 - hyper->beta2),
        .eps = (float)eps > FLT_MIN ? (float)eps : FLT_MIN,
        .keep = (float)keep,
        .step_size = (float)(hyper->variant == FSTEP_TORCH ? step_size : step_size * keep),
        .amsgrad = hyper->amsgrad,
    };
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
        .derive = derive,
        .update = FSTEP_KERNEL_TABLE(adamw),
    };
    return &adamw;
}
