/* Lanes of 16 and 8 bits, with NEON. scalar.h says what each operation does. */
#include "../neon.h"

#define HALF_VECTORS 2
#define BYTE_VECTORS 2
#define SEARCHED 8

typedef uint16x8_t halves;

FSTEP_INLINE void store_halves(uint8_t *to, words x) { vst1_u8(to, (uint8x8_t)vmovn_u32(x)); }

FSTEP_INLINE words load_signed_bytes(const uint8_t *from) {
    return (words)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four(from))));
}

FSTEP_INLINE words shift_left(words x, unsigned count) { return x << count; }

FSTEP_INLINE halves narrow(const words x[HALF_VECTORS], int shift) {
    return (halves)(vuzp2q_s16((int16x8_t)x[0], (int16x8_t)x[1]) >> (shift - 16));
}

FSTEP_INLINE halves excess(halves a, halves b) { return vqsubq_u16(a, b); }

FSTEP_INLINE halves larger_halves(halves a, halves b) { return vmaxq_u16(a, b); }

FSTEP_INLINE halves largest_of_four(const halves x[4]) {
    return vpmaxq_u16(vpmaxq_u16(x[0], x[1]), vpmaxq_u16(x[2], x[3]));
}

FSTEP_INLINE halves largest_of_each(const halves x[SEARCHED]) {
    return vpmaxq_u16(largest_of_four(x), largest_of_four(x + 4));
}

FSTEP_INLINE halves keep_halves_if(halves x, halves test) { return x & vtstq_u16(test, test); }

FSTEP_INLINE void store_bytes(uint8_t *to, const halves x[BYTE_VECTORS]) {
    vst1q_u8(to, vuzp1q_u8((uint8x16_t)x[0], (uint8x16_t)x[1]));
}

FSTEP_INLINE void store_signs_and_sizes(uint8_t *to, const halves signs[BYTE_VECTORS],
                                        const halves sizes[BYTE_VECTORS]) {
    const uint8x16_t size = vuzp1q_u8((uint8x16_t)sizes[0], (uint8x16_t)sizes[1]);
    const uint8x16_t sign = vuzp2q_u8((uint8x16_t)signs[0], (uint8x16_t)signs[1]);
    vst1q_u8(to, vbslq_u8(vdupq_n_u8(0x80), sign & vtstq_u8(size, size), size));
}
