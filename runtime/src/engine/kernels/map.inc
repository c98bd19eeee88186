/* A map runs a list of elementwise functions and reductions on one tile of its loops at a time,
 * so that what passes between them stays in the first cache. */

enum {
    MAP_SCRATCH = SIZE_MAX > UINT32_MAX ? 8192 : 200, /* floats */
    TILE_GRAIN = LANES > 1 ? ROW_LANES : 1
};

FSTEP_INLINE slot_kind kind_of(tiling *t, size_t index) {
    const fstep_operand *operand = t->call->arrays[index].operand;
    bool dense = operand->dtype == FSTEP_FLOAT32 && operand->region != FSTEP_REGION_NOISE;
    size_t packed = 1;
    note_strides(t, index);
    for (size_t axis = TILE_RANK; axis--; packed *= t->most[axis]) {
        dense &= t->most[axis] == 1 || t->slots[index].strides[axis] == (int32_t)packed;
    }
    const bool is_input = index >= t->call->instruction->outputs;
    return is_input && fstep_is_scalar(operand, t->call->loops) ? SCALAR
           : dense                                              ? IN_PLACE
                                                                : STAGED;
}

FSTEP_INLINE void assign_slots(tiling *t, float *scratch) {
    const fstep_call *call = t->call;
    const fstep_instruction *instruction = call->instruction;
    const size_t count = (size_t)instruction->operands + instruction->temporaries;
    /* Operands in place count too, since they fill the same cache. */
    const uint32_t room = (MAP_SCRATCH - FSTEP_MAX_REDUCTIONS * ROW_LANES) / (uint32_t)count;
    choose_tile(t, room / TILE_GRAIN * TILE_GRAIN);
    const size_t tile = fstep_round_up(t->most[PLANES] * t->most[ROWS] * t->most[COLUMNS], LANES);

    for (size_t index = 0; index < count; ++index) {
        t->slots[index].kind =
            (uint8_t)(index < instruction->operands ? kind_of(t, index) : STAGED);
    }
    for (size_t i = 0; i < instruction->operations; ++i) {
        if (fstep_operations(instruction)[i].function <= FSTEP_FUNCTION_MAX) {
            t->slots[fstep_operations(instruction)[i].result].kind = REDUCED;
        }
    }
    for (size_t index = 0; index < count; ++index) {
        slot *s = &t->slots[index];
        s->scratch = scratch;
        s->holding = 0;
        t->streams[index] = (stream){scratch, s->kind == SCALAR ? 0 : LANES};
        if (s->kind == SCALAR) {
            const fstep_array *array = &call->arrays[index];
            const float value = read_value(call, array, array->first);
            store(scratch, spread(value));
        }
        scratch += s->kind == STAGED    ? tile
                   : s->kind == SCALAR  ? LANES
                   : s->kind == REDUCED ? ROW_LANES
                                        : 0;
    }
}

/* The tile as `planes` blocks, of which there is one wherever two of its axes can be joined. */
FSTEP_INLINE block as_blocks(const tiling *t, size_t index, size_t *planes) {
    const int32_t *strides = t->slots[index].strides;
    block b = {tile_offset(t, index), strides[ROWS], strides[COLUMNS], t->shape[ROWS],
               t->shape[COLUMNS]};
    *planes = 1;
    if (b.row_stride == b.column_stride * (int64_t)b.columns) {
        return (block){b.at, strides[PLANES], b.column_stride, t->shape[PLANES],
                       b.rows * b.columns};
    }
    if (strides[PLANES] == b.row_stride * (int64_t)b.rows) {
        b.rows *= t->shape[PLANES];
    } else {
        *planes = t->shape[PLANES];
    }
    return b;
}

TARGET static void read_tile(const tiling *t, size_t index) {
    size_t planes;
    block from = as_blocks(t, index, &planes);
    float *to = t->slots[index].scratch;
    for (; planes--; to += from.rows * from.columns) {
        copy_block(t->call, to, (ptrdiff_t)from.columns, &t->call->arrays[index], &from);
        from.at += planes ? t->slots[index].strides[PLANES] : 0;
    }
}

