/* Reads a block of any type and strides into rows of floats. */

typedef struct block {
    ptrdiff_t at; /* the first element */
    ptrdiff_t row_stride, column_stride;
    size_t rows, columns;
} block;

FSTEP_INLINE words mix(words x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

/* Uniform in [0, 1). The second key keeps one stream from being another, shifted. */
TARGET static void make_noise(float *to, ptrdiff_t to_stride, uint32_t stream, uint64_t count,
                              const block *from) {
    const words high = mix(splat((uint32_t)(count >> 32) + 0x9E3779B9u * (stream + 1)));
    const words first_key = mix(high ^ (uint32_t)count), second_key = mix(first_key + high);
    const uint32_t stride = (uint32_t)from->column_stride;
    for (size_t row = 0; row < from->rows; ++row) {
        const ptrdiff_t at = from->at + (ptrdiff_t)row * from->row_stride;
        words place = first_key + (uint32_t)at + lane_numbers() * stride;
        for (size_t i = 0; i < from->columns; i += LANES, place += LANES * stride) {
            const floats noise = from_integers(mix(mix(place) ^ second_key) >> 8) * 0x1p-24f;
            store_some(to + (ptrdiff_t)row * to_stride + i, noise,
                       fstep_min(LANES, from->columns - i));
        }
    }
}

FSTEP_INLINE bool is_noise(const fstep_operand *operand) {
    return FSTEP_LINKS(REGIONS, FSTEP_REGION_NOISE) && operand->region == FSTEP_REGION_NOISE;
}

#define HOLDS(dtype, kind) (FSTEP_LINKS(DTYPES, kind) && (dtype) == (kind))

FSTEP_INLINE float read_one(const void *region, unsigned dtype, ptrdiff_t at) {
    union {
        uint32_t bits;
        float value;
    } widened;
    if (HOLDS(dtype, FSTEP_FLOAT32)) {
        return ((const float *)region)[at];
    }
    if (HOLDS(dtype, FSTEP_BFLOAT16)) {
        widened.bits = (uint32_t)((const uint16_t *)region)[at] << 16;
        return widened.value;
    }
    if (HOLDS(dtype, FSTEP_INT8)) {
        return ((const int8_t *)region)[at];
    }
    if (HOLDS(dtype, FSTEP_INT32)) {
        return (float)((const int32_t *)region)[at];
    }
    if (HOLDS(dtype, FSTEP_INT64)) { /* inputs are small, and a 32-bit CPU converts this itself */
        return (float)(int32_t)((const int64_t *)region)[at];
    }
    return ((const uint8_t *)region)[at];
}

/* `count` elements that lie side by side. The lanes after them are zero. */
FSTEP_INLINE floats read_some(const void *region, unsigned dtype, ptrdiff_t at, size_t count) {
    if (dtype == FSTEP_FLOAT32) {
        const float *from = (const float *)region + at;
        return count == LANES ? load(from) : load_some(from, count);
    }
    if (count == LANES) {
        const uint8_t *bytes = region;
        return dtype == FSTEP_BFLOAT16 ? from_bits(load_halves(bytes + 2 * at) << 16)
                                       : from_integers((load_bytes(bytes + at) ^ 0x80u) - 0x80u);
    }
    float values[LANES] = {0};
    for (size_t i = 0; i < count; ++i) {
        values[i] = read_one(region, dtype, at + (ptrdiff_t)i);
    }
    return load(values);
}

FSTEP_INLINE void copy_rows(float *to, ptrdiff_t to_stride, const void *region, unsigned dtype,
                            block from) {
    const size_t tail = from.columns % LANES, whole = from.columns - tail;
    for (size_t row = 0; row < from.rows; ++row) {
        const ptrdiff_t at = from.at + (ptrdiff_t)row * from.row_stride;
        float *line = to + (ptrdiff_t)row * to_stride;
        for (size_t i = 0; i < whole; i += LANES) {
            store(line + i, read_some(region, dtype, at + (ptrdiff_t)i, LANES));
        }
        if (tail) {
            store_some(line + whole, read_some(region, dtype, at + (ptrdiff_t)whole, tail), tail);
        }
    }
}

/* Up to LANES by LANES of a block whose columns, and not its rows, lie side by side. */
FSTEP_INLINE void copy_square(float *to, ptrdiff_t to_stride, const void *region, unsigned dtype,
                              block from) {
    floats square[LANES];
    FSTEP_UNROLL
    for (size_t i = 0; i < LANES; ++i) {
        const ptrdiff_t at = from.at + (ptrdiff_t)i * from.column_stride;
        square[i] = i < from.columns ? read_some(region, dtype, at, from.rows) : spread(0);
    }
    transpose(square);
    FSTEP_UNROLL
    for (size_t i = 0; i < LANES; ++i) {
        if (i < from.rows) {
            store_some(to + (ptrdiff_t)i * to_stride, square[i], from.columns);
        }
    }
}

FSTEP_INLINE void copy_transposed(float *to, ptrdiff_t to_stride, const void *region,
                                  unsigned dtype, block from) {
    for (size_t column = 0; column < from.columns; column += LANES) {
        for (size_t row = 0; row < from.rows; row += LANES) {
            float *corner = to + (ptrdiff_t)row * to_stride + column;
            block part = {from.at + (ptrdiff_t)row + (ptrdiff_t)column * from.column_stride, 1,
                          from.column_stride, LANES, LANES};
            if (row + LANES <= from.rows && column + LANES <= from.columns) {
                copy_square(corner, to_stride, region, dtype, part);
                continue;
            }
            part.rows = fstep_min(LANES, from.rows - row);
            part.columns = fstep_min(LANES, from.columns - column);
            copy_square(corner, to_stride, region, dtype, part);
        }
    }
}

FSTEP_INLINE void copy_vectors(float *to, ptrdiff_t to_stride, const void *region, unsigned dtype,
                               block from) {
    if (from.column_stride == 1) {
        copy_rows(to, to_stride, region, dtype, from);
    } else {
        copy_transposed(to, to_stride, region, dtype, from);
    }
}

FSTEP_INLINE void fill(float *to, float value, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        store(to + i, spread(value));
    }
    if (i < count) {
        store_some(to + i, spread(value), count - i);
    }
}

