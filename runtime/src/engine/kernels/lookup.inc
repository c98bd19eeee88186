/* Take and scatter, whose addresses come from the data. The first loop is not run: it is the
 * axis of the table at which an index points. These are the only kernels that check anything. */

enum {
    INDICES = 2,
    ROW_PART = 16 * LANES /* floats that a scatter converts at a time */
};

FSTEP_INLINE void add_row(const fstep_call *call, float *to, const fstep_array *source, block row) {
    float values[ROW_PART];
    for (size_t left = row.columns; left; left -= row.columns, to += row.columns) {
        row.columns = fstep_min(ROW_PART, left);
        copy_block(call, values, 0, source, &row);
        for (size_t i = 0; i < row.columns; i += LANES) {
            const size_t some = fstep_min(LANES, row.columns - i);
            store_some(to + i, load_some(to + i, some) + load_some(values + i, some), some);
        }
        row.at += (ptrdiff_t)row.columns * row.column_stride;
    }
}

/* Take reads operand 1 at the indices into operand 0. Scatter adds it to operand 0 at them. */
FSTEP_INLINE bool look_up(fstep_call *call, bool scatters) {
    const fstep_array *result = &call->arrays[0], *source = &call->arrays[1];
    const fstep_array *indices = &call->arrays[INDICES];
    const size_t last = call->loops - 1, table = scatters ? 0 : 1;
    const nest outer = {1, last}, all = {1, call->loops};
    const ptrdiff_t to_stride = strides_of(result)[last], from_stride = strides_of(source)[last];
    /* One index may serve a whole row, as in an embedding. */
    const bool by_rows = !strides_of(indices)[last] && to_stride == 1;
    const size_t run = by_rows ? call->sizes[last] : 1;

    size_t index[FSTEP_MAX_LOOPS] = {0};
    do {
        const float wanted =
            read_value(call, indices, indices->first + offset_at(indices, all, index));
        if (!(wanted >= 0 && wanted < (float)call->sizes[0])) {
            call->bad_index = wanted;
            return false;
        }
        ptrdiff_t at[2] = {result->first + offset_at(result, all, index),
                           source->first + offset_at(source, all, index)};
        at[table] += (ptrdiff_t)(int32_t)wanted * strides_of(&call->arrays[table])[0];
        float *to = floats_at(result, at[0]);
        if (!by_rows) {
            const float value = read_value(call, source, at[1]);
            *to = scatters ? *to + value : value;
        } else if (!scatters) {
            copy_block(call, to, 0, source, &(block){at[1], 0, from_stride, 1, run});
        } else {
            add_row(call, to, source, (block){at[1], 0, from_stride, 1, run});
        }
    } while (advance(call, by_rows ? outer : all, index));
    return true;
}

TARGET static bool take(fstep_call *call) { return look_up(call, false); }

TARGET static bool scatter(fstep_call *call) { return look_up(call, true); }
