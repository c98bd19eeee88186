/* bfloat16 state: the top 16 bits of each float. */

TARGET void NAME(decode_bfloat16)(const uint8_t *encoded, size_t count, bool is_signed,
                                  float *values) {
    for (; count >= LANES; count -= LANES, values += LANES, encoded += 2 * LANES) {
        prefetch(encoded, 2 * FSTEP_TILE);
        store(values, from_bits(load_halves(encoded) << 16));
    }
    if (LANES > 1 && count) {
        fstep_decode_bfloat16_scalar(encoded, count, is_signed, values);
    }
}

TARGET void NAME(encode_bfloat16)(const float *values, size_t count, bool is_signed,
                                  fstep_dither dither, uint8_t *encoded) {
    words noise = dither.first + lane_numbers() * dither.stride;
    size_t i = 0;
    for (; i + LANES <= count; i += LANES, noise += LANES * dither.stride) {
        store_halves(encoded + 2 * i, (bits_of(load(values + i)) + (noise >> 16)) >> 16);
    }
    if (LANES > 1 && i < count) {
        dither.first += (uint32_t)i * dither.stride;
        fstep_encode_bfloat16_scalar(values + i, count - i, is_signed, dither, encoded + 2 * i);
    }
}
