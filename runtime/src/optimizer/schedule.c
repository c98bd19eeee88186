/* Learning-rate schedules: pure functions of the initial rate and the step count. */
#include "optimizer.h"

fstep_reason fstep_schedule_fault(const fstep_schedule *schedule) {
    if ((unsigned)schedule->kind > FSTEP_COSINE) {
        return FSTEP_BAD_CHOICE;
    }
    const bool ends = schedule->kind >= FSTEP_LINEAR;
    const bool too_soon = !schedule->total_steps || schedule->total_steps < schedule->warmup_steps;
    return ends && too_soon ? FSTEP_BAD_SCHEDULE : FSTEP_SOUND;
}

/* sin(fraction * pi / 2) by its series, since two libms need not agree on the last bit. */
static double quarter_sine(double fraction) {
    const double angle = fraction * 1.5707963267948966;
    double series = 1;
    for (int n = 20; n > 0; n -= 2) {
        series = 1 - series * angle * angle / (n * (n + 1));
    }
    return angle * series < 1 ? angle * series : 1;
}

/* The rate at `part` of the way up a slope of `whole` steps. */
FSTEP_NOINLINE static double on_slope(const fstep_hyper *hyper, bool curved, uint64_t part,
                                      uint64_t whole) {
    const double up = (double)part, across = (double)whole;
    if (hyper->schedule.kind == FSTEP_LINEAR) { /* in float32, to the bit as ONNX Runtime does it */
        return (double)((float)hyper->lr * ((float)up / (float)across));
    }
    double fraction = up / across;
    if (curved) { /* (1 + cos x) / 2, without cancellation */
        fraction = quarter_sine(fraction);
        fraction *= fraction;
    }
    return hyper->lr * fraction;
}

double fstep_scheduled_lr(const fstep_hyper *hyper, uint64_t step) {
    const fstep_schedule *schedule = &hyper->schedule;
    const uint64_t warmup = schedule->warmup_steps, total = schedule->total_steps;
    if (schedule->kind != FSTEP_NO_SCHEDULE && step < warmup) {
        return on_slope(hyper, false, step, warmup);
    }
    if (schedule->kind < FSTEP_LINEAR) {
        return hyper->lr;
    }
    return step < total ? on_slope(hyper, true, total - step, total - warmup) : 0;
}