/* One at a time, with the inner loop along the longer side. */
FSTEP_INLINE void copy_floats(float *to, ptrdiff_t to_stride, const float *region, block from) {
    ptrdiff_t to_step = 1;
    if (from.rows > from.columns) {
        from = (block){from.at, from.column_stride, from.row_stride, from.columns, from.rows};
        to_step = to_stride, to_stride = 1;
    }
    for (size_t row = 0; row < from.rows; ++row) {
        const float *source = region + from.at + (ptrdiff_t)row * from.row_stride;
        float *target = to + (ptrdiff_t)row * to_stride;
        for (size_t left = from.columns;; source += from.column_stride, target += to_step) {
            *target = *source;
            if (!--left) {
                break;
            }
        }
    }
}

TARGET static void copy_memory(float *to, ptrdiff_t to_stride, const void *region, unsigned dtype,
                               const block *from) {
    const bool has_vectors = from->column_stride == 1 || (LANES > 1 && from->column_stride &&
                                                          from->row_stride == 1 && from->rows > 2);
    if (LANES == 1 && FSTEP_COMPACT && dtype == FSTEP_FLOAT32) {
        copy_floats(to, to_stride, region, *from);
    } else if (has_vectors && dtype == FSTEP_FLOAT32) {
        copy_vectors(to, to_stride, region, FSTEP_FLOAT32, *from);
    } else if (LANES > 1 && has_vectors && dtype == FSTEP_BFLOAT16) {
        copy_vectors(to, to_stride, region, FSTEP_BFLOAT16, *from);
    } else if (LANES > 1 && has_vectors && dtype == FSTEP_INT8) {
        copy_vectors(to, to_stride, region, FSTEP_INT8, *from);
    } else {
        for (size_t row = 0; row < from->rows; ++row) {
            const ptrdiff_t at = from->at + (ptrdiff_t)row * from->row_stride;
            float *line = to + (ptrdiff_t)row * to_stride;
            if (!FSTEP_COMPACT && !from->column_stride) {
                fill(line, read_one(region, dtype, at), from->columns);
                continue;
            }
            for (size_t i = 0; i < from->columns; ++i) {
                line[i] = read_one(region, dtype, at + (ptrdiff_t)i * from->column_stride);
            }
        }
    }
}

FSTEP_INLINE void copy_block(const fstep_call *call, float *to, ptrdiff_t to_stride,
                             const fstep_array *array, const block *from) {
    if (is_noise(array->operand)) {
        make_noise(to, to_stride, array->operand->number, call->noise_count, from);
    } else {
        copy_memory(to, to_stride, array->region, array->operand->dtype, from);
    }
}

FSTEP_INLINE float read_value(const fstep_call *call, const fstep_array *array, ptrdiff_t at) {
    if (!is_noise(array->operand)) {
        return read_one(array->region, array->operand->dtype, at);
    }
    float value;
    copy_block(call, &value, 0, array, &(block){at, 0, 0, 1, 1});
    return value;
}
