/* Learning-rate schedules: pure functions of the initial rate and the step count. */
#include "optimizer.h"

fstep_status fstep_check_schedule(const fstep_schedule *schedule, fstep_error *error) {
    if ((unsigned)schedule->kind > FSTEP_COSINE) {
        return fstep_fail(error, FSTEP_BAD_CHOICE, "schedule");
    }
    if (schedule->kind >= FSTEP_LINEAR &&
        (schedule->total_steps == 0 || schedule->warmup_steps > schedule->total_steps)) {
        return fstep_fail(error, FSTEP_BAD_SCHEDULE, "schedule");
    }
    return FSTEP_OK;
}

/* sin(fraction * pi / 2) by its series, since two libms need not agree on the last bit. */
static double quarter_sine(double fraction) {
    const double angle = fraction * 1.5707963267948966;
    double series = 1;
    for (int n = 20; n > 0; n -= 2) {
        series = 1 - series * angle * angle / (n * (n + 1));
    }
    return series < 1 / angle ? angle * series : 1;
}

double fstep_scheduled_lr(const fstep_hyper *hyper, uint64_t step) {
    const fstep_schedule *schedule = &hyper->schedule;
    const bool warming = step < schedule->warmup_steps;
    if (schedule->kind == FSTEP_NO_SCHEDULE || (schedule->kind == FSTEP_CONSTANT && !warming)) {
        return hyper->lr;
    }
    if (!warming && step >= schedule->total_steps) {
        return 0;
    }
    const double part = (double)(warming ? step : schedule->total_steps - step);
    const double whole =
        (double)(warming ? schedule->warmup_steps : schedule->total_steps - schedule->warmup_steps);
    if (schedule->kind == FSTEP_LINEAR) { /* in float32, to the bit as ONNX Runtime does it */
        return (double)((float)hyper->lr * ((float)part / (float)whole));
    }
    if (warming) {
        return hyper->lr * (part / whole);
    }
    const double sine = quarter_sine(part / whole); /* (1 + cos x) / 2, without cancellation */
    return hyper->lr * (sine * sine);
}
