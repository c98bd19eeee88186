/* Small state. Both formats keep the top bits of a float and round the rest by a dither.
 *
 * bfloat16 is the top 16 bits.
 *
 * For int8, a value's level is its exponent and top three mantissa bits: eight levels an octave,
 * over the whole range of float32. A block of FSTEP_BLOCK values stores a 16-bit base, then one
 * code each: level - base, or 0 for zero. The base puts the block's largest value at the top code.
 * Levels are absolute, so moving the base rounds nothing again.
 *
 *   first moment    sign and 7 bits   16 octaves   too small for the block: zero
 *   second moment   8 bits            32 octaves   too small for the block: code 1
 *
 * Either way a small value beside a large one makes a step shorter, never longer. */

enum {
    LEVEL_SHIFT = 20,
    SIGN_CODE = 0x80
};

FSTEP_INLINE words first_noise(fstep_dither dither) {
    return dither.first + lane_numbers() * dither.stride;
}

FSTEP_INLINE fstep_dither skip(fstep_dither dither, size_t count) {
    return (fstep_dither){dither.first + (uint32_t)count * dither.stride, dither.stride};
}

/* Drops the low `shift` bits. */
FSTEP_INLINE words round_off(words bits, words noise, unsigned shift) {
    return (bits + (noise >> (32 - shift))) >> shift;
}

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
    words noise = first_noise(dither);
    size_t i = 0;
    for (; i + LANES <= count; i += LANES, noise += LANES * dither.stride) {
        store_halves(encoded + 2 * i, round_off(bits_of(load(values + i)), noise, 16));
    }
    if (LANES > 1 && i < count) {
        fstep_encode_bfloat16_scalar(values + i, count - i, is_signed, skip(dither, i),
                                     encoded + 2 * i);
    }
}

FSTEP_INLINE uint32_t top_code(bool is_signed) { return is_signed ? SIGN_CODE - 1 : 0xFF; }

FSTEP_INLINE words magnitude(words bits, bool is_signed) {
    return is_signed ? bits & 0x7FFFFFFFu : bits;
}

FSTEP_INLINE void decode_block(const uint8_t *block, size_t count, bool is_signed, float *values) {
    const uint32_t base = block[0] | (uint32_t)block[1] << 8;
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i += LANES) {
        const words code = load_bytes(block + FSTEP_INT8_HEADER + i);
        words bits = ((code & top_code(is_signed)) + base) << LEVEL_SHIFT;
        if (is_signed) {
            bits |= code << 24 & 0x80000000u;
        }
        store(values + i, from_bits(keep_if_any(bits, code, top_code(is_signed))));
    }
}

FSTEP_INLINE void encode_block(const float *values, size_t count, bool is_signed, words noise,
                               uint32_t noise_stride, uint8_t *block) {
    words peak = magnitude(bits_of(load(values)), is_signed);
#pragma GCC unroll 4
    for (size_t i = LANES; i < count; i += LANES) {
        peak = larger(peak, magnitude(bits_of(load(values + i)), is_signed));
    }
    const uint32_t top = (largest_lane(peak) + (1u << LEVEL_SHIFT) - 1) >> LEVEL_SHIFT;
    const uint32_t base = top > top_code(is_signed) ? top - top_code(is_signed) : 0;
    block[0] = (uint8_t)base;
    block[1] = (uint8_t)(base >> 8);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i += LANES, noise += LANES * noise_stride) {
        const words bits = bits_of(load(values + i));
        const words above_base = round_off(magnitude(bits, is_signed), noise, LEVEL_SHIFT) - base;
        const words code = is_signed ? larger(above_base, splat(0)) | (bits >> 24 & SIGN_CODE)
                                     : keep_if_any(larger(above_base, splat(1)), bits, UINT32_MAX);
        store_bytes(block + FSTEP_INT8_HEADER + i, code);
    }
}

/* Vectors take the whole blocks, and leave a partial one to the scalar backend. */
FSTEP_INLINE size_t block_length(size_t remaining) {
    return remaining >= FSTEP_BLOCK ? FSTEP_BLOCK : LANES > 1 ? 0 : remaining;
}

FSTEP_INLINE size_t decode_blocks(const uint8_t *block, size_t count, bool is_signed,
                                  float *values) {
    size_t i = 0;
    for (size_t length; (length = block_length(count - i)) != 0; i += length) {
        prefetch(block, 2 * FSTEP_TILE);
        decode_block(block, length, is_signed, values + i);
        block += FSTEP_INT8_HEADER + length;
    }
    return i;
}

FSTEP_INLINE size_t encode_blocks(const float *values, size_t count, bool is_signed,
                                  fstep_dither dither, uint8_t *block) {
    words noise = first_noise(dither);
    size_t i = 0;
    for (size_t length; (length = block_length(count - i)) != 0; i += length) {
        encode_block(values + i, length, is_signed, noise, dither.stride, block);
        block += FSTEP_INT8_HEADER + length;
        noise += FSTEP_BLOCK * dither.stride;
    }
    return i;
}

FSTEP_INLINE size_t bytes_of_blocks(size_t count) {
    return count + count / FSTEP_BLOCK * FSTEP_INT8_HEADER;
}

/* Vector backends get a loop for each value of `is_signed`. The scalar one stays small. */
TARGET void NAME(decode_int8)(const uint8_t *encoded, size_t count, bool is_signed, float *values) {
    const size_t done = LANES > 1 && is_signed ? decode_blocks(encoded, count, true, values)
                                               : decode_blocks(encoded, count, is_signed, values);
    if (LANES > 1 && done < count) {
        fstep_decode_int8_scalar(encoded + bytes_of_blocks(done), count - done, is_signed,
                                 values + done);
    }
}

TARGET void NAME(encode_int8)(const float *values, size_t count, bool is_signed,
                              fstep_dither dither, uint8_t *encoded) {
    const size_t done = LANES > 1 && is_signed
                            ? encode_blocks(values, count, true, dither, encoded)
                            : encode_blocks(values, count, is_signed, dither, encoded);
    if (LANES > 1 && done < count) {
        fstep_encode_int8_scalar(values + done, count - done, is_signed, skip(dither, done),
                                 encoded + bytes_of_blocks(done));
    }
}
