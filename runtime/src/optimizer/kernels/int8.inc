/* int8 state, whose format docs/checkpoint-format.md gives.
 *
 * A float's level is its exponent and top three mantissa bits: eight levels an octave. A block has
 * a header with a base level, then a code for each value: how far it lies above the base, or 0 for
 * zero. The base puts the block's largest value among the top codes. Codes stand for points of one
 * grid over all of float32, so moving the base rounds nothing again.
 *
 *   first moment    sign and 7 bits   16 octaves        too small for the block: zero
 *   second moment   8 bits            4 to 64 octaves   too small for the block: code 1
 *
 * The second moment remembers a rounding error for thousands of steps, so its codes lie as close
 * together as the block's range allows. Their fineness is 3 at eight codes a level, 0 at one, and
 * -1 at two levels a code.
 *
 * Encoding first rounds each value to 16 bits, so that the rest takes half as many vectors: the
 * first moment to its sign and level, and the second to a bfloat16, in sixteenths of a level. */

enum {
    BLOCK_BYTES = FSTEP_INT8_HEADER + FSTEP_BLOCK,
    HALF_LANES = HALF_VECTORS * LANES,
    LEVEL_SHIFT = 20,
    LEVEL_BITS = 0x7FF,
    LEAST_NORMAL_LEVEL = 8,
    /* A second moment without any of these bits counts as zero: it may have been subnormal. */
    NONZERO_BITS = 0x7F00,
    /* MIRROR - x wraps around, and is largest for the smallest x that does not count as zero. */
    MIRROR = 0xFF
};

/* Vectors take the whole blocks, and leave a partial one to the scalar backend. */
FSTEP_INLINE size_t block_length(size_t remaining) {
    return remaining >= FSTEP_BLOCK ? FSTEP_BLOCK : LANES > 1 ? 0 : remaining;
}

/* Loops over a block have a constant length only with vectors, and so only those unroll. */
#if LANES > 1
#define UNROLL FSTEP_UNROLL
#else
#define UNROLL
#endif

/* ---- Decoding ------------------------------------------------------------------------------ */

/* The values of a block from `i` on. */
FSTEP_INLINE floats decode(const uint8_t *block, uint32_t header, size_t i, bool is_signed) {
    const uint8_t *codes = block + FSTEP_INT8_HEADER + i;
    const uint32_t base = header << LEVEL_SHIFT; /* which drops the fineness */
    if (is_signed) {
        const uint32_t sign = 0x80000000u, size = 0x7F << LEVEL_SHIFT;
        const words code = load_signed_bytes(codes) << LEVEL_SHIFT;
        return from_bits(keep_if_any((code & (sign | size)) + base, code, size));
    }
    const words code = load_bytes(codes);
    const unsigned shift = (unsigned)(LEVEL_SHIFT - fstep_int8_fineness(header));
    return from_bits(keep_if_any(shift_left(code, shift) + base, code, UINT32_MAX));
}

FSTEP_INLINE void decode_blocks(const uint8_t *block, size_t count, bool is_signed, float *values) {
    for (size_t length; (length = block_length(count)) != 0; count -= length) {
        prefetch(block, 2 * FSTEP_TILE);
        const uint32_t header = fstep_int8_header(block);
        UNROLL
        for (size_t i = 0; i != length; i += LANES, values += LANES) {
            store(values, decode(block, header, i, is_signed));
        }
        block += FSTEP_INT8_HEADER + length;
    }
}

TARGET void NAME(decode_int8)(const uint8_t *encoded, size_t count, bool is_signed, float *values) {
    if (is_signed) {
        decode_blocks(encoded, count, true, values);
    } else {
        decode_blocks(encoded, count, false, values);
    }
    if (LANES > 1 && count % FSTEP_BLOCK) {
        const size_t blocks = count / FSTEP_BLOCK;
        fstep_decode_int8_scalar(encoded + blocks * BLOCK_BYTES, count % FSTEP_BLOCK, is_signed,
                                 values + blocks * FSTEP_BLOCK);
    }
}

