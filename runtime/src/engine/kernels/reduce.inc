/* The sums and maxima of a map, over rows of values that lie one after another. */

enum {
    ROW_LANES = 16, /* a row is reduced in this many partial results, whatever LANES is */
    ROW_VECTORS = ROW_LANES / LANES
};

typedef struct reduction {
    float *to;
    ptrdiff_t row_stride; /* of the results */
    const float *values;
    size_t rows, columns;
    bool fresh; /* the results hold nothing yet */
    /* A row that is longer than a tile comes in parts. */
    size_t first_column;
    bool ends_row;
    float *partial;
} reduction;

FSTEP_INLINE floats neutral(bool is_sum) { return spread(is_sum ? 0 : -__builtin_inff()); }

FSTEP_INLINE floats combine(bool is_sum, floats a, floats b) {
    if (is_sum) {
        return a + b;
    }
    return maximum_of(a, b);
}

/* `vectors` side by side, the last with `tail` lanes, so that their chains overlap in time. */
FSTEP_INLINE void reduce_strip(bool is_sum, size_t vectors, size_t tail, float *to,
                               const float *values, size_t rows, size_t stride, bool fresh) {
    floats results[4];
    FSTEP_UNROLL
    for (size_t v = 0; v < vectors; ++v) {
        results[v] = fresh ? neutral(is_sum) : load_some(to + v * LANES, tail);
    }
    for (;; values += stride) {
        FSTEP_UNROLL
        for (size_t v = 0; v < vectors; ++v) {
            const float *from = values + v * LANES;
            results[v] =
                combine(is_sum, results[v], tail < LANES ? load_some(from, tail) : load(from));
        }
        if (!--rows) {
            break;
        }
    }
    FSTEP_UNROLL
    for (size_t v = 0; v < vectors; ++v) {
        store_some(to + v * LANES, results[v], tail);
    }
}

/* Each column is one chain, in the order of the rows. */
FSTEP_INLINE void reduce_columns(bool is_sum, reduction r) {
    const size_t chain = r.row_stride ? 1 : r.rows;
    for (size_t row = 0; row < r.rows; row += chain) {
        float *to = r.to + (ptrdiff_t)row * r.row_stride;
        const float *values = r.values + row * r.columns;
        size_t i = 0;
        for (; !FSTEP_COMPACT && i + 4 * LANES <= r.columns; i += 4 * LANES) {
            reduce_strip(is_sum, 4, LANES, to + i, values + i, chain, r.columns, r.fresh);
        }
        for (; i + LANES <= r.columns; i += LANES) {
            reduce_strip(is_sum, 1, LANES, to + i, values + i, chain, r.columns, r.fresh);
        }
        if (LANES > 1 && i < r.columns) {
            reduce_strip(is_sum, 1, r.columns - i, to + i, values + i, chain, r.columns, r.fresh);
        }
    }
}

/* Column i goes to partial result i % ROW_LANES. */
FSTEP_INLINE void add_to_partials(bool is_sum, floats *partials, const float *values,
                                  size_t first_column, size_t count) {
    if (LANES == 1) {
        for (size_t i = 0; i < count; ++i) {
            floats *partial = &partials[(first_column + i) % ROW_VECTORS];
            *partial = combine(is_sum, *partial, load(values + i));
        }
        return;
    }
    for (; count >= ROW_LANES; count -= ROW_LANES, values += ROW_LANES) {
        FSTEP_UNROLL
        for (size_t v = 0; v < ROW_VECTORS; ++v) {
            partials[v] = combine(is_sum, partials[v], load(values + v * LANES));
        }
    }
    FSTEP_UNROLL
    for (size_t v = 0; v < ROW_VECTORS; ++v) {
        if (v * LANES < count) {
            const size_t some = fstep_min(LANES, count - v * LANES);
            const truths used = less(from_integers(lane_numbers()), spread((float)some));
            const floats x = choose(used, load_some(values + v * LANES, some), neutral(is_sum));
            partials[v] = combine(is_sum, partials[v], x);
        }
    }
}

/* Halves the partial results until the first lane has them all. */
FSTEP_INLINE floats fold(bool is_sum, floats *partials, size_t used) {
    FSTEP_UNROLL
    for (size_t half = ROW_VECTORS / 2; half; half /= 2) {
        const size_t pairs = used > half ? fstep_min(half, used - half) : 0;
        FSTEP_UNROLL
        for (size_t v = 0; v < pairs; ++v) {
            partials[v] = combine(is_sum, partials[v], partials[v + half]);
        }
    }
    FSTEP_UNROLL
    for (unsigned half = LANES / 2; half; half /= 2) {
        partials[0] = combine(is_sum, partials[0], exchange(partials[0], half));
    }
    return partials[0];
}

FSTEP_INLINE void reduce_rows(bool is_sum, reduction r) {
    /* A partial result that a short row leaves neutral changes nothing. */
    const bool skips = FSTEP_COMPACT && LANES == 1 && r.ends_row;
    const size_t used = skips ? fstep_min(r.first_column + r.columns, ROW_VECTORS) : ROW_VECTORS;
    for (size_t row = 0; row < r.rows; ++row) {
        floats partials[ROW_VECTORS];
        FSTEP_UNROLL
        for (size_t v = 0; v < used; ++v) {
            partials[v] = r.first_column ? load(r.partial + v * LANES) : neutral(is_sum);
        }
        add_to_partials(is_sum, partials, r.values + row * r.columns, r.first_column, r.columns);
        if (!r.ends_row) {
            FSTEP_UNROLL
            for (size_t v = 0; v < ROW_VECTORS; ++v) {
                store(r.partial + v * LANES, partials[v]);
            }
            return;
        }
        float *to = r.to + (ptrdiff_t)row * r.row_stride;
        const bool fresh = r.fresh && (r.row_stride || !row);
        const floats result = fold(is_sum, partials, used);
        store_first(to, fresh ? result : combine(is_sum, spread(*to), result));
    }
}

FSTEP_SHARED void reduce(bool is_sum, bool along_rows, const reduction *r) {
    if (FSTEP_COMPACT && along_rows) {
        reduce_rows(is_sum, *r);
    } else if (along_rows) {
        is_sum ? reduce_rows(true, *r) : reduce_rows(false, *r);
    } else {
        is_sum ? reduce_columns(true, *r) : reduce_columns(false, *r);
    }
}
