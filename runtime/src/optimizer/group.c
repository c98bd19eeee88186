/* A group's hyperparameters and progress, checked whenever they are set. */
#include "optimizer.h"

#include <float.h>

fstep_status fstep_check_range(fstep_error *error, fstep_reason reason, const char *name,
                               double value) {
    static const struct {
        float low, high;
    } ranges[] = {
        [FSTEP_BAD_RATE - FSTEP_BAD_RATE] = {0, 1e9f}, /* keeps every product of settings finite */
        [FSTEP_BAD_DECAY_FACTOR - FSTEP_BAD_RATE] = {0, 1 - 0x1p-24f}, /* below 1 in float32 too */
        [FSTEP_BAD_FRACTION - FSTEP_BAD_RATE] = {0, 1},
        [FSTEP_BAD_EPSILON - FSTEP_BAD_RATE] = {FLT_MIN, 1e9f},
        [FSTEP_BAD_NORM - FSTEP_BAD_RATE] = {0, __builtin_inff()},
    };
    const size_t row = (size_t)reason - FSTEP_BAD_RATE;
    const bool within = value >= (double)ranges[row].low && value <= (double)ranges[row].high;
    return within ? FSTEP_OK : fstep_fail(error, reason, name); /* NaN is not */
}

fstep_hyper fstep_default_hyper(const fstep_algorithm *algorithm) { return algorithm->defaults; }

fstep_status fstep_check_ranges(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                                fstep_error *error) {
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_RATE, "lr", hyper->lr));
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_RATE, "weight_decay", hyper->weight_decay));
    FSTEP_TRY(fstep_refuse_if(error, fstep_schedule_fault(&hyper->schedule), "schedule"));
    return algorithm->check(hyper, error);
}

/* Decay multiplies a weight by 1 - lr * weight_decay, which must not fall below -1. Nesterov's step
 * is up to half as long again. Adam's does not grow with the weight at all. */
fstep_status fstep_check_decay(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                               double lr, fstep_error *error) {
    const bool diverges =
        algorithm->id != FSTEP_ADAM && lr * hyper->weight_decay > (hyper->nesterov ? 4.0 / 3 : 2);
    return diverges ? fstep_fail(error, FSTEP_DECAY_DIVERGES, "lr") : FSTEP_OK;
}

static fstep_status check_given(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                                fstep_error *error) {
    if (!algorithm || !hyper) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, hyper ? "algorithm" : "hyper");
    }
    return FSTEP_OK;
}

fstep_status fstep_check_hyper(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                               fstep_error *error) {
    FSTEP_TRY(check_given(algorithm, hyper, error));
    return fstep_check_ranges(algorithm, hyper, error);
}

fstep_status fstep_check_lr(const fstep_algorithm *algorithm, const fstep_hyper *hyper, double lr,
                            fstep_error *error) {
    FSTEP_TRY(check_given(algorithm, hyper, error));
    FSTEP_TRY(fstep_check_range(error, FSTEP_BAD_RATE, "lr", lr));
    return fstep_check_decay(algorithm, hyper, lr, error);
}

fstep_group *fstep_next_group(const fstep_optimizer *optimizer, const fstep_group *previous) {
    return previous ? previous->next : optimizer->groups;
}

const fstep_hyper *fstep_get_hyper(const fstep_group *group) { return &group->hyper; }

const fstep_progress *fstep_get_progress(const fstep_group *group) { return &group->progress; }

static fstep_status set_hyper(fstep_optimizer *optimizer, fstep_group *group,
                              const fstep_hyper *hyper, fstep_error *error) {
    const fstep_algorithm *algorithm = optimizer->config.algorithm;
    if (hyper->schedule.kind != FSTEP_NO_SCHEDULE) { /* which peaks at the initial rate */
        FSTEP_TRY(fstep_check_decay(algorithm, hyper, hyper->lr, error));
    }
    const fstep_hyper before = group->hyper;
    if (hyper->amsgrad != before.amsgrad) {
        return fstep_fail(error, FSTEP_FIXED_SETTING, "amsgrad");
    }
    group->hyper = *hyper;
    const bool grows = algorithm->moment_count(hyper) > algorithm->moment_count(&before);
    const fstep_status status =
        grows && !optimizer->config.defer_state ? fstep_allocate_state(optimizer, error) : FSTEP_OK;
    if (status != FSTEP_OK) {
        group->hyper = before;
    }
    return status;
}

fstep_status fstep_set_group(fstep_optimizer *optimizer, fstep_group *group,
                             const fstep_hyper *hyper, const fstep_progress *progress,
                             fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    if (!group) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "group");
    }
    const fstep_progress wanted = progress ? *progress : group->progress;
    const fstep_algorithm *algorithm = optimizer->config.algorithm;
    FSTEP_TRY(hyper ? fstep_check_ranges(algorithm, hyper, error) : FSTEP_OK);
    FSTEP_TRY(fstep_check_lr(algorithm, hyper ? hyper : &group->hyper, wanted.lr, error));
    if (hyper) {
        FSTEP_TRY(set_hyper(optimizer, group, hyper, error));
    }
    group->progress = wanted;
    return FSTEP_OK;
}

fstep_status fstep_set_lr(fstep_optimizer *optimizer, fstep_group *group, double lr,
                          fstep_error *error) {
    const fstep_progress progress = {group ? group->progress.step : 0, lr};
    return fstep_set_group(optimizer, group, NULL, &progress, error);
}
