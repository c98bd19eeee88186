/* The formulas: sum of squares, Adam, AdamW and SGD. */

enum {
    AHEAD = 2048,                                               /* bytes to prefetch ahead */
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

/* What is left for the scalar backend, once vectors have taken `done` elements. */
FSTEP_INLINE fstep_span span_after(fstep_span span, size_t done) {
    span.weights += done;
    span.gradient += done;
    for (size_t m = 0; m < FSTEP_MAX_MOMENTS && span.moments[m]; ++m) {
        span.moments[m] += done;
    }
    return span;
}

FSTEP_INLINE void finish_with(fstep_update_kernel *scalar, const fstep_coefficients *c,
                              const fstep_span *span, size_t count) {
    if (count % LANES) {
        const fstep_span tail = span_after(*span, count - count % LANES);
        scalar(c, &tail, count % LANES);
    }
}

FSTEP_INLINE floats average(fstep_average c, floats x, floats sample) {
    return c.keep * x + c.gain * sample;
}

FSTEP_INLINE floats average_square(fstep_average c, floats x, floats sample) {
    return c.keep * x + c.gain * sample * sample;
}

/* Adam adds the decay to the gradient. The check pass has not seen the weight, hence the clamp. */
FSTEP_INLINE floats adam_gradient(fstep_adam_coefficients c, bool coupled, floats g, floats w) {
    return coupled ? clamp(g + c.weight_decay * w, FSTEP_SAFE_GRADIENT) : g;
}

FSTEP_INLINE floats adam_change(fstep_adam_coefficients c, floats m, floats v) {
    return c.step_size * m / (square_root(v) + c.eps);
}

/* The loops take at least one vector. They test at the bottom, which -Os would not do for them. */
FSTEP_INLINE void adam_loop(float scale, fstep_adam_coefficients c, fstep_span s, size_t count,
                            bool coupled, bool plain) {
    float *largest = plain ? NULL : s.moments[2];
    size_t i = 0;
    do {
        const floats w = fetch(s.weights + i);
        const floats g = adam_gradient(c, coupled, scale * fetch(s.gradient + i), w);
        const floats m = average(c.first, fetch(s.moments[0] + i), g);
        floats v = average_square(c.second, fetch(s.moments[1] + i), g);
        store_moment(s.moments[0] + i, m);
        store_moment(s.moments[1] + i, v);
        floats change;
        if (plain) {
            change = adam_change(c, m, v);
        } else {
            if (largest) { /* amsgrad. Floats that are not negative are ordered like their bits. */
                v = from_bits(larger(bits_of(v), bits_of(fetch(largest))));
                store_moment(largest, v);
                largest += LANES;
            }
            change = clamp(adam_change(c, m, v), FSTEP_SAFE_CHANGE);
        }
        store(s.weights + i, c.keep * w - change);
    } while ((i += LANES) != count - count % LANES);
}

TARGET void NAME(adamw)(const fstep_coefficients *c, const fstep_span *span, size_t count) {
    if (count >= LANES && (FSTEP_COMPACT || !c->adam.plain)) {
        adam_loop(c->gradient_scale, c->adam, *span, count, false, c->adam.plain);
    } else if (count >= LANES) {
        adam_loop(c->gradient_scale, c->adam, *span, count, false, true);
    }
    finish_with(fstep_adamw_scalar, c, span, count);
}

TARGET void NAME(adam)(const fstep_coefficients *c, const fstep_span *span, size_t count) {
    const bool coupled = c->adam.weight_decay != 0;
    if (count >= LANES) {
        adam_loop(c->gradient_scale, c->adam, *span, count, coupled, c->adam.plain);
    }
    finish_with(fstep_adam_scalar, c, span, count);
}

FSTEP_INLINE void sgd_loop(float scale, fstep_sgd_coefficients c, fstep_span s, size_t count,
                           bool decay, bool momentum) {
    size_t i = 0;
    do {
        const floats w = fetch(s.weights + i);
        floats g = scale * fetch(s.gradient + i);
        if (decay) {
            g = clamp(g + c.weight_decay * w, c.limit);
        }
        if (momentum) {
            const floats m = clamp(average(c.momentum, fetch(s.moments[0] + i), g), c.limit);
            store_moment(s.moments[0] + i, m);
            if (c.nesterov) {
                g += c.momentum.keep * m;
            } else {
                g = m;
            }
        }
        store(s.weights + i, w - c.lr * g);
    } while ((i += LANES) != count - count % LANES);
}

TARGET void NAME(sgd)(const fstep_coefficients *c, const fstep_span *span, size_t count) {
    const bool decay = c->sgd.decays, momentum = span->moments[0] != NULL;
    if (count >= LANES && (decay || momentum)) {
        sgd_loop(c->gradient_scale, c->sgd, *span, count, decay, momentum);
    } else if (count >= LANES) {
        sgd_loop(c->gradient_scale, c->sgd, *span, count, false, false);
    }
    finish_with(fstep_sgd_scalar, c, span, count);
}
