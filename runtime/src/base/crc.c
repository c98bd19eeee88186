/* CRC-32: by a table of 64 bytes anywhere, and by the CPU's own instructions on a large one. */
#include "crc.h"

#include "cpu.h"

static uint32_t by_table(uint32_t crc, const uint8_t *data, size_t size) {
    static const uint32_t nibbles[16] = {0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC,
                                         0x76DC4190, 0x6B6B51F4, 0x4DB26158, 0x5005713C,
                                         0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
                                         0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C};
    for (size_t i = 0; i < size; ++i) {
        crc ^= data[i];
        crc = crc >> 4 ^ nibbles[crc & 15];
        crc = crc >> 4 ^ nibbles[crc & 15];
    }
    return crc;
}

/* Polynomials modulo the CRC's, with x^0 in the top bit. */
uint32_t fstep_crc_multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1) * 0xEDB88320u) {
        product ^= (a >> 31) * b;
    }
    return product;
}

/* x^(8 * size), by squaring. */
uint32_t fstep_crc_shift(size_t size) {
    uint32_t power = 0x80000000u;
    for (uint32_t square = power >> 8; size;
         size >>= 1, square = fstep_crc_multiply(square, square)) {
        power = size & 1 ? fstep_crc_multiply(power, square) : power;
    }
    return power;
}

#if FSTEP_HAS_AVX
#include "x86.h"

#include <cpuid.h>

#define FOLD by_128_bits
#define NARROWER by_table
#define TARGET __attribute__((target("pclmul")))
#define VECTOR __m128i
#define MULTIPLY _mm_clmulepi64_si128
#define POWERS _mm_set_epi64x(0x1C6E41596, 0x154442BD4)
#include "fold.inc"

#define FOLD by_512_bits
#define NARROWER by_128_bits
#define TARGET __attribute__((target("avx512f,vpclmulqdq")))
#define VECTOR __m512i
#define MULTIPLY _mm512_clmulepi64_epi128
#define POWERS _mm512_broadcast_i32x4(_mm_set_epi64x(0x1322D1430, 0x11542778A))
#include "fold.inc"

fstep_crc_method fstep_fastest_crc(void) {
    unsigned a, b, c, d;
    __cpuid(1, a, b, c, d);
    if (!(c & bit_PCLMUL)) {
        return FSTEP_CRC_BY_TABLE;
    }
    __cpuid_count(7, 0, a, b, c, d);
    return (c & bit_VPCLMULQDQ) && fstep_backend_usable(FSTEP_AVX512) ? FSTEP_CRC_AVX512
                                                                      : FSTEP_CRC_NARROW;
}

uint32_t fstep_crc(fstep_crc_method method, uint32_t crc, const void *data, size_t size) {
    return ~(method == FSTEP_CRC_AVX512   ? by_512_bits
             : method == FSTEP_CRC_NARROW ? by_128_bits
                                          : by_table)(~crc, data, size);
}

#elif FSTEP_HAS_NEON

#if defined(__linux__) && __STDC_HOSTED__
#include <sys/auxv.h>
#endif

/* CRC32X is optional in Armv8.0, and only the operating system may ask the CPU for it. */
fstep_crc_method fstep_fastest_crc(void) {
#if defined(__ARM_FEATURE_CRC32)
    return FSTEP_CRC_NARROW;
#elif defined(HWCAP_CRC32)
    return getauxval(AT_HWCAP) & HWCAP_CRC32 ? FSTEP_CRC_NARROW : FSTEP_CRC_BY_TABLE;
#else
    return FSTEP_CRC_BY_TABLE;
#endif
}

uint32_t fstep_crc(fstep_crc_method method, uint32_t crc, const void *data, size_t size) {
    const uint8_t *bytes = data;
    crc = ~crc;
    for (uint64_t word; method && size >= sizeof word; size -= sizeof word, bytes += sizeof word) {
        __builtin_memcpy(&word, bytes, sizeof word);
        __asm__ volatile(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    }
    return ~by_table(crc, bytes, size);
}

#else

fstep_crc_method fstep_fastest_crc(void) { return FSTEP_CRC_BY_TABLE; }

uint32_t fstep_crc(fstep_crc_method method, uint32_t crc, const void *data, size_t size) {
    (void)method;
    return ~by_table(~crc, data, size);
}
#endif
