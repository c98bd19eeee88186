/* Lanes of 16 and 8 bits, with AVX2. scalar.h says what each operation does. */
#include "../avx2.h"

#define HALF_VECTORS 2
#define BYTE_VECTORS 2
#define SEARCHED 16

typedef uint16_t halves __attribute__((vector_size(32)));

FSTEP_INLINE __m128i low_part(__m256i x) { return _mm256_castsi256_si128(x); }

FSTEP_INLINE __m128i high_part(__m256i x) { return _mm256_extracti128_si256(x, 1); }

FSTEP_INLINE void store_halves(uint8_t *to, words x) {
    _mm_storeu_si128((void *)to, _mm_packus_epi32(low_part((__m256i)x), high_part((__m256i)x)));
}

FSTEP_INLINE words load_signed_bytes(const uint8_t *from) {
    return (words)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
}

FSTEP_INLINE words shift_left(words x, unsigned count) {
    return (words)_mm256_sllv_epi32((__m256i)x, _mm256_set1_epi32((int)count));
}

FSTEP_INLINE halves narrow(const words x[HALF_VECTORS], int shift) {
    return (halves)_mm256_packs_epi32(_mm256_srai_epi32((__m256i)x[0], shift),
                                      _mm256_srai_epi32((__m256i)x[1], shift));
}

FSTEP_INLINE halves excess(halves a, halves b) {
    return (halves)_mm256_subs_epu16((__m256i)a, (__m256i)b);
}

FSTEP_INLINE halves larger_halves(halves a, halves b) {
    return (halves)_mm256_max_epu16((__m256i)a, (__m256i)b);
}

/* Each round interleaves two vectors, and halves the lanes that each one's maximum is spread over.
 */
FSTEP_INLINE __m256i largest_of_eight(const halves x[8]) {
    __m256i y[4];
    FSTEP_UNROLL
    for (size_t i = 0; i < 4; ++i) {
        const __m256i a = (__m256i)x[2 * i], b = (__m256i)x[2 * i + 1];
        y[i] = _mm256_max_epu16(_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b));
    }
    y[0] = _mm256_max_epu16(_mm256_unpacklo_epi32(y[0], y[1]), _mm256_unpackhi_epi32(y[0], y[1]));
    y[2] = _mm256_max_epu16(_mm256_unpacklo_epi32(y[2], y[3]), _mm256_unpackhi_epi32(y[2], y[3]));
    return _mm256_max_epu16(_mm256_unpacklo_epi64(y[0], y[2]), _mm256_unpackhi_epi64(y[0], y[2]));
}

FSTEP_INLINE halves largest_of_each(const halves x[SEARCHED]) {
    const __m256i a = largest_of_eight(x), b = largest_of_eight(x + 8);
    return (halves)_mm256_max_epu16(_mm256_blend_epi32(a, b, 0xF0),
                                    _mm256_permute2x128_si256(a, b, 0x21));
}

FSTEP_INLINE halves keep_halves_if(halves x, halves test) {
    return (halves)_mm256_sign_epi16((__m256i)x, (__m256i)test);
}

/* Packing stays within each 128 bits, so these bytes have been dealt out in fours. */
FSTEP_INLINE void store_in_order(uint8_t *to, __m256i bytes) {
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((void *)to, _mm256_permutevar8x32_epi32(bytes, order));
}

FSTEP_INLINE void store_bytes(uint8_t *to, const halves x[BYTE_VECTORS]) {
    store_in_order(to, _mm256_packus_epi16((__m256i)x[0], (__m256i)x[1]));
}

FSTEP_INLINE void store_signs_and_sizes(uint8_t *to, const halves signs[BYTE_VECTORS],
                                        const halves sizes[BYTE_VECTORS]) {
    const __m256i size = _mm256_packus_epi16((__m256i)sizes[0], (__m256i)sizes[1]);
    const __m256i sign = _mm256_packs_epi16((__m256i)signs[0], (__m256i)signs[1]);
    store_in_order(to, _mm256_sign_epi8(size | (sign & _mm256_set1_epi8(-128)), size));
}
