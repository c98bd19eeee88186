/* The step: validate, reserve, update. Only the first two can fail. */
#include "pass.h"

#include <float.h>

/* ---- Validate ------------------------------------------------------------------------------ */

static fstep_status attach_gradients(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                     size_t count, fstep_error *error) {
    fstep_slot *slot = optimizer->slots;
    for (size_t i = 0; i < count; ++i, slot = slot->next) {
        if (!gradients || !gradients[i].name) {
            return fstep_fail(error, FSTEP_NULL_ARGUMENT, "gradients");
        }
        const fstep_tensor *gradient = &gradients[i];
        /* Gradients mostly come in the order of their parameters, which saves the search. */
        if (!slot || fstep_compare_names(gradient->name, fstep_slot_name(slot)) != 0) {
            slot = fstep_find_slot(optimizer, gradient->name);
        }
        if (!slot) {
            return fstep_fail(error, FSTEP_UNKNOWN_NAME, gradient->name);
        }
        if (slot->gradient) {
            return fstep_fail(error, FSTEP_DUPLICATE_NAME, gradient->name);
        }
        FSTEP_TRY(fstep_check_like(slot, gradient, error));
        FSTEP_TRY(fstep_check_placement(optimizer, gradient, error));
        slot->gradient = gradient;
        slot->gather_gradient = !fstep_is_dense(gradient, fstep_walk_order(slot));
        optimizer->pending.weights += slot->count;
    }
    return FSTEP_OK;
}

/* Accurate to float32, like the sum itself, and needs no libm. */
FSTEP_NOINLINE static double norm_of(double sum_of_squares) {
    const bool huge = sum_of_squares > (double)FLT_MAX;
    const float root = __builtin_sqrtf((float)(huge ? sum_of_squares * 0x1p-196 : sum_of_squares));
    return (double)root * (double)(huge ? 0x1p98f : 1);
}

float fstep_clip_factor(double max_grad_norm, double sum_of_squares) {
    const double padded_norm = norm_of(sum_of_squares) + 1e-6; /* as in PyTorch */
    return max_grad_norm > 0 && padded_norm > max_grad_norm ? (float)(max_grad_norm / padded_norm)
                                                            : 1;
}

static fstep_status check_values(fstep_optimizer *optimizer, fstep_report *report,
                                 fstep_error *error) {
    fstep_tally *tally = &optimizer->pending.tally;
    fstep_run_pass(optimizer, fstep_measure, tally);
    if (report) {
        report->sum_of_squares = tally->sum_of_squares;
        report->grad_norm = norm_of(tally->sum_of_squares);
        report->clip_factor =
            fstep_clip_factor(optimizer->config.max_grad_norm, tally->sum_of_squares);
        report->safe_factor = tally->safe_factor;
    }
    if (tally->safe_factor < 0) {
        return fstep_fail(error, FSTEP_NONFINITE_GRADIENT, fstep_slot_name(tally->culprit));
    }
    return FSTEP_OK;
}

static fstep_status check_factor(const fstep_optimizer *optimizer, float clip_factor,
                                 fstep_error *error) {
    if (!optimizer) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "optimizer");
    }
    if (!optimizer->pending.mark.low) {
        return fstep_fail(error, FSTEP_NO_STEP_PENDING, NULL);
    }
    if (!(clip_factor >= 0 && clip_factor <= 1)) {
        return fstep_fail(error, FSTEP_BAD_FRACTION, "clip_factor");
    }
    const fstep_tally *tally = &optimizer->pending.tally;
    if (clip_factor > tally->safe_factor) {
        return fstep_fail(error, FSTEP_GRADIENT_TOO_LARGE, fstep_slot_name(tally->culprit));
    }
    return FSTEP_OK;
}

/* ---- Validate and reserve, or undo both ---------------------------------------------------- */

static fstep_status validate_and_reserve(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                         size_t count, fstep_report *report, fstep_error *error) {
    FSTEP_TRY(attach_gradients(optimizer, gradients, count, error));
    FSTEP_TRY(check_values(optimizer, report, error));
    return fstep_reserve_state(optimizer, optimizer->slots, error);
}

static fstep_status begin(fstep_optimizer *optimizer, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    optimizer->pending.mark = optimizer->arena.free;
    return FSTEP_OK;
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

fstep_status fstep_check_gradients(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                   size_t count, fstep_error *error) {
    FSTEP_TRY(begin(optimizer, error));
    const fstep_status status = attach_gradients(optimizer, gradients, count, error);
    fstep_abort(optimizer);
    return status;
}

fstep_status fstep_allocate_state_for(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                      size_t count, fstep_error *error) {
    FSTEP_TRY(begin(optimizer, error));
    fstep_status status = attach_gradients(optimizer, gradients, count, error);
    if (status == FSTEP_OK) {
        status = fstep_reserve_state(optimizer, optimizer->slots, error);
    }
    fstep_clear_state_since(optimizer, optimizer->pending.mark);
    optimizer->pending.mark = optimizer->arena.free; /* so that the abort keeps it */
    fstep_abort(optimizer);
    return status;
}

static void detach_gradient(fstep_slot *slot) {
    slot->gradient = NULL;
    slot->gather_gradient = false;
}

static void end(fstep_optimizer *optimizer) {
    __builtin_memset(&optimizer->pending, 0, sizeof optimizer->pending);
}

void fstep_abort(fstep_optimizer *optimizer) {
    if (!optimizer || !optimizer->pending.mark.low) {
        return;
    }
    for (fstep_slot *slot = optimizer->slots; slot; slot = slot->next) {
        if (slot->state && slot->state >= optimizer->pending.mark.low) {
            slot->state = NULL;
        }
        detach_gradient(slot);
    }
    fstep_arena_rollback(&optimizer->arena, optimizer->pending.mark);
    end(optimizer);
}

/* ---- Update -------------------------------------------------------------------------------- */

fstep_status fstep_commit_part(fstep_optimizer *optimizer, float clip_factor, fstep_error *error) {
    FSTEP_TRY(check_factor(optimizer, clip_factor, error));
    optimizer->pending.clip_factor = clip_factor;
    fstep_clear_state_since(optimizer, optimizer->pending.mark);
    fstep_run_pass(optimizer, fstep_update, &optimizer->pending.tally);
    for (fstep_slot *slot = optimizer->slots; slot; slot = slot->next) {
        if (slot->gradient) {
            slot->step = fstep_next_count(slot->step);
            slot->warm =
                slot->warm || optimizer->config.algorithm->moment_count(&slot->group->hyper);
            detach_gradient(slot);
        }
    }
    end(optimizer);
    return FSTEP_OK;
}

fstep_status fstep_commit(fstep_optimizer *optimizer, float clip_factor, fstep_error *error) {
    FSTEP_TRY(fstep_commit_part(optimizer, clip_factor, error));
    for (fstep_group *group = optimizer->groups; group; group = group->next) {
        group->progress.step = fstep_next_count(group->progress.step);
        if (group->hyper.schedule.kind != FSTEP_NO_SCHEDULE) {
            group->progress.lr = fstep_scheduled_lr(&group->hyper, group->progress.step);
        }
    }
    return FSTEP_OK;
}

fstep_status fstep_step(fstep_optimizer *optimizer, const fstep_tensor *gradients, size_t count,
                        fstep_report *report, fstep_error *error) {
    fstep_report unwanted;
    report = report ? report : &unwanted;
    FSTEP_TRY(fstep_prepare(optimizer, gradients, count, report, error));
    const fstep_status status = fstep_commit(optimizer, report->clip_factor, error);
    fstep_abort(optimizer); /* does nothing after a commit */
    return status;
}
