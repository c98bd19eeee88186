/* Lanes of 16 and 8 bits, and the definition of each operation on them. Only small optimizer state
 * needs these. Each file here goes on from the backend of the same name. */
#include "../scalar.h"

#define HALF_VECTORS 1 /* vectors of words that fill one of halves */
#define BYTE_VECTORS 1 /* vectors of halves that are stored as bytes at once */
#define SEARCHED 1     /* vectors of halves whose largest lanes are found at once */

typedef uint16_t halves;

/* Memory is little-endian, at any alignment. Stored values fit. */
FSTEP_INLINE void store_halves(uint8_t *to, words x) {
    to[0] = (uint8_t)x;
    to[1] = (uint8_t)(x >> 8);
}

FSTEP_INLINE words load_signed_bytes(const uint8_t *from) { return (words)(int8_t)*from; }

FSTEP_INLINE words shift_left(words x, unsigned count) { return x << count; }

/* Shifts right by 16 or more, keeping the sign. The lanes may come in any order, which the stores
 * below put right. */
FSTEP_INLINE halves narrow(const words x[HALF_VECTORS], int shift) {
    return (halves)((int32_t)*x >> shift);
}

/* a - b, or zero if b is larger. */
FSTEP_INLINE halves excess(halves a, halves b) { return a > b ? (halves)(a - b) : 0; }

FSTEP_INLINE halves larger_halves(halves a, halves b) { return a > b ? a : b; }

/* Lane i gets the largest lane of x[i]. Any further lanes hold anything. */
FSTEP_INLINE halves largest_of_each(const halves x[SEARCHED]) { return *x; }

/* `test` is not negative. */
FSTEP_INLINE halves keep_halves_if(halves x, halves test) { return test ? x : 0; }

FSTEP_INLINE void store_bytes(uint8_t *to, const halves x[BYTE_VECTORS]) { *to = (uint8_t)*x; }

/* Each size is under 128, and gets the sign in its top bit unless it is zero. */
FSTEP_INLINE void store_signs_and_sizes(uint8_t *to, const halves signs[BYTE_VECTORS],
                                        const halves sizes[BYTE_VECTORS]) {
    *to = (uint8_t)(*sizes ? *sizes | *signs >> 15 << 7 : 0);
}
