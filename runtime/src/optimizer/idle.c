/* The check with which every call that changes or saves an optimizer starts. */
#include "optimizer.h"

fstep_status fstep_check_idle(const fstep_optimizer *optimizer, fstep_error *error) {
    if (!optimizer) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "optimizer");
    }
    if (optimizer->pending.mark) {
        return fstep_fail(error, FSTEP_STEP_PENDING, NULL);
    }
    if (optimizer->torn_weights || optimizer->torn_state) {
        return fstep_fail(error, FSTEP_HALF_LOADED, NULL);
    }
    return FSTEP_OK;
}
