/* Cuts the loops of a map into tiles. A tile spans the last three loops. */

enum {
    PLANES,
    ROWS,
    COLUMNS,
    TILE_RANK
};

typedef enum slot_kind {
    IN_PLACE, /* its memory is laid out like a tile */
    STAGED,   /* it passes through the scratch */
    SCALAR,
    REDUCED
} slot_kind;

typedef struct slot {
    float *scratch;
    int32_t strides[TILE_RANK];
    int32_t held;     /* the offset of what the scratch holds of an input... */
    uint16_t holding; /* ...and how much, so that a broadcast is copied once */
    uint8_t kind;
} slot;

typedef struct tiling {
    fstep_call *call;
    nest outer;
    size_t sizes[TILE_RANK], most[TILE_RANK]; /* of the loops, and of a tile */
    size_t index[FSTEP_MAX_LOOPS], corner[TILE_RANK], shape[TILE_RANK]; /* of this tile */
    slot slots[FSTEP_LINKED_SLOTS];
    stream streams[FSTEP_LINKED_SLOTS];
} tiling;

/* A tile takes whole inner loops, and a part of the next. */
FSTEP_INLINE void choose_tile(tiling *t, size_t room) {
    const fstep_call *call = t->call;
    t->outer = (nest){0, call->loops - fstep_min(call->loops, TILE_RANK)};
    for (size_t axis = TILE_RANK, loop = call->loops; axis--;) {
        t->sizes[axis] = loop ? call->sizes[--loop] : 1;
        t->most[axis] = fstep_min(t->sizes[axis], room);
        room = t->most[axis] < t->sizes[axis] ? 1 : (uint32_t)room / (uint32_t)t->most[axis];
        t->corner[axis] = 0;
    }
    for (size_t loop = 0; loop < t->outer.end; ++loop) {
        t->index[loop] = 0;
    }
}

FSTEP_INLINE void note_strides(tiling *t, size_t index) {
    for (size_t axis = TILE_RANK, loop = t->call->loops; axis--;) {
        t->slots[index].strides[axis] = loop ? strides_of(&t->call->arrays[index])[--loop] : 0;
    }
}

/* Sets the shape of the tile at `corner`, and gives its number of points. */
FSTEP_INLINE size_t measure_tile(tiling *t) {
    size_t count = 1;
    for (size_t axis = 0; axis < TILE_RANK; ++axis) {
        count *= t->shape[axis] = fstep_min(t->most[axis], t->sizes[axis] - t->corner[axis]);
    }
    return count;
}

FSTEP_INLINE ptrdiff_t tile_offset(const tiling *t, size_t index) {
    const fstep_array *array = &t->call->arrays[index];
    ptrdiff_t offset = array->first + offset_at(array, t->outer, t->index);
    for (size_t axis = 0; axis < TILE_RANK; ++axis) {
        offset += (ptrdiff_t)t->corner[axis] * t->slots[index].strides[axis];
    }
    return offset;
}

/* No earlier tile has reached the results that this one starts with. */
FSTEP_INLINE bool starts_afresh(const tiling *t, size_t index) {
    const int32_t *strides = t->slots[index].strides;
    bool fresh = !t->call->continues && (strides[PLANES] || !t->corner[PLANES]) &&
                 (strides[ROWS] || !t->corner[ROWS]);
    for (size_t loop = 0; loop < t->outer.end; ++loop) {
        fresh &= strides_of(&t->call->arrays[index])[loop] || !t->index[loop];
    }
    return fresh;
}

FSTEP_INLINE bool next_tile(tiling *t) {
    for (size_t axis = TILE_RANK; axis--;) {
        if ((t->corner[axis] += t->most[axis]) < t->sizes[axis]) {
            return true;
        }
        t->corner[axis] = 0;
    }
    return advance(t->call, t->outer, t->index);
}
