/* SGD's rules and per-step coefficients. The formula itself is in kernels/update.inc. */
#include "optimizer.h"

static fstep_status check(const fstep_hyper *hyper, fstep_error *error) {
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_DECAY_FACTOR, "momentum", hyper->momentum));
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_FRACTION, "dampening", hyper->dampening));
    if (hyper->nesterov && (hyper->momentum == 0 || hyper->dampening != 0)) {
        return fstep_fail(error, FSTEP_BAD_NESTEROV, "nesterov");
    }
    return FSTEP_OK;
}

static size_t moment_count(const fstep_hyper *hyper) { return hyper->momentum != 0; }

/* The largest value that may be multiplied by this rate. The sum of two is still finite. */
static float limit_at(float lr) { return FSTEP_SAFE_CHANGE / (lr > 0x1p-24f ? lr : 0x1p-24f); }

/* Momentum can grow to 1 / (1 - momentum) times a gradient. It also outlasts a warm-up, so the
 * limit must suit the rate at the end of one. */
static float gradient_limit(const fstep_group *group) {
    const float now = (float)group->progress.lr, initial = (float)group->hyper.lr;
    const bool carried = group->hyper.momentum != 0 && initial > now;
    const float limit = limit_at(carried ? initial : now) * (float)(1 - group->hyper.momentum);
    return limit > FSTEP_SAFE_GRADIENT ? limit : FSTEP_SAFE_GRADIENT;
}

static void derive(const fstep_slot *slot, fstep_coefficients *c) {
    const fstep_hyper *hyper = &slot->group->hyper;
    c->sgd = (fstep_sgd_coefficients){
        .lr = (float)slot->group->progress.lr,
        .weight_decay = (float)hyper->weight_decay,
        .momentum = {(float)hyper->momentum, slot->warm ? (float)(1 - hyper->dampening) : 1},
        .limit = limit_at((float)slot->group->progress.lr),
        .decays = (float)hyper->weight_decay != 0,
        .nesterov = hyper->nesterov,
    };
}

const fstep_algorithm *fstep_sgd(void) {
    static const fstep_algorithm sgd = {
        .defaults = {.lr = 1e-3},
        .id = FSTEP_SGD,
        .check = check,
        .moment_count = moment_count,
        .gradient_limit = gradient_limit,
        .derive = derive,
        .update = FSTEP_KERNEL_TABLE(sgd),
    };
    return &sgd;
}
