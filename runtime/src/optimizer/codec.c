/* The formats in which moments are stored. Their arithmetic is in kernels/. */
#include "optimizer.h"

const fstep_codec *fstep_float32_state(void) {
    static const fstep_codec float32 = {
        .dtype = FSTEP_FLOAT32,
        .bytes_per_weight = 4,
        .update_run = fstep_update_in_place,
    };
    return &float32;
}

const fstep_codec *fstep_bfloat16_state(void) {
    static const fstep_codec bfloat16 = {
        .dtype = FSTEP_BFLOAT16,
        .bytes_per_weight = 2,
        .update_run = fstep_update_encoded,
        .decode = FSTEP_KERNEL_TABLE(decode_bfloat16),
        .encode = FSTEP_KERNEL_TABLE(encode_bfloat16),
    };
    return &bfloat16;
}

const fstep_codec *fstep_int8_state(void) {
    static const fstep_codec int8 = {
        .dtype = FSTEP_INT8,
        .bytes_per_weight = 1,
        .bytes_per_block = FSTEP_INT8_HEADER,
        .update_run = fstep_update_int8,
        .decode = FSTEP_KERNEL_TABLE(decode_int8),
        .encode = FSTEP_KERNEL_TABLE(encode_int8),
    };
    return &int8;
}

void fstep_encode_moment(const fstep_codec *codec, fstep_backend backend, size_t moment,
                         const float *values, size_t count, void *encoded) {
    if (codec->dtype == FSTEP_FLOAT32) {
        __builtin_memcpy(encoded, values, count * sizeof(float));
        return;
    }
    const fstep_dither to_nearest = {.first = 0x80000000u};
    codec->encode[fstep_choose_backend(backend)](values, count, moment == 0, to_nearest, encoded);
}

void fstep_decode_moment(const fstep_codec *codec, fstep_backend backend, size_t moment,
                         const void *encoded, size_t count, float *values) {
    if (codec->dtype == FSTEP_FLOAT32) {
        __builtin_memcpy(values, encoded, count * sizeof(float));
        return;
    }
    codec->decode[fstep_choose_backend(backend)](encoded, count, moment == 0, values);
}
