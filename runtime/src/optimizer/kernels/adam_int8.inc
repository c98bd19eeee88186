/* Adam or AdamW with int8 state, in one loop. It gives the bits of decoding, updating and encoding
 * in turn, but the moments stay in registers and the codec works while the divider is busy. */

FSTEP_INLINE void update_block(float scale, fstep_adam_coefficients c, bool coupled,
                               fstep_int8_span s, halves *first, halves *second) {
    const uint32_t headers[2] = {fstep_int8_header(s.moments[0]), fstep_int8_header(s.moments[1])};
    prefetch(s.moments[0], 2 * FSTEP_TILE);
    prefetch(s.moments[1], 2 * FSTEP_TILE);
    FSTEP_UNROLL
    for (size_t i = 0; i < FSTEP_BLOCK; i += FSTEP_LINE / sizeof(float)) {
        prefetch(s.weights + i, AHEAD);
        prefetch(s.gradient + i, AHEAD);
    }
    FSTEP_UNROLL
    for (size_t at = 0; at < FSTEP_BLOCK; at += HALF_LANES) {
        floats m[HALF_VECTORS], v[HALF_VECTORS];
        FSTEP_UNROLL
        for (size_t k = 0, i = at; k < HALF_VECTORS; ++k, i += LANES) {
            const floats w = load(s.weights + i);
            const floats g = adam_gradient(c, coupled, scale * load(s.gradient + i), w);
            m[k] = average(c.first, decode(s.moments[0], headers[0], i, true), g);
            v[k] = average_square(c.second, decode(s.moments[1], headers[1], i, false), g);
            store(s.weights + i, c.keep * w - adam_change(c, m[k], v[k]));
        }
        *first++ = round_to_halves(m, at, true, s.dither[0]);
        *second++ = round_to_halves(v, at, false, s.dither[1]);
    }
}

FSTEP_INLINE void update_blocks(float scale, fstep_adam_coefficients c, bool coupled,
                                fstep_int8_span s, size_t blocks) {
    enum {
        VECTORS = FSTEP_BLOCK / HALF_LANES
    };
    for (size_t some; (some = fstep_min(blocks, SEARCHED)) != 0; blocks -= some) {
        halves first[SEARCHED * VECTORS], second[SEARCHED * VECTORS];
        const fstep_int8_span start = s;
        for (size_t b = 0; b < some; ++b) {
            update_block(scale, c, coupled, s, first + b * VECTORS, second + b * VECTORS);
            s.weights += FSTEP_BLOCK;
            s.gradient += FSTEP_BLOCK;
            s.moments[0] += BLOCK_BYTES;
            s.moments[1] += BLOCK_BYTES;
        }
        write_blocks(first, some, VECTORS, true, s.dither[0], start.moments[0]);
        write_blocks(second, some, VECTORS, false, s.dither[1], start.moments[1]);
    }
}

TARGET void NAME(adam_int8)(const fstep_coefficients *c, bool coupled, const fstep_int8_span *span,
                            size_t blocks) {
    if (coupled) {
        update_blocks(c->gradient_scale, c->adam, true, *span, blocks);
    } else {
        update_blocks(c->gradient_scale, c->adam, false, *span, blocks);
    }
}
