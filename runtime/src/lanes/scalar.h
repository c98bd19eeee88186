/* One lane: the backend for any CPU, and the definition of each operation. */
#include "lanes.h"

#define LANES 1
#define REGISTERS 32
#define NAME(kernel) fstep_##kernel##_scalar
#define TARGET FSTEP_NO_HELIUM

typedef float floats;
typedef uint32_t words;
typedef bool truths;

FSTEP_INLINE floats square_root(floats x) { return __builtin_sqrtf(x); }

/* From -limit to limit, which is positive. NaN counts as infinite. */
FSTEP_INLINE floats clamp(floats x, float limit) {
    return __builtin_fabsf(x) <= limit ? x : __builtin_copysignf(limit, x);
}

/* Compared as signed integers. */
FSTEP_INLINE words larger(words a, words b) { return (int32_t)a > (int32_t)b ? a : b; }

/* `test & mask` is not negative. */
FSTEP_INLINE words keep_if_any(words x, words test, uint32_t mask) { return test & mask ? x : 0; }

FSTEP_INLINE words lane_numbers(void) { return 0; }

/* Unsigned 8- and 16-bit lanes in memory, little-endian, at any alignment. */
FSTEP_INLINE words load_bytes(const uint8_t *from) { return *from; }

FSTEP_INLINE words load_halves(const uint8_t *from) { return from[0] | (words)from[1] << 8; }

FSTEP_INLINE floats spread(float x) { return x; }

/* fused(a, b, c) is a * b + c, rounded once. */
#include "fused.h"

/* False if either is NaN. */
FSTEP_INLINE truths less(floats a, floats b) { return a < b; }

FSTEP_INLINE truths at_most(floats a, floats b) { return a <= b; }

FSTEP_INLINE truths equal(floats a, floats b) { return a == b; }

FSTEP_INLINE floats choose(truths which, floats yes, floats no) { return which ? yes : no; }

/* At most limit, which is not zero. NaN stays NaN. */
FSTEP_INLINE floats capped(floats x, float limit) { return x > limit ? limit : x; }

/* The words are signed. */
FSTEP_INLINE floats from_integers(words x) { return (float)(int32_t)x; }

/* The first `count` lanes, from 1 to all. The others read as zero, and their memory is left alone.
 */
FSTEP_INLINE floats load_some(const float *from, size_t count) {
    (void)count;
    return *from;
}

FSTEP_INLINE void store_some(float *to, floats x, size_t count) {
    (void)count;
    *to = x;
}

/* Lane i gets lane i ^ distance, a power of two below LANES. */
FSTEP_INLINE floats exchange(floats x, unsigned distance) {
    (void)distance;
    return x;
}

/* Lane j of vector i trades places with lane i of vector j. */
FSTEP_INLINE void transpose(floats x[LANES]) { (void)x; }

#include "common.h"
