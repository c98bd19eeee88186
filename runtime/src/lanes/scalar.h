/* One lane: the backend for any CPU, and the definition of each operation. */
#include "lanes.h"

#define LANES 1
#define NAME(kernel) fstep_##kernel##_scalar
#define TARGET FSTEP_NO_HELIUM

typedef float floats;
typedef uint32_t words;

FSTEP_INLINE floats square_root(floats x) { return __builtin_sqrtf(x); }

/* From -limit to limit, which is positive. NaN stays NaN. */
FSTEP_INLINE floats clamp(floats x, float limit) {
    return __builtin_fabsf(x) > limit ? __builtin_copysignf(limit, x) : x;
}

/* Compared as signed integers. */
FSTEP_INLINE words larger(words a, words b) { return (int32_t)a > (int32_t)b ? a : b; }

FSTEP_INLINE uint32_t largest_lane(words x) { return x; }

FSTEP_INLINE words keep_if_any(words x, words test, uint32_t mask) { return test & mask ? x : 0; }

FSTEP_INLINE words lane_numbers(void) { return 0; }

/* Unsigned 8- and 16-bit lanes in memory, little-endian, at any alignment. Stored values fit. */
FSTEP_INLINE words load_bytes(const uint8_t *from) { return *from; }

FSTEP_INLINE void store_bytes(uint8_t *to, words x) { *to = (uint8_t)x; }

FSTEP_INLINE words load_halves(const uint8_t *from) { return from[0] | (words)from[1] << 8; }

FSTEP_INLINE void store_halves(uint8_t *to, words x) {
    to[0] = (uint8_t)x;
    to[1] = (uint8_t)(x >> 8);
}

#include "common.h"
