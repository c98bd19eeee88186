/* A group's hyperparameters and progress, checked whenever they are set. */
#include "optimizer.h"

static fstep_status check_rate(double rate, const char *name, fstep_error *error) {
    return fstep_within(rate, 0, FSTEP_MAX_RATE) ? FSTEP_OK
                                                 : fstep_fail(error, FSTEP_BAD_RATE, name);
}

fstep_hyper fstep_default_hyper(const fstep_algorithm *algorithm) { return algorithm->defaults; }

fstep_status fstep_check_hyper(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                               fstep_error *error) {
    if (!algorithm || !hyper) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, hyper ? "algorithm" : "hyper");
    }
    FSTEP_TRY(check_rate(hyper->lr, "lr", error));
    FSTEP_TRY(check_rate(hyper->weight_decay, "weight_decay", error));
    FSTEP_TRY(fstep_check_schedule(&hyper->schedule, error));
    return algorithm->check(hyper, error);
}

fstep_group *fstep_next_group(const fstep_optimizer *optimizer, const fstep_group *previous) {
    return previous ? previous->next : optimizer->groups;
}

const fstep_hyper *fstep_get_hyper(const fstep_group *group) { return &group->hyper; }

const fstep_progress *fstep_get_progress(const fstep_group *group) { return &group->progress; }

static fstep_status set_hyper(fstep_optimizer *optimizer, fstep_group *group,
                              const fstep_hyper *hyper, fstep_error *error) {
    const fstep_algorithm *algorithm = optimizer->config.algorithm;
    FSTEP_TRY(fstep_check_hyper(algorithm, hyper, error));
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
    FSTEP_TRY(check_rate(wanted.lr, "lr", error));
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
