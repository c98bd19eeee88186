/* Sixteen lanes, with AVX-512F and BW. */
#include "lanes.h"

#include "../base/x86.h"

#define LANES 16
#define REGISTERS 32
#define NAME(kernel) fstep_##kernel##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw")))

typedef __m512 floats;
typedef uint32_t words __attribute__((vector_size(64)));
typedef __mmask16 truths;

FSTEP_INLINE floats square_root(floats x) { return _mm512_sqrt_ps(x); }

FSTEP_INLINE floats clamp(floats x, float limit) {
    const __m512i positive = _mm512_min_epi32((__m512i)x, (__m512i)_mm512_set1_ps(limit));
    return (floats)_mm512_min_epu32(positive, (__m512i)_mm512_set1_ps(-limit));
}

FSTEP_INLINE words larger(words a, words b) {
    return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

FSTEP_INLINE words keep_if_any(words x, words test, uint32_t mask) {
    const __mmask16 any = _mm512_test_epi32_mask((__m512i)test, _mm512_set1_epi32((int)mask));
    return (words)_mm512_maskz_mov_epi32(any, (__m512i)x);
}

FSTEP_INLINE words lane_numbers(void) {
    return (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

FSTEP_INLINE words load_bytes(const uint8_t *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

FSTEP_INLINE words load_halves(const uint8_t *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}

FSTEP_INLINE floats spread(float x) { return _mm512_set1_ps(x); }

FSTEP_INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

FSTEP_INLINE truths less(floats a, floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }

FSTEP_INLINE truths at_most(floats a, floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }

FSTEP_INLINE truths equal(floats a, floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }

FSTEP_INLINE floats choose(truths which, floats yes, floats no) {
    return _mm512_mask_blend_ps(which, no, yes);
}

FSTEP_INLINE floats capped(floats x, float limit) { return _mm512_min_ps(spread(limit), x); }

FSTEP_INLINE floats from_integers(words x) { return _mm512_cvtepi32_ps((__m512i)x); }

FSTEP_INLINE floats load_some(const float *from, size_t count) {
    return _mm512_maskz_loadu_ps((truths)((1u << count) - 1), from);
}

FSTEP_INLINE void store_some(float *to, floats x, size_t count) {
    _mm512_mask_storeu_ps(to, (truths)((1u << count) - 1), x);
}

FSTEP_INLINE floats exchange(floats x, unsigned distance) {
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ distance), x);
}

/* Each round interleaves the two halves of the matrix, which moves one bit of an element's row
 * number to its lane number. */
FSTEP_INLINE void transpose(floats x[LANES]) {
    const words low = lane_numbers() / 2 + lane_numbers() % 2 * LANES, high = low + LANES / 2;
#pragma GCC unroll 4
    for (size_t round = 0; round < 4; ++round) {
        floats y[LANES];
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES / 2; ++i) {
            y[2 * i] = _mm512_permutex2var_ps(x[i], (__m512i)low, x[i + LANES / 2]);
            y[2 * i + 1] = _mm512_permutex2var_ps(x[i], (__m512i)high, x[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; ++i) {
            x[i] = y[i];
        }
    }
}

#include "common.h"
