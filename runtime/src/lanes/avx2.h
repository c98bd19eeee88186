/* Eight lanes, with AVX2 and FMA. */
#include "lanes.h"

#include "../base/x86.h"

#define LANES 8
#define REGISTERS 16
#define NAME(kernel) fstep_##kernel##_avx2
#define TARGET __attribute__((target("avx2,fma")))

typedef __m256 floats;
typedef uint32_t words __attribute__((vector_size(32)));
typedef __m256 truths;

FSTEP_INLINE floats square_root(floats x) { return _mm256_sqrt_ps(x); }

FSTEP_INLINE floats clamp(floats x, float limit) {
    const __m256i positive = _mm256_min_epi32((__m256i)x, (__m256i)_mm256_set1_ps(limit));
    return (floats)_mm256_min_epu32(positive, (__m256i)_mm256_set1_ps(-limit));
}

FSTEP_INLINE words larger(words a, words b) {
    return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

FSTEP_INLINE words keep_if_any(words x, words test, uint32_t mask) {
    return (words)_mm256_sign_epi32((__m256i)x, (__m256i)(test & mask));
}

FSTEP_INLINE words lane_numbers(void) { return (words){0, 1, 2, 3, 4, 5, 6, 7}; }

FSTEP_INLINE words load_bytes(const uint8_t *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

FSTEP_INLINE words load_halves(const uint8_t *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

FSTEP_INLINE floats spread(float x) { return _mm256_set1_ps(x); }

FSTEP_INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

FSTEP_INLINE truths less(floats a, floats b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }

FSTEP_INLINE truths at_most(floats a, floats b) { return _mm256_cmp_ps(a, b, _CMP_LE_OQ); }

FSTEP_INLINE truths equal(floats a, floats b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }

FSTEP_INLINE floats choose(truths which, floats yes, floats no) {
    return _mm256_blendv_ps(no, yes, which);
}

FSTEP_INLINE floats capped(floats x, float limit) { return _mm256_min_ps(spread(limit), x); }

FSTEP_INLINE floats from_integers(words x) { return _mm256_cvtepi32_ps((__m256i)x); }

FSTEP_INLINE floats load_some(const float *from, size_t count) {
    const __m256i wanted = _mm256_set1_epi32((int)count);
    return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(wanted, (__m256i)lane_numbers()));
}

/* In pieces, since a masked store takes many cycles on AMD's CPUs. */
FSTEP_INLINE void store_some(float *to, floats x, size_t count) {
    if (count == LANES) {
        _mm256_storeu_ps(to, x);
        return;
    }
    __m128 rest = _mm256_castps256_ps128(x);
    if (count & 4) {
        _mm_storeu_ps(to, rest);
        rest = _mm256_extractf128_ps(x, 1);
        to += 4;
    }
    if (count & 2) {
        _mm_storel_epi64((void *)to, (__m128i)rest);
        rest = _mm_movehl_ps(rest, rest);
        to += 2;
    }
    if (count & 1) {
        _mm_store_ss(to, rest);
    }
}

FSTEP_INLINE floats exchange(floats x, unsigned distance) {
    return _mm256_permutevar8x32_ps(x, (__m256i)(lane_numbers() ^ distance));
}

/* Transposes four blocks of 4 x 4 where they are, then swaps the two off the diagonal. */
FSTEP_INLINE void transpose(floats x[LANES]) {
    floats y[LANES];
#pragma GCC unroll 2
    for (size_t i = 0; i < LANES; i += 4) {
        const floats a = _mm256_unpacklo_ps(x[i], x[i + 2]), b = _mm256_unpackhi_ps(x[i], x[i + 2]);
        const floats c = _mm256_unpacklo_ps(x[i + 1], x[i + 3]);
        const floats d = _mm256_unpackhi_ps(x[i + 1], x[i + 3]);
        y[i] = _mm256_unpacklo_ps(a, c);
        y[i + 1] = _mm256_unpackhi_ps(a, c);
        y[i + 2] = _mm256_unpacklo_ps(b, d);
        y[i + 3] = _mm256_unpackhi_ps(b, d);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) {
        x[i] = _mm256_permute2f128_ps(y[i], y[i + 4], 0x20);
        x[i + 4] = _mm256_permute2f128_ps(y[i], y[i + 4], 0x31);
    }
}

#include "common.h"
