/* Finds moments that no step could have left behind, without decoding them. */
#include "format.h"

/* No code in a block can reach the level of infinity. */
static bool are_sound_blocks(bool is_signed, const uint8_t *data, size_t size) {
    const unsigned largest_base = 0x7F7 - (is_signed ? 0x7F : 0xFF);
    bool sound = true;
    for (size_t at = 0; at < size; at += FSTEP_INT8_HEADER + FSTEP_BLOCK) {
        sound &= (data[at] | (unsigned)data[at + 1] << 8) <= largest_base;
    }
    return sound;
}

/* A word is one float32 or two bfloat16s, whose sign bits are `signs`. Adding one to an exponent of
 * all ones carries into the sign bit. */
#define FAULTS(bits) ((((bits) & ~signs) + (signs >> 8)) | ((bits) & forbidden))

#define DEFINE_SCAN(name, bytes, target)                                                           \
    target static uint32_t name(uint32_t signs, uint32_t forbidden, const uint8_t *data,           \
                                size_t size) {                                                     \
        uint32_t __attribute__((vector_size(bytes))) bits, faults = {0};                           \
        for (size_t at = 0; at < size; at += sizeof bits) {                                        \
            __builtin_memcpy(&bits, data + at, sizeof bits);                                       \
            faults |= FAULTS(bits);                                                                \
        }                                                                                          \
        uint32_t all = 0;                                                                          \
        for (size_t lane = 0; lane < sizeof bits / sizeof all; ++lane) {                           \
            all |= faults[lane];                                                                   \
        }                                                                                          \
        return all;                                                                                \
    }

#if FSTEP_LARGE_CPU
DEFINE_SCAN(scan_128_bits, 16, )
#endif
#if FSTEP_HAS_AVX
DEFINE_SCAN(scan_512_bits, 64, __attribute__((target("avx512f"))))
#else
#define scan_512_bits scan_128_bits
#endif

bool fstep_is_sound(unsigned kernel, fstep_dtype state, size_t moment, const uint8_t *data,
                    size_t size) {
    if (state == FSTEP_INT8) {
        return are_sound_blocks(moment == 0, data, size);
    }
    const uint32_t signs = state == FSTEP_FLOAT32 ? 0x80000000u : 0x80008000u;
    const uint32_t forbidden = moment ? signs : 0;
    uint32_t faults = 0;
    size_t at = 0;
#if FSTEP_LARGE_CPU
    at = size - size % 64;
    faults =
        (kernel == FSTEP_WIDE_KERNEL ? scan_512_bits : scan_128_bits)(signs, forbidden, data, at);
#endif
    (void)kernel;
    for (; at < size; at += sizeof faults) {
        uint32_t bits = 0;
        __builtin_memcpy(&bits, data + at, fstep_min(sizeof bits, size - at));
        faults |= FAULTS(bits);
    }
    return !(faults & signs);
}
