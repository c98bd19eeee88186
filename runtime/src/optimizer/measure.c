/* The check pass: one read of the gradients gives their norm and shows any bad number. */
#include "pass.h"

#include <float.h>

FSTEP_NO_HELIUM static float quick_sum_of_squares(fstep_backend backend, fstep_run chunk,
                                                  float *tile) {
    static fstep_squares_kernel *const add_squares[] = FSTEP_KERNEL_TABLE(add_squares);
    float sums[FSTEP_SUMS] = {0};
    for (size_t at = chunk.begin, count; (count = fstep_readable(&chunk, at)) != 0; at += count) {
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
    fstep_tally one;
    one.culprit = chunk.slot;
    do {
        const float size = __builtin_fabsf(*fstep_read_gradient(chunk.slot, chunk.begin, 1, tile));
        one.safe_factor = size <= limit ? 1 : size <= FLT_MAX ? limit / size : -1;
        one.sum_of_squares = (double)size * (double)size;
        fstep_merge(tally, &one);
    } while (++chunk.begin < chunk.end && one.safe_factor >= 0);
}

FSTEP_NO_HELIUM void fstep_measure(const fstep_optimizer *optimizer, fstep_share *share) {
    _Alignas(FSTEP_LINE) float tile[FSTEP_TILE];
    while (fstep_next_run(share, FSTEP_CHUNK)) {
        const float sum = quick_sum_of_squares(optimizer->config.backend, share->run, tile);
        /* If the sum is safe, so is each of its terms. NaN fails the comparison. */
        if (sum < FSTEP_SAFE_GRADIENT * FSTEP_SAFE_GRADIENT) {
            share->tally.sum_of_squares += (double)sum;
        } else {
            examine(optimizer->config.algorithm, share->run, tile, &share->tally);
        }
    }
}
