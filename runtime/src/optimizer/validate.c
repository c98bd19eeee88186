/* Validate: each gradient must suit its parameter, and hold no bad number. */
#include "pass.h"

#include <float.h>

static fstep_reason gradient_fault(const fstep_optimizer *optimizer, const fstep_slot *slot,
                                   const fstep_tensor *gradient) {
    if (!slot || slot->gradient) {
        return slot ? FSTEP_DUPLICATE_NAME : FSTEP_UNKNOWN_NAME;
    }
    FSTEP_PASS_ON(fstep_likeness_fault(slot, gradient));
    return fstep_placement_fault(optimizer, gradient);
}

fstep_status fstep_attach_gradients(fstep_optimizer *optimizer, const fstep_tensor *gradient,
                                    size_t count, fstep_error *error) {
    for (fstep_slot *slot = optimizer->slots; count--; ++gradient, slot = slot->next) {
        if (!gradient || !gradient->name) {
            return fstep_fail(error, FSTEP_NULL_ARGUMENT, "gradients");
        }
        /* Gradients mostly come in the order of their parameters, which saves the search. */
        if (!slot || fstep_compare_names(gradient->name, fstep_slot_name(slot)) != 0) {
            slot = fstep_find_slot(optimizer, gradient->name);
        }
        const fstep_reason fault = gradient_fault(optimizer, slot, gradient);
        if (fault) {
            return fstep_fail(error, fault, gradient->name);
        }
        slot->gradient = gradient;
        slot->gather_gradient = !fstep_is_dense(gradient, fstep_walk_order(slot));
        optimizer->pending.weights += slot->count;
    }
    return FSTEP_OK;
}

/* Accurate to float32, like the sum itself, and needs no libm. */
static double norm_of(double sum_of_squares) {
    const double scale = sum_of_squares > (double)FLT_MAX ? 0x1p98 : 1;
    return scale * (double)__builtin_sqrtf((float)(sum_of_squares / (scale * scale)));
}

static float clip_factor_for(double max_grad_norm, double norm) {
    const float factor = (float)(max_grad_norm / (norm + 1e-6)); /* as in PyTorch */
    return factor < 1 && max_grad_norm > 0 ? factor : 1;
}

float fstep_clip_factor(double max_grad_norm, double sum_of_squares) {
    return clip_factor_for(max_grad_norm, norm_of(sum_of_squares));
}

fstep_status fstep_check_values(fstep_optimizer *optimizer, fstep_report *report,
                                fstep_error *error) {
    fstep_tally *tally = &optimizer->pending.tally;
    fstep_run_pass(optimizer, fstep_measure, tally);
    const double norm = norm_of(tally->sum_of_squares);
    const float clip_factor = clip_factor_for(optimizer->config.max_grad_norm, norm);
    optimizer->pending.clip_factor = clip_factor;
    if (report) {
        *report = (fstep_report){tally->sum_of_squares, norm, clip_factor, tally->safe_factor};
    }
    if (tally->safe_factor < 0) {
        return fstep_fail(error, FSTEP_NONFINITE_GRADIENT, fstep_slot_name(tally->culprit));
    }
    return FSTEP_OK;
}