/* ---- Rounding to 16 bits ------------------------------------------------------------------- */

/* For the values of any block from `i` on. */
FSTEP_INLINE words noise_at(fstep_dither dither, size_t i) {
    return dither.first + (lane_numbers() + (uint32_t)i) * dither.stride;
}

/* `x` holds the values of a block from `i` on. The second moment is rounded twice, so it leaves the
 * top five bits of the noise for its code. Two such roundings are as good as one. */
FSTEP_INLINE halves round_to_halves(const floats x[HALF_VECTORS], size_t i, bool is_signed,
                                    fstep_dither dither) {
    const int shift = is_signed ? LEVEL_SHIFT : 16;
    words bits[HALF_VECTORS];
    UNROLL
    for (size_t k = 0; k < HALF_VECTORS; ++k) {
        const words noise = noise_at(dither, i + k * LANES) << (is_signed ? 0 : 5);
        bits[k] = bits_of(x[k]) + (noise >> (32 - shift));
    }
    return narrow(bits, shift);
}

/* ---- Choosing the grids of several blocks, one in each lane -------------------------------- */

typedef union each_block {
    halves all;
    uint16_t of[HALF_LANES];
} each_block;

typedef struct grids {
    each_block header;
    /* The second moment's alone: what code 1 stands for, and 256 / the spacing of the codes. */
    each_block lowest, scale;
} grids;

FSTEP_INLINE halves every_half(unsigned x) { return (halves){0} + (uint16_t)x; }

/* The base stays above the subnormals, so that they become zero. */
FSTEP_INLINE void fit_signed(halves largest, grids *fitted) {
    fitted->header.all =
        excess(largest, every_half(0x7F + LEAST_NORMAL_LEVEL)) + LEAST_NORMAL_LEVEL;
}

FSTEP_INLINE void fit_unsigned(halves largest, halves smallest, grids *fitted) {
    halves top = (halves)(largest + 15) >> 4;
    const halves levels = excess(top + 1, smallest >> 4);
    /* Starts from the finest grid, and doubles the spacing for as long as the levels do not fit. */
    halves fineness = every_half(FSTEP_INT8_FINEST);
    halves spacing = every_half(16 >> FSTEP_INT8_FINEST),
           scale = every_half(16 << FSTEP_INT8_FINEST);
    UNROLL
    for (int tried = FSTEP_INT8_FINEST; tried > FSTEP_INT8_COARSEST; --tried) {
        const halves too_wide = excess(levels, every_half(fstep_int8_reach(tried)));
        fineness -= keep_halves_if(every_half(1), too_wide);
        spacing += keep_halves_if(spacing, too_wide);
        scale -= keep_halves_if(scale >> 1, too_wide);
    }
    top = (halves)(top + (top & spacing >> 5)); /* codes two levels apart lie on the even ones */
    const halves base = excess(top, (halves)(spacing * 0xFF) >> 4);
    fitted->header.all = (halves)(base | fineness << 12);
    fitted->lowest.all = (halves)((base << 4) + spacing);
    fitted->scale.all = scale;
}

/* Each block has `vectors` vectors. With fewer than SEARCHED blocks, the first one is repeated. */
FSTEP_INLINE void fit_grids(const halves *rounded, size_t blocks, size_t vectors, bool is_signed,
                            grids *fitted) {
    halves largest[SEARCHED], mirrored[SEARCHED];
    UNROLL
    for (size_t b = 0; b < SEARCHED; ++b) {
        const halves *x = rounded + (b < blocks ? b * vectors : 0);
        const uint16_t size_bits = is_signed ? LEVEL_BITS : UINT16_MAX;
        largest[b] = *x & size_bits;
        mirrored[b] = MIRROR - *x;
        UNROLL
        for (size_t k = 1; k != vectors; ++k) {
            largest[b] = larger_halves(largest[b], x[k] & size_bits);
            mirrored[b] = larger_halves(mirrored[b], MIRROR - x[k]);
        }
    }
    if (is_signed) {
        fit_signed(largest_of_each(largest), fitted);
    } else {
        fit_unsigned(largest_of_each(largest), MIRROR - largest_of_each(mirrored), fitted);
    }
}

