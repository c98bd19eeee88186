/* Finds moments that no step could have left behind, without decoding them. */
#include "../base/cpu.h"
#include "../base/int8.h"
#include "format.h"

#if FSTEP_LARGE_CPU
/* A word is one float32 or two bfloat16s, whose sign bits are `signs`. Adding one to an exponent of
 * all ones carries into the sign bit. */
#define DEFINE_SCAN(name, bytes, target)                                                           \
    target static uint32_t name(uint32_t signs, uint32_t forbidden, const uint8_t *data,           \
                                size_t size) {                                                     \
        uint32_t __attribute__((vector_size(bytes))) bits, faults = {0};                           \
        for (size_t at = 0; at < size; at += sizeof bits) {                                        \
            __builtin_memcpy(&bits, data + at, sizeof bits);                                       \
            faults |= ((bits & ~signs) + (signs >> 8)) | (bits & forbidden);                       \
        }                                                                                          \
        uint32_t all = 0;                                                                          \
        for (size_t lane = 0; lane < sizeof bits / sizeof all; ++lane) {                           \
            all |= faults[lane];                                                                   \
        }                                                                                          \
        return all;                                                                                \
    }

DEFINE_SCAN(scan_128_bits, 16, )
#if FSTEP_HAS_AVX
DEFINE_SCAN(scan_512_bits, 64, __attribute__((target("avx512f"))))
#else
#define scan_512_bits scan_128_bits
#endif
#endif

/* Whether the 16 bits at every `step` bytes from `at`, masked, are at most `largest`. */
static bool all_within(const uint8_t *data, size_t size, size_t at, size_t step, unsigned mask,
                       unsigned largest) {
    bool within = true;
    for (; at < size; at += step) {
        within &= ((data[at] | (unsigned)data[at + 1] << 8) & mask) <= largest;
    }
    return within;
}

bool fstep_is_sound(fstep_crc_method method, fstep_dtype state, size_t moment, const uint8_t *data,
                    size_t size) {
    if (state == FSTEP_INT8) {
        bool sound = true;
        for (size_t at = 0; at < size; at += FSTEP_INT8_BLOCK_BYTES) {
            sound &= fstep_int8_is_sound(fstep_int8_header(data + at), moment == 0);
        }
        return sound;
    }
    size_t scanned = 0;
#if FSTEP_LARGE_CPU
    const uint32_t signs = state == FSTEP_FLOAT32 ? 0x80000000u : 0x80008000u;
    scanned = size - size % 64;
    if (signs & (method == FSTEP_CRC_AVX512 ? scan_512_bits : scan_128_bits)(
                    signs, moment ? signs : 0, data, scanned)) {
        return false;
    }
#endif
    (void)method;
    /* A float's top 16 bits hold its sign and its exponent. */
    const size_t width = state == FSTEP_FLOAT32 ? 4 : 2;
    return all_within(data, size, scanned + width - 2, width, moment ? 0xFFFF : 0x7FFF, 0x7F7F);
}
