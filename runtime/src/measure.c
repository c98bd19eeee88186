/* The check pass: one read of the gradients gives their norm and shows any bad number. */
#include "pass.h"

#include <float.h>

static float quick_sum_of_squares(fstep_backend backend, fstep_run chunk, float *tile) {
    static fstep_squares_kernel *const add_squares[] = FSTEP_KERNEL_TABLE(add_squares);
    float sums[FSTEP_SUMS] = {0};
    const size_t most = chunk.slot->gather_gradient ? FSTEP_TILE : FSTEP_CHUNK;
    for (size_t at = chunk.begin; at < chunk.end; at += most) {
        const size_t count = fstep_min(most, chunk.end - at);
        add_squares[backend](fstep_read_gradient(chunk.slot, at, count, tile), count, sums);
    }
    float quarters[4];
    for (size_t i = 0; i < 4; ++i) {
        quarters[i] = (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]);
    }
    return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

/* For a chunk with something huge or not finite in it. No square overflows a double. */
static fstep_tally examine(const fstep_algorithm *algorithm, fstep_run chunk, float *tile) {
    const float limit = algorithm->gradient_limit(chunk.slot->group);
    fstep_tally tally = {.culprit = chunk.slot};
    float peak = limit;
    for (size_t at = chunk.begin; at < chunk.end; at += FSTEP_TILE) {
        const size_t count = fstep_min(FSTEP_TILE, chunk.end - at);
        const float *gradient = fstep_read_gradient(chunk.slot, at, count, tile);
        for (size_t i = 0; i < count; ++i) {
            const float size = __builtin_fabsf(gradient[i]);
            tally.sum_of_squares += (double)size * (double)size;
            if (!(size <= FLT_MAX)) {
                tally.safe_factor = -1;
                return tally;
            }
            peak = size > peak ? size : peak;
        }
    }
    tally.safe_factor = limit / peak;
    return tally;
}

static void measure_share(const fstep_optimizer *optimizer, fstep_share *share) {
    _Alignas(FSTEP_LINE) float tile[FSTEP_TILE];
    while (fstep_next_run(share)) {
        for (fstep_run chunk = share->run; chunk.begin < share->run.end; chunk.begin = chunk.end) {
            chunk.end = fstep_min(chunk.begin + FSTEP_CHUNK, share->run.end);
            const float sum = quick_sum_of_squares(optimizer->config.backend, chunk, tile);
            /* A modest sum shows that every term is modest. NaN fails the comparison. */
            if (sum < FSTEP_SAFE_GRADIENT * FSTEP_SAFE_GRADIENT) {
                share->tally.sum_of_squares += (double)sum;
            } else {
                fstep_merge(&share->tally, examine(optimizer->config.algorithm, chunk, tile));
            }
        }
    }
}

fstep_tally fstep_measure(const fstep_optimizer *optimizer) {
    return fstep_run_pass(optimizer, measure_share);
}
