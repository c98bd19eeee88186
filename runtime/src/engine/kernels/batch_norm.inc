/* Batch norm does little to each of very many values, so a map would spend most of its time on
 * passing them through the scratch. Its usual maps are in a list, and the C compiler turns each
 * of them into one loop that works in registers. The operations and the bits are the same. */

enum {
    HAS_SHORTCUTS = LANES > 1 && !FSTEP_COMPACT,
    SHORTCUT_SLOTS = 9,
    STRIP = 2,            /* vectors side by side */
    SHORTCUT_TILE = 8192, /* floats */
    FEWEST_CHANNELS = 8   /* fewer would leave too many lanes idle */
};

#include "shortcuts.inc"

FSTEP_INLINE bool is_per_channel(const shortcut *s, size_t index) {
    return s->per_channel >> index & 1;
}

FSTEP_INLINE floats result_of(const fstep_operation *operation, const floats *x) {
    const uint8_t *arguments = operation->arguments;
    const floats a = x[arguments[0]], b = x[arguments[1]], c = x[arguments[2]];
    switch (operation->function) {
    case FSTEP_FUNCTION_SUM:
        return x[operation->result] + a;
    case FSTEP_FUNCTION_ADD:
        return add_formula(a, b, c);
    case FSTEP_FUNCTION_SUBTRACT:
        return subtract_formula(a, b, c);
    case FSTEP_FUNCTION_MULTIPLY:
        return multiply_formula(a, b, c);
    case FSTEP_FUNCTION_RELU:
        return relu_formula(a, b, c);
    case FSTEP_FUNCTION_GATE:
        return gate_formula(a, b, c);
    default:
        return fused_formula(a, b, c);
    }
}

FSTEP_INLINE floats load_lanes(const float *from, size_t some) {
    return some == LANES ? load(from) : load_some(from, some);
}

/* Every row of the tile, for `vectors` of `some` channels each from `column` on. What is the same
 * in every row stays in registers. `fresh` has a bit for each sum that starts here. */
FSTEP_INLINE void normalise_strip(const shortcut *s, size_t vectors, size_t some, const tiling *t,
                                  size_t column, unsigned fresh) {
    floats x[STRIP][SHORTCUT_SLOTS];
    float *corners[SHORTCUT_SLOTS];
    ptrdiff_t row_strides[SHORTCUT_SLOTS];
    FSTEP_UNROLL
    for (size_t i = 0; i < s->operands; ++i) {
        corners[i] = t->streams[i].values + column;
        row_strides[i] = t->slots[i].strides[ROWS];
        FSTEP_UNROLL
        for (size_t v = 0; v < vectors; ++v) {
            const bool reads = is_per_channel(s, i) && !(i < s->outputs && fresh >> i & 1);
            x[v][i] = reads ? load_lanes(corners[i] + v * LANES, some) : spread(0);
        }
    }
    const ptrdiff_t planes = (ptrdiff_t)t->shape[PLANES], rows = (ptrdiff_t)t->shape[ROWS];
    for (ptrdiff_t plane = 0; plane < planes; ++plane) {
        float *firsts[SHORTCUT_SLOTS];
        FSTEP_UNROLL
        for (size_t i = 0; i < s->operands; ++i) {
            firsts[i] = corners[i] + plane * t->slots[i].strides[PLANES];
        }
        for (ptrdiff_t row = 0; row < rows; ++row) {
            FSTEP_UNROLL
            for (size_t v = 0; v < vectors; ++v) {
                FSTEP_UNROLL
                for (size_t i = s->outputs; i < s->operands; ++i) {
                    if (!is_per_channel(s, i)) {
                        x[v][i] = load_lanes(firsts[i] + row * row_strides[i] + v * LANES, some);
                    }
                }
                FSTEP_UNROLL
                for (size_t k = 0; k < s->count; ++k) {
                    x[v][s->operations[k].result] = result_of(&s->operations[k], x[v]);
                }
                if (!is_per_channel(s, 0)) { /* any further outputs are sums */
                    store_some(firsts[0] + row * row_strides[0] + v * LANES, x[v][0], some);
                }
            }
        }
    }
    FSTEP_UNROLL
    for (size_t i = 0; i < s->outputs; ++i) {
        FSTEP_UNROLL
        for (size_t v = 0; v < vectors; ++v) {
            if (is_per_channel(s, i)) {
                store_some(corners[i] + v * LANES, x[v][i], some);
            }
        }
    }
}

