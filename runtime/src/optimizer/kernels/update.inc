/* The formulas: sum of squares, Adam, AdamW and SGD. */

enum {
    AHEAD = 2048,
    HELD = FSTEP_COMPACT && LANES == 1 ? 4 : FSTEP_SUMS / LANES /* partial sums in registers */
};

/* Adds to the HELD vectors of sums at `sums`, from each of `rows` rows of FSTEP_SUMS values. */
FSTEP_INLINE void add_columns(const float *values, size_t rows, float *sums) {
    floats partial[HELD];
#pragma GCC unroll 16
    for (size_t k = 0; k < HELD; ++k) {
        partial[k] = load(sums + k * LANES);
    }
    for (size_t row = 0; row < rows; ++row) {
        prefetch(values + row * FSTEP_SUMS, 8 * AHEAD);
#pragma GCC unroll 16
        for (size_t k = 0; k < HELD; ++k) {
            const floats x = load(values + row * FSTEP_SUMS + k * LANES);
            partial[k] += x * x;
        }
    }
#pragma GCC unroll 16
    for (size_t k = 0; k < HELD; ++k) {
        store(sums + k * LANES, partial[k]);
    }
}

/* Element i goes to sums[i % FSTEP_SUMS]. */
TARGET void NAME(add_squares)(const float *values, size_t count, float sums[FSTEP_SUMS]) {
    const size_t rows = count / FSTEP_SUMS;
    for (size_t column = 0; rows && column < FSTEP_SUMS; column += HELD * LANES) {
        add_columns(values + column, rows, sums + column);
    }
    values += rows * FSTEP_SUMS;
    for (size_t i = 0; i < count % FSTEP_SUMS; ++i) {
        sums[i] += values[i] * values[i];
    }
}

FSTEP_INLINE floats fetch(const float *from) {
    prefetch(from, AHEAD);
    return load(from);
}

/* A decaying moment would otherwise stick at a subnormal value, where CPUs are slow. */
FSTEP_INLINE void store_moment(float *to, floats x) {
    const uint32_t exponent = 0x7F800000u;
    store(to, from_bits(keep_if_any(bits_of(x), bits_of(x), exponent)));
}

/* The loops take at least one vector. They test at the bottom, which -Os would not do for them. */
FSTEP_INLINE void adam_loop(float scale, fstep_adam_coefficients c, fstep_span s, size_t i,
                            size_t end, bool coupled, bool amsgrad) {
    float *largest = amsgrad ? s.moments[2] + i : NULL;
    do {
        const floats w = fetch(s.weights + i);
        floats g = scale * fetch(s.gradient + i);
        if (coupled) { /* the check pass has seen the gradient, but not the weight */
            g = clamp(g + c.weight_decay * w, FSTEP_SAFE_GRADIENT);
        }
        const floats m = c.first.keep * fetch(s.moments[0] + i) + c.first.gain * g;
        floats v = c.second.keep * fetch(s.moments[1] + i) + c.second.gain * g * g;
        store_moment(s.moments[0] + i, m);
        store_moment(s.moments[1] + i, v);
        if (amsgrad) { /* floats that are not negative are ordered like their bits */
            v = from_bits(larger(bits_of(v), bits_of(fetch(largest))));
            store_moment(largest, v);
            largest += LANES;
        }
        store(s.weights + i, c.keep * w - c.step_size * m / (square_root(v) + c.eps));
    } while ((i += LANES) != end);
}

TARGET void NAME(adamw)(const fstep_coefficients *c, const fstep_span *span, size_t begin,
                        size_t end) {
    const size_t done = end - (end - begin) % LANES;
    if (done != begin && (FSTEP_COMPACT || c->adam.amsgrad)) {
        adam_loop(c->gradient_scale, c->adam, *span, begin, done, false, c->adam.amsgrad);
    } else if (done != begin) {
        adam_loop(c->gradient_scale, c->adam, *span, begin, done, false, false);
    }
    if (LANES > 1 && done < end) {
        fstep_adamw_scalar(c, span, done, end);
    }
}

TARGET void NAME(adam)(const fstep_coefficients *c, const fstep_span *span, size_t begin,
                       size_t end) {
    const bool coupled = c->adam.weight_decay != 0;
    const size_t done = end - (end - begin) % LANES;
    if (done != begin) {
        adam_loop(c->gradient_scale, c->adam, *span, begin, done, coupled, c->adam.amsgrad);
    }
    if (LANES > 1 && done < end) {
        fstep_adam_scalar(c, span, done, end);
    }
}

FSTEP_INLINE void sgd_loop(float scale, fstep_sgd_coefficients c, fstep_span s, size_t i,
                           size_t end, bool decay, bool momentum) {
    do {
        const floats w = fetch(s.weights + i);
        floats g = scale * fetch(s.gradient + i);
        if (decay) {
            g += c.weight_decay * w;
        }
        if (momentum) {
            const floats m = c.momentum * fetch(s.moments[0] + i) + c.gain * g;
            store_moment(s.moments[0] + i, m);
            if (c.nesterov) {
                g += c.momentum * m;
            } else {
                g = m;
            }
        }
        store(s.weights + i, w - c.lr * g);
    } while ((i += LANES) != end);
}

TARGET void NAME(sgd)(const fstep_coefficients *c, const fstep_span *span, size_t begin,
                      size_t end) {
    const bool decay = c->sgd.weight_decay != 0, momentum = span->moments[0] != NULL;
    const size_t done = end - (end - begin) % LANES;
    if (done != begin && (decay || momentum)) {
        sgd_loop(c->gradient_scale, c->sgd, *span, begin, done, decay, momentum);
    } else if (done != begin) {
        sgd_loop(c->gradient_scale, c->sgd, *span, begin, done, false, false);
    }
    if (LANES > 1 && done < end) {
        fstep_sgd_scalar(c, span, done, end);
    }
}
