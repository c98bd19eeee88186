/* Lanes of 16 and 8 bits, with AVX-512BW. scalar.h says what each operation does. */
#include "../avx512.h"

#define HALF_VECTORS 2
#define BYTE_VECTORS 1
#define SEARCHED 16

typedef uint16_t halves __attribute__((vector_size(64)));

FSTEP_INLINE void store_halves(uint8_t *to, words x) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)x));
}

FSTEP_INLINE words load_signed_bytes(const uint8_t *from) {
    return (words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}

FSTEP_INLINE words shift_left(words x, unsigned count) {
    return (words)_mm512_sllv_epi32((__m512i)x, _mm512_set1_epi32((int)count));
}

FSTEP_INLINE halves narrow(const words x[HALF_VECTORS], int shift) {
    return (halves)_mm512_packs_epi32(_mm512_srai_epi32((__m512i)x[0], (unsigned)shift),
                                      _mm512_srai_epi32((__m512i)x[1], (unsigned)shift));
}

FSTEP_INLINE halves excess(halves a, halves b) {
    return (halves)_mm512_subs_epu16((__m512i)a, (__m512i)b);
}

FSTEP_INLINE halves larger_halves(halves a, halves b) {
    return (halves)_mm512_max_epu16((__m512i)a, (__m512i)b);
}

/* Each round interleaves two vectors, and halves the lanes that each one's maximum is spread over.
 */
FSTEP_INLINE __m512i largest_of_eight(const halves x[8]) {
    __m512i y[4];
    FSTEP_UNROLL
    for (size_t i = 0; i < 4; ++i) {
        const __m512i a = (__m512i)x[2 * i], b = (__m512i)x[2 * i + 1];
        y[i] = _mm512_max_epu16(_mm512_unpacklo_epi16(a, b), _mm512_unpackhi_epi16(a, b));
    }
    y[0] = _mm512_max_epu16(_mm512_unpacklo_epi32(y[0], y[1]), _mm512_unpackhi_epi32(y[0], y[1]));
    y[2] = _mm512_max_epu16(_mm512_unpacklo_epi32(y[2], y[3]), _mm512_unpackhi_epi32(y[2], y[3]));
    return _mm512_max_epu16(_mm512_unpacklo_epi64(y[0], y[2]), _mm512_unpackhi_epi64(y[0], y[2]));
}

FSTEP_INLINE halves largest_of_each(const halves x[SEARCHED]) {
    const __m512i a = largest_of_eight(x), b = largest_of_eight(x + 8);
    const __m512i both = _mm512_max_epu16(_mm512_shuffle_i32x4(a, b, _MM_SHUFFLE(1, 0, 1, 0)),
                                          _mm512_shuffle_i32x4(a, b, _MM_SHUFFLE(3, 2, 3, 2)));
    return (halves)_mm512_max_epu16(_mm512_shuffle_i32x4(both, both, _MM_SHUFFLE(2, 0, 2, 0)),
                                    _mm512_shuffle_i32x4(both, both, _MM_SHUFFLE(3, 1, 3, 1)));
}

FSTEP_INLINE halves keep_halves_if(halves x, halves test) {
    return (halves)_mm512_maskz_mov_epi16(_mm512_test_epi16_mask((__m512i)test, (__m512i)test),
                                          (__m512i)x);
}

/* Packing stays within each 128 bits, so these bytes have been dealt out in fours. */
FSTEP_INLINE void store_in_order(uint8_t *to, __m256i bytes) {
    const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    _mm256_storeu_si256((void *)to, _mm256_permutevar8x32_epi32(bytes, order));
}

FSTEP_INLINE void store_bytes(uint8_t *to, const halves x[BYTE_VECTORS]) {
    store_in_order(to, _mm512_cvtepi16_epi8((__m512i)*x));
}

FSTEP_INLINE void store_signs_and_sizes(uint8_t *to, const halves signs[BYTE_VECTORS],
                                        const halves sizes[BYTE_VECTORS]) {
    const __mmask32 positive = _mm512_cmpgt_epi16_mask((__m512i)*sizes, _mm512_setzero_si512());
    const halves bytes = *sizes | (*signs >> 8 & 0x80);
    store_in_order(to, _mm512_maskz_cvtepi16_epi8(positive, (__m512i)bytes));
}