TARGET static void write_tile(const tiling *t, size_t index) {
    size_t planes;
    const block to = as_blocks(t, index, &planes);
    const float *values = t->slots[index].scratch;
    for (size_t plane = 0; plane < planes; ++plane, values += to.rows * to.columns) {
        float *first = floats_at(&t->call->arrays[index],
                                 to.at + (ptrdiff_t)plane * t->slots[index].strides[PLANES]);
        if (to.column_stride == 1) {
            const block from = {0, (ptrdiff_t)to.columns, 1, to.rows, to.columns};
            copy_memory(first, to.row_stride, values, FSTEP_FLOAT32, &from);
            continue;
        }
        for (size_t row = 0; row < to.rows; ++row) {
            for (size_t i = 0; i < to.columns; ++i) {
                first[(ptrdiff_t)row * to.row_stride + (ptrdiff_t)i * to.column_stride] =
                    values[row * to.columns + i];
            }
        }
    }
}

TARGET static void reduce_tile(const tiling *t, const fstep_operation *operation) {
    const size_t index = operation->result;
    const slot *s = &t->slots[index];
    float *results = floats_at(&t->call->arrays[index], tile_offset(t, index));
    const bool fresh = starts_afresh(t, index);
    reduction r = {
        .row_stride = s->strides[ROWS],
        .values = t->streams[operation->arguments[0]].values,
        .rows = t->shape[ROWS],
        .columns = t->shape[COLUMNS],
        .first_column = t->corner[COLUMNS],
        .ends_row = t->corner[COLUMNS] + t->shape[COLUMNS] == t->sizes[COLUMNS],
        .partial = s->scratch,
    };
    size_t planes = t->shape[PLANES];
    if (s->strides[PLANES] == r.row_stride * (int64_t)r.rows) {
        r.rows *= planes;
        planes = 1;
    }
    for (size_t plane = 0; plane < planes; ++plane, r.values += r.rows * r.columns) {
        r.to = results + (ptrdiff_t)plane * s->strides[PLANES];
        r.fresh = fresh && (s->strides[PLANES] || !plane);
        reduce(operation->function == FSTEP_FUNCTION_SUM, !s->strides[COLUMNS], &r);
    }
}

FSTEP_INLINE void map_tile(tiling *t) {
    const fstep_instruction *instruction = t->call->instruction;
    const size_t count = measure_tile(t);
    for (size_t index = 0; index < instruction->operands; ++index) {
        slot *s = &t->slots[index];
        if (s->kind == IN_PLACE) {
            t->streams[index].values = floats_at(&t->call->arrays[index], tile_offset(t, index));
        } else if (s->kind == STAGED && index >= instruction->outputs) {
            const int32_t offset = (int32_t)tile_offset(t, index);
            if (s->holding < count || s->held != offset) {
                read_tile(t, index);
                s->held = offset;
                s->holding = (uint16_t)count;
            }
        }
    }
    const fstep_operation *operation = fstep_operations(instruction);
    for (size_t left = instruction->operations; left; --left, ++operation) {
        if (operation->function <= FSTEP_FUNCTION_MAX) {
            reduce_tile(t, operation);
        } else {
            tile_functions[operation->function](t->streams[operation->result].values, t->streams,
                                                operation->arguments, count);
        }
    }
    for (size_t index = 0; index < instruction->outputs; ++index) {
        if (t->slots[index].kind == STAGED) {
            write_tile(t, index);
        }
    }
}

TARGET static bool map(fstep_call *call) {
    _Alignas(FSTEP_LINE) float scratch[MAP_SCRATCH];
    tiling t;
    t.call = call;
    if (HAS_SHORTCUTS && take_shortcut(&t)) {
        return true;
    }
    assign_slots(&t, scratch);
    do {
        map_tile(&t);
    } while (next_tile(&t));
    return true;
}
