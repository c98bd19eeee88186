/* A step is validate, reserve, update. The first two can fail, and are then undone. */
#include "pass.h"

/* ---- Validate and reserve ------------------------------------------------------------------ */

static fstep_status begin(fstep_optimizer *optimizer, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    optimizer->pending.mark = optimizer->arena.low;
    return FSTEP_OK;
}

static fstep_status validate_and_reserve(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                         size_t count, fstep_report *report, fstep_error *error) {
    /* A checkpoint may have brought settings that no other call takes. */
    for (const fstep_group *group = optimizer->groups; group; group = group->next) {
        FSTEP_TRY(fstep_check_decay(optimizer->config.algorithm, &group->hyper, group->progress.lr,
                                    error));
    }
    FSTEP_TRY(fstep_attach_gradients(optimizer, gradients, count, error));
    FSTEP_TRY(fstep_check_values(optimizer, report, error));
    return fstep_reserve_state(optimizer, optimizer->slots, error);
}

fstep_status fstep_prepare(fstep_optimizer *optimizer, const fstep_tensor *gradients, size_t count,
                           fstep_report *report, fstep_error *error) {
    FSTEP_TRY(begin(optimizer, error));
    const fstep_status status = validate_and_reserve(optimizer, gradients, count, report, error);
    if (status != FSTEP_OK) {
        fstep_abort(optimizer);
    }
    return status;
}

void fstep_abort(fstep_optimizer *optimizer) {
    if (!optimizer || !optimizer->pending.mark) {
        return;
    }
    for (fstep_slot *slot = optimizer->slots; slot; slot = slot->next) {
        if (slot->state && slot->state >= optimizer->pending.mark) {
            slot->state = NULL;
        }
        slot->gradient = NULL;
        slot->gather_gradient = false;
    }
    optimizer->arena.low = optimizer->pending.mark;
    __builtin_memset(&optimizer->pending, 0, sizeof optimizer->pending);
}

/* Moves the mark past the new state, since the abort that ends a step releases what lies beyond. */
static void keep_state(fstep_optimizer *optimizer) {
    fstep_clear_state_since(optimizer, optimizer->pending.mark);
    optimizer->pending.mark = optimizer->arena.low;
}

/* ---- Update -------------------------------------------------------------------------------- */

static fstep_status update(fstep_optimizer *optimizer, float clip_factor, fstep_error *error) {
    fstep_pending *pending = &optimizer->pending;
    if (clip_factor > pending->tally.safe_factor) {
        return fstep_fail(error, FSTEP_GRADIENT_TOO_LARGE, fstep_slot_name(pending->tally.culprit));
    }
    /* Nothing below can fail. */
    keep_state(optimizer);
    pending->clip_factor = clip_factor;
    fstep_run_pass(optimizer, fstep_update, &pending->tally);
    for (fstep_slot *slot = optimizer->slots; slot; slot = slot->next) {
        if (slot->gradient) {
            slot->step = fstep_next_count(slot->step);
            slot->warm |= optimizer->config.algorithm->moment_count(&slot->group->hyper) != 0;
        }
    }
    return FSTEP_OK;
}

static void advance_groups(fstep_optimizer *optimizer) {
    for (fstep_group *group = optimizer->groups; group; group = group->next) {
        group->progress.step = fstep_next_count(group->progress.step);
        if (group->hyper.schedule.kind != FSTEP_NO_SCHEDULE) {
            group->progress.lr = fstep_scheduled_lr(&group->hyper, group->progress.step);
        }
    }
}

fstep_status fstep_step(fstep_optimizer *optimizer, const fstep_tensor *gradients, size_t count,
                        fstep_report *report, fstep_error *error) {
    FSTEP_TRY(fstep_prepare(optimizer, gradients, count, report, error));
    const fstep_status status = update(optimizer, optimizer->pending.clip_factor, error);
    if (status == FSTEP_OK) {
        advance_groups(optimizer);
    }
    fstep_abort(optimizer);
    return status;
}

/* ---- Parts of a step, for callers that need them alone ------------------------------------- */

fstep_status fstep_commit_part(fstep_optimizer *optimizer, float clip_factor, fstep_error *error) {
    if (!optimizer) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "optimizer");
    }
    if (!optimizer->pending.mark) {
        return fstep_fail(error, FSTEP_NO_STEP_PENDING, NULL);
    }
    if (!(clip_factor >= 0 && clip_factor <= 1)) {
        return fstep_fail(error, FSTEP_BAD_FRACTION, "clip_factor");
    }
    FSTEP_TRY(update(optimizer, clip_factor, error));
    fstep_abort(optimizer);
    return FSTEP_OK;
}

fstep_status fstep_commit(fstep_optimizer *optimizer, float clip_factor, fstep_error *error) {
    FSTEP_TRY(fstep_commit_part(optimizer, clip_factor, error));
    advance_groups(optimizer);
    return FSTEP_OK;
}

fstep_status fstep_check_gradients(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                   size_t count, fstep_error *error) {
    FSTEP_TRY(begin(optimizer, error));
    const fstep_status status = fstep_attach_gradients(optimizer, gradients, count, error);
    fstep_abort(optimizer);
    return status;
}

fstep_status fstep_allocate_state_for(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                      size_t count, fstep_error *error) {
    FSTEP_TRY(begin(optimizer, error));
    fstep_status status = fstep_attach_gradients(optimizer, gradients, count, error);
    if (status == FSTEP_OK) {
        status = fstep_reserve_state(optimizer, optimizer->slots, error);
    }
    keep_state(optimizer);
    fstep_abort(optimizer);
    return status;
}
