/* The header of a block of int8 state: 16 bits, little-endian. Steps write it and loads check it.
 * optimizer/kernels/int8.inc says what it means. */
#ifndef FSTEP_INT8_H
#define FSTEP_INT8_H

#include "base.h"

enum {
    FSTEP_INT8_HEADER = 2, /* bytes */
    FSTEP_INT8_COARSEST = -1,
    FSTEP_INT8_FINEST = 3
};

static inline uint32_t fstep_int8_header(const uint8_t *block) {
    return block[0] | (uint32_t)block[1] << 8;
}

/* The top four bits, signed. A first moment's are zero. */
static inline int fstep_int8_fineness(uint32_t header) { return (int16_t)header >> 12; }

/* The whole levels from a second moment's base to its top code. */
static inline unsigned fstep_int8_reach(int fineness) {
    return 2 * 0xFFu >> (fineness - FSTEP_INT8_COARSEST);
}

/* Whether the header is well formed, and no code under it can reach the level of infinity. */
static inline bool fstep_int8_is_sound(uint32_t header, bool is_signed) {
    const unsigned infinity = 0x7F8;
    if (is_signed) {
        return header + 0x7F < infinity;
    }
    const int fineness = fstep_int8_fineness(header);
    return fineness >= FSTEP_INT8_COARSEST && fineness <= FSTEP_INT8_FINEST &&
           (header & 0xFFF) + fstep_int8_reach(fineness) < infinity;
}

#endif
