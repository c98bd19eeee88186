/* The functions under test, as freestanding as the core, for the backend in LANES_HEADER. */
#include "elementary.h"

#include LANES_HEADER

#include "../../runtime/src/engine/kernels/elementary.inc"

TARGET void evaluate(float in[3][ROWS], float out[RESULTS][ROWS]) {
    for (size_t row = 0; row < ROWS; row += LANES) {
        const floats x = load(in[0] + row);
        store(out[0] + row, exp_of(x));
        store(out[1] + row, expm1_of(x));
        store(out[2] + row, log_of(x));
        store(out[3] + row, log1p_of(x));
        store(out[4] + row, tanh_of(x));
        store(out[5] + row, sigmoid_of(x));
        store(out[6] + row, erf_of(x));
        store(out[7] + row, sin_of(x));
        store(out[8] + row, cos_of(x));
        store(out[9] + row, floor_of(x));
        store(out[10] + row, round_of(x));
        store(out[11] + row, fused(x, load(in[1] + row), load(in[2] + row)));
    }
}