FSTEP_INLINE void normalise_tile(const shortcut *s, const tiling *t, unsigned fresh) {
    const size_t columns = t->shape[COLUMNS];
    size_t column = 0;
    for (; column + STRIP * LANES <= columns; column += STRIP * LANES) {
        normalise_strip(s, STRIP, LANES, t, column, fresh);
    }
    for (; column < columns; column += LANES) {
        normalise_strip(s, 1, fstep_min(LANES, columns - column), t, column, fresh);
    }
}

/* Each case has a constant entry of the list, and so gets loops of its own. */
FSTEP_INLINE void run_shortcut(size_t which, const tiling *t, unsigned fresh) {
    _Static_assert(SHORTCUTS == 9, "each needs a case");
    /* clang-format off */
    switch (which) {
    case 0: normalise_tile(&shortcuts[0], t, fresh); break;
    case 1: normalise_tile(&shortcuts[1], t, fresh); break;
    case 2: normalise_tile(&shortcuts[2], t, fresh); break;
    case 3: normalise_tile(&shortcuts[3], t, fresh); break;
    case 4: normalise_tile(&shortcuts[4], t, fresh); break;
    case 5: normalise_tile(&shortcuts[5], t, fresh); break;
    case 6: normalise_tile(&shortcuts[6], t, fresh); break;
    case 7: normalise_tile(&shortcuts[7], t, fresh); break;
    default: normalise_tile(&shortcuts[8], t, fresh);
    }
    /* clang-format on */
}

FSTEP_INLINE bool suits(const shortcut *s, const fstep_call *call) {
    const fstep_instruction *map = call->instruction;
    if (map->operands != s->operands || map->operations != s->count || map->outputs != s->outputs ||
        __builtin_memcmp(fstep_operations(map), s->operations, s->count * sizeof *s->operations)) {
        return false;
    }
    const fstep_array *output = call->arrays;
    for (size_t i = 0; i < s->operands; ++i) {
        /* In place, a row narrower than a vector would have to wait for the last row's store. */
        if (i && call->sizes[call->loops - 1] < LANES && call->arrays[i].first == output->first &&
            call->arrays[i].region == output->region) {
            return false;
        }
        const fstep_operand *operand = call->arrays[i].operand;
        const int32_t *last = fstep_strides(operand) + call->loops - 1;
        if (operand->dtype != FSTEP_FLOAT32 || is_noise(operand) || last[0] != 1 ||
            (is_per_channel(s, i) && last[-1])) {
            return false;
        }
    }
    return true;
}

/* Returns false if the map is not in the list. */
TARGET FSTEP_NOINLINE static bool take_shortcut(tiling *t) {
    const fstep_call *call = t->call;
    if (call->loops < 2 || call->sizes[call->loops - 1] < FEWEST_CHANNELS) {
        return false;
    }
    size_t which = 0;
    while (!suits(&shortcuts[which], call)) {
        if (++which == SHORTCUTS) {
            return false;
        }
    }
    const shortcut *s = &shortcuts[which];
    choose_tile(t, SHORTCUT_TILE);
    for (size_t i = 0; i < s->operands; ++i) {
        note_strides(t, i);
        if (is_per_channel(s, i) && t->slots[i].strides[PLANES]) {
            t->most[PLANES] = 1;
        }
    }
    do {
        unsigned fresh = 0;
        measure_tile(t);
        for (size_t i = 0; i < s->operands; ++i) {
            t->streams[i].values = floats_at(&call->arrays[i], tile_offset(t, i));
            fresh |= (unsigned)(i < s->outputs && starts_afresh(t, i)) << i;
        }
        run_shortcut(which, t, fresh);
    } while (next_tile(t));
    return true;
}
