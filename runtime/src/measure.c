/* The check pass: one read of the gradients gives their norm and shows any bad number. */
#include "pass.h"

#include <float.h>

FSTEP_NO_HELIUM static float quick_sum_of_squares(fstep_backend backend, fstep_run chunk,
                                                  float *tile) {
    static fstep_squares_kernel *const add_squares[] = FSTEP_KERNEL_TABLE(add_squares);
    float sums[FSTEP_SUMS] = {0};
    const size_t most = chunk.slot->gather_gradient ? FSTEP_TILE : FSTEP_CHUNK;
    for (size_t at = chunk.begin; at < chunk.end; at += most) {
        const size_t count = fstep_min(most, chunk.end - at);
        add_squares[backend](fstep_read_gradient(chunk.slot, at, count, tile), count, sums);
    }
    FSTEP_UNROLL
    for (size_t half = FSTEP_SUMS / 2; half; half /= 2) {
        FSTEP_UNROLL
        for (size_t i = 0; i < half; ++i) {
            sums[i] += sums[i + half];
        }
    }
    return sums[0];
}

/* For a chunk with something huge or not finite in it. No square overflows a double. */
static void examine(const fstep_algorithm *algorithm, fstep_run chunk, float *tile,
                    fstep_tally *tally) {
    const float limit = algorithm->gradient_limit(chunk.slot->group);
    float peak = limit;
    tally->sum_of_squares = 0;
    for (size_t at = chunk.begin; at < chunk.end; ++at) {
        const float size = __builtin_fabsf(*fstep_read_gradient(chunk.slot, at, 1, tile));
        tally->sum_of_squares += (double)size * (double)size;
        if (!(size <= FLT_MAX)) {
            tally->safe_factor = -1;
            return;
        }
        peak = size > peak ? size : peak;
    }
    tally->safe_factor = limit / peak;
}

FSTEP_NO_HELIUM void fstep_measure(const fstep_optimizer *optimizer, fstep_share *share) {
    _Alignas(FSTEP_LINE) float tile[FSTEP_TILE];
    while (fstep_next_run(share)) {
        for (fstep_run chunk = share->run; chunk.begin < share->run.end; chunk.begin = chunk.end) {
            chunk.end = fstep_min(chunk.begin + FSTEP_CHUNK, share->run.end);
            const float sum = quick_sum_of_squares(optimizer->config.backend, chunk, tile);
            fstep_tally tally = {(double)sum, 1, chunk.slot};
            /* A modest sum shows that every term is modest. NaN fails the comparison. */
            if (!(sum < FSTEP_SAFE_GRADIENT * FSTEP_SAFE_GRADIENT)) {
                examine(optimizer->config.algorithm, chunk, tile, &tally);
            }
            fstep_merge(&share->tally, &tally);
        }
    }
}
