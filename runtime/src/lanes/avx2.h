/* Eight lanes, with AVX2. */
#include "lanes.h"

#include "../base/x86.h"

#define LANES 8
#define NAME(kernel) fstep_##kernel##_avx2
#define TARGET __attribute__((target("avx2")))

typedef __m256 floats;
typedef uint32_t words __attribute__((vector_size(32)));

FSTEP_INLINE floats square_root(floats x) { return _mm256_sqrt_ps(x); }

FSTEP_INLINE floats clamp(floats x, float limit) {
    return _mm256_max_ps(_mm256_set1_ps(-limit), _mm256_min_ps(_mm256_set1_ps(limit), x));
}

FSTEP_INLINE words larger(words a, words b) {
    return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

FSTEP_INLINE __m128i low_half(words x) { return _mm256_castsi256_si128((__m256i)x); }

FSTEP_INLINE __m128i high_half(words x) { return _mm256_extracti128_si256((__m256i)x, 1); }

FSTEP_INLINE uint32_t largest_lane(words x) {
    __m128i peak = _mm_max_epi32(low_half(x), high_half(x));
    peak = _mm_max_epi32(peak, _mm_shuffle_epi32(peak, _MM_SHUFFLE(1, 0, 3, 2)));
    peak = _mm_max_epi32(peak, _mm_shuffle_epi32(peak, _MM_SHUFFLE(2, 3, 0, 1)));
    return (uint32_t)_mm_cvtsi128_si32(peak);
}

FSTEP_INLINE words keep_if_any(words x, words test, uint32_t mask) {
    return x & ~(words)((test & mask) == 0);
}

FSTEP_INLINE words lane_numbers(void) { return (words){0, 1, 2, 3, 4, 5, 6, 7}; }

FSTEP_INLINE __m128i narrow(words x) { return _mm_packus_epi32(low_half(x), high_half(x)); }

FSTEP_INLINE words load_bytes(const uint8_t *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

FSTEP_INLINE void store_bytes(uint8_t *to, words x) {
    _mm_storel_epi64((void *)to, _mm_packus_epi16(narrow(x), narrow(x)));
}

FSTEP_INLINE words load_halves(const uint8_t *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

FSTEP_INLINE void store_halves(uint8_t *to, words x) { _mm_storeu_si128((void *)to, narrow(x)); }

#include "common.h"