/* ---- Encoding ------------------------------------------------------------------------------ */

/* `x` holds the second moments of block `b` from `i` on. Codes are worked out in 256ths, and
 * a value below the lowest gets code 1 too. */
FSTEP_INLINE halves unsigned_codes(halves x, size_t i, const grids *fitted, size_t b,
                                   fstep_dither dither) {
    words noise[HALF_VECTORS];
    UNROLL
    for (size_t k = 0; k < HALF_VECTORS; ++k) {
        noise[k] = noise_at(dither, i + k * LANES) >> 8;
    }
    const halves above_lowest = excess(x, every_half(fitted->lowest.of[b])) * fitted->scale.of[b];
    const halves codes = (halves)(above_lowest + (narrow(noise, 16) + 256)) >> 8;
    return keep_halves_if(codes, x & NONZERO_BITS);
}

FSTEP_INLINE void write_blocks(const halves *rounded, size_t blocks, size_t vectors, bool is_signed,
                               fstep_dither dither, uint8_t *block) {
    grids fitted;
    fit_grids(rounded, blocks, vectors, is_signed, &fitted);
    for (size_t b = 0; b < blocks; ++b, block += BLOCK_BYTES) {
        const uint16_t header = fitted.header.of[b];
        block[0] = (uint8_t)header;
        block[1] = (uint8_t)(header >> 8);
        UNROLL
        for (size_t at = 0; at != vectors; at += BYTE_VECTORS, rounded += BYTE_VECTORS) {
            halves codes[BYTE_VECTORS];
            UNROLL
            for (size_t k = 0; k < BYTE_VECTORS; ++k) {
                codes[k] = is_signed ? excess(rounded[k] & LEVEL_BITS, every_half(header))
                                     : unsigned_codes(rounded[k], (at + k) * HALF_LANES, &fitted, b,
                                                      dither);
            }
            uint8_t *to = block + FSTEP_INT8_HEADER + at * HALF_LANES;
            if (is_signed) {
                store_signs_and_sizes(to, rounded, codes);
            } else {
                store_bytes(to, codes);
            }
        }
    }
}

FSTEP_INLINE void encode_blocks(const float *values, size_t count, bool is_signed,
                                fstep_dither dither, uint8_t *encoded) {
    const uint32_t kept_bits = is_signed ? UINT32_MAX : INT32_MAX; /* a caller may bring -0 */
    for (size_t length, blocks; (length = block_length(count)) != 0; count -= blocks * length) {
        halves rounded[SEARCHED * FSTEP_BLOCK / HALF_LANES], *next = rounded;
        blocks = LANES > 1 ? fstep_min(count / FSTEP_BLOCK, SEARCHED) : 1;
        for (size_t b = 0; b < blocks; ++b) {
            UNROLL
            for (size_t i = 0; i != length; i += HALF_LANES) {
                floats x[HALF_VECTORS];
                UNROLL
                for (size_t k = 0; k < HALF_VECTORS; ++k, values += LANES) {
                    x[k] = from_bits(bits_of(load(values)) & kept_bits);
                }
                *next++ = round_to_halves(x, i, is_signed, dither);
            }
        }
        write_blocks(rounded, blocks, length / HALF_LANES, is_signed, dither, encoded);
        encoded += blocks * (FSTEP_INT8_HEADER + length);
    }
}

TARGET void NAME(encode_int8)(const float *values, size_t count, bool is_signed,
                              fstep_dither dither, uint8_t *encoded) {
    if (is_signed) {
        encode_blocks(values, count, true, dither, encoded);
    } else {
        encode_blocks(values, count, false, dither, encoded);
    }
    if (LANES > 1 && count % FSTEP_BLOCK) {
        const size_t blocks = count / FSTEP_BLOCK;
        fstep_encode_int8_scalar(values + blocks * FSTEP_BLOCK, count % FSTEP_BLOCK, is_signed,
                                 dither, encoded + blocks * BLOCK_BYTES);
    }
}
