/* The formulas: sum of squares, AdamW and SGD. */

enum {
    AHEAD = 2048
};

/* Element i goes to sums[i % FSTEP_SUMS]. */
TARGET void NAME(add_squares)(const float *values, size_t count, float sums[FSTEP_SUMS]) {
    floats partial[FSTEP_SUMS / LANES];
#pragma GCC unroll 16
    for (size_t k = 0; k < FSTEP_SUMS / LANES; ++k) {
        partial[k] = load(sums + k * LANES);
    }
    for (; count >= FSTEP_SUMS; count -= FSTEP_SUMS, values += FSTEP_SUMS) {
        prefetch(values, 8 * AHEAD);
#pragma GCC unroll 16
        for (size_t k = 0; k < FSTEP_SUMS / LANES; ++k) {
            const floats x = load(values + k * LANES);
            partial[k] += x * x;
        }
    }
#pragma GCC unroll 16
    for (size_t k = 0; k < FSTEP_SUMS / LANES; ++k) {
        store(sums + k * LANES, partial[k]);
    }
    for (size_t i = 0; i < count; ++i) {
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

FSTEP_INLINE size_t adamw_loop(float scale, fstep_adamw_coefficients c, fstep_span s, size_t i,
                               size_t end, bool amsgrad) {
    for (; i + LANES <= end; i += LANES) {
        const floats w = fetch(s.weights + i);
        const floats g = scale * fetch(s.gradient + i);
        const floats m = c.beta1 * fetch(s.moments[0] + i) + c.gain1 * g;
        floats v = c.beta2 * fetch(s.moments[1] + i) + c.gain2 * g * g;
        store_moment(s.moments[0] + i, m);
        store_moment(s.moments[1] + i, v);
        if (amsgrad) { /* floats that are not negative are ordered like their bits */
            v = from_bits(larger(bits_of(v), bits_of(fetch(s.moments[2] + i))));
            store_moment(s.moments[2] + i, v);
        }
        store(s.weights + i, c.keep * w - c.step_size * m / (square_root(v) + c.eps));
    }
    return i;
}

TARGET void NAME(adamw)(const fstep_coefficients *c, const fstep_span *span, size_t begin,
                        size_t end) {
    const size_t done = c->adamw.amsgrad
                            ? adamw_loop(c->gradient_scale, c->adamw, *span, begin, end, true)
                            : adamw_loop(c->gradient_scale, c->adamw, *span, begin, end, false);
    if (LANES > 1 && done < end) {
        fstep_adamw_scalar(c, span, done, end);
    }
}

FSTEP_INLINE size_t sgd_loop(float scale, fstep_sgd_coefficients c, fstep_span s, size_t i,
                             size_t end, bool decay, bool momentum) {
    for (; i + LANES <= end; i += LANES) {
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
    }
    return i;
}

TARGET void NAME(sgd)(const fstep_coefficients *c, const fstep_span *span, size_t begin,
                      size_t end) {
    const bool decay = c->sgd.weight_decay != 0, momentum = span->moments[0] != NULL;
    const size_t done =
        decay || momentum ? sgd_loop(c->gradient_scale, c->sgd, *span, begin, end, decay, momentum)
                          : sgd_loop(c->gradient_scale, c->sgd, *span, begin, end, false, false);
    if (LANES > 1 && done < end) {
        fstep_sgd_scalar(c, span, done, end);
    }
}
