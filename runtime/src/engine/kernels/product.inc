/* The one product kernel, behind matrix products, convolutions and all of their gradients:
 *
 *     c[g, m, n] = start[g, n] + sum over k of a[g, m, k] * b[g, k, n]
 *
 * n is the last loop. Before it come the loops of k, along which c stays put; before those the
 * loops of m, along which b does; and the rest are g. In a depthwise product, a moves along n too.
 * Each result is one chain of fused multiply-adds in the order of k, however it is tiled. */

enum {
    C,
    A,
    B,
    START
};

enum {
    SMALL_CPU = SIZE_MAX <= UINT32_MAX,
    MOST_VECTORS = REGISTERS / 8,
    LONE_ROW_VECTORS = SMALL_CPU ? MOST_VECTORS : 8, /* one row needs more to keep a CPU busy */
    MOST_ROWS = 9,
    FAR_AWAY = 1 << 15, /* a b of this many elements is unlikely to be in the cache */
    BLOCK_ROWS = SMALL_CPU ? 40 : 288,
    MOST_DEPTH = SMALL_CPU ? 32 : 288,
    PANEL = SMALL_CPU ? MOST_DEPTH * MOST_VECTORS * LANES : 2048 * MOST_VECTORS /* floats */
};

/* The part of b that comes next. Large weights are not in the cache, so each strip fetches some. */
typedef struct lookahead {
    uintptr_t first;
    size_t stride, runs, run_bytes;
} lookahead;

/* Some rows of a and c, against a panel of b that is a few vectors wide. */
typedef struct panel {
    float *c;
    const float *a, *b;
    const float *start; /* NULL to go on from what c holds */
    ptrdiff_t b_stride;
    size_t rows, width;
    size_t first_step, depth; /* the part of k that `a_steps` lists */
    lookahead next_b;
    int32_t c_rows[BLOCK_ROWS], a_rows[BLOCK_ROWS], a_steps[MOST_DEPTH];
} panel;

/* Under -Os, GCC would keep the parts of an address instead, and run out of registers. */
FSTEP_INLINE const void *settled(const void *address) {
    if (FSTEP_COMPACT) {
        __asm__ volatile("" : "+r"(address));
    }
    return address;
}

/* The first three arguments are constants, so the sums stay in registers. */
FSTEP_INLINE void multiply_strip(size_t rows, size_t vectors, bool depthwise, const panel *p,
                                 size_t first_row) {
    const size_t tail = p->width - (vectors - 1) * LANES;
    floats sums[MOST_ROWS][LONE_ROW_VECTORS];
    const float *a[MOST_ROWS];
#pragma GCC unroll 9
    for (size_t row = 0; row < rows; ++row) {
        a[row] = settled(p->a + p->a_rows[first_row + row]);
        const float *from = p->start ? p->start : p->c + p->c_rows[first_row + row];
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; ++v) {
            sums[row][v] =
                v + 1 < vectors ? load(from + v * LANES) : load_some(from + v * LANES, tail);
        }
    }
    uintptr_t b_row = (uintptr_t)p->b; /* as a pointer, it could not step past its last row */
    const uintptr_t b_stride = (uintptr_t)p->b_stride * sizeof(float);
    const int32_t *step = p->a_steps, *const end = step + p->depth;
    do {
        floats b[LONE_ROW_VECTORS];
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; ++v) {
            b[v] = load((const float *)b_row + v * LANES);
        }
        b_row += b_stride;
#pragma GCC unroll 9
        for (size_t row = 0; row < rows; ++row) {
            const float *from = a[row] + *step;
#pragma GCC unroll 8
            for (size_t v = 0; v < vectors; ++v) {
                const floats x = !depthwise    ? spread(*from)
                                 : vectors > 1 ? load(from + v * LANES)
                                               : load_some(from, tail);
                sums[row][v] = fused(x, b[v], sums[row][v]);
            }
        }
    } while (++step != end);
    p = settled(p);
#pragma GCC unroll 9
    for (size_t row = 0; row < rows; ++row) {
        float *to = p->c + p->c_rows[first_row + row];
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; ++v) {
            store_some(to + v * LANES, sums[row][v], v + 1 < vectors ? LANES : tail);
        }
    }
}

FSTEP_INLINE void look_ahead(const lookahead *next, size_t first_run, size_t count) {
    for (size_t run = first_run; run < fstep_min(first_run + count, next->runs); ++run) {
        for (size_t byte = 0; byte < next->run_bytes; byte += FSTEP_LINE) {
            __builtin_prefetch((const void *)(next->first + run * next->stride + byte), 0, 2);
        }
    }
}

FSTEP_INLINE void multiply_rows(size_t vectors, bool depthwise, const panel *p) {
    const size_t most = SMALL_CPU ? 4 : fstep_min((REGISTERS - 1) / vectors - 1, MOST_ROWS);
    const size_t runs = SMALL_CPU || !p->next_b.runs ? 0 : p->next_b.runs * most / p->rows + 1;
    size_t row = 0;
    /* A strip of one or two rows has too few sums to keep a CPU busy, so the last ones even out. */
    for (; row + most <= p->rows; row += most) {
        if (most == 6 && (p->rows - row == 7 || p->rows - row == 8)) {
            break;
        }
        look_ahead(&p->next_b, row / most * runs, runs);
        multiply_strip(most, vectors, depthwise, p, row);
    }
    for (; !SMALL_CPU && row + 4 <= p->rows && row + 5 != p->rows; row += 4) {
        multiply_strip(4, vectors, depthwise, p, row);
    }
    for (; !SMALL_CPU && row + 3 <= p->rows; row += 3) {
        multiply_strip(3, vectors, depthwise, p, row);
    }
    for (; !SMALL_CPU && row + 2 <= p->rows; row += 2) {
        multiply_strip(2, vectors, depthwise, p, row);
    }
    for (; row < p->rows; ++row) {
        multiply_strip(1, vectors, depthwise, p, row);
    }
}

/* How much of the columns that are left the next panel takes. */
FSTEP_INLINE size_t panel_width(size_t left, size_t rows, bool depthwise) {
    if (!SMALL_CPU && rows == 1 && !depthwise && left >= LONE_ROW_VECTORS * LANES) {
        return LONE_ROW_VECTORS * LANES;
    }
    const size_t most = (depthwise ? 2 : MOST_VECTORS) * LANES;
    return left >= most ? most : depthwise || SMALL_CPU ? fstep_min(left, LANES) : left;
}

FSTEP_INLINE size_t panel_depth(size_t width) {
    return fstep_min(MOST_DEPTH, PANEL / (uint32_t)fstep_round_up(width, LANES));
}

TARGET FSTEP_NOINLINE static void multiply_panel(const panel *restrict p, bool depthwise) {
    const size_t vectors = (p->width + LANES - 1) / LANES;
    if (FSTEP_LINKS(KERNELS, FSTEP_DEPTHWISE) && depthwise) {
        vectors == 2 ? multiply_rows(2, true, p) : multiply_rows(1, true, p);
    } else if (!SMALL_CPU && vectors == LONE_ROW_VECTORS) {
        multiply_strip(1, LONE_ROW_VECTORS, false, p, 0);
    } else if (vectors == MOST_VECTORS) {
        multiply_rows(MOST_VECTORS, false, p);
    } else if (!SMALL_CPU && MOST_VECTORS > 3 && vectors == 3) {
        multiply_rows(3, false, p);
    } else if (!SMALL_CPU && MOST_VECTORS > 2 && vectors == 2) {
        multiply_rows(2, false, p);
    } else {
        multiply_rows(1, false, p);
    }
}

typedef struct product_loops {
    const fstep_call *call;
    nest g, m, k;
    size_t rows, depth, columns;
    nest b_runs;  /* the loops of k, less the inner ones that b crosses in even steps... */
    size_t b_run; /* ...this many of them */
    ptrdiff_t b_step;
} product_loops;

FSTEP_INLINE product_loops find_loops(const fstep_call *call) {
    product_loops l = {.call = call, .columns = call->sizes[call->loops - 1], .b_run = 1};
    l.k = still_before(&call->arrays[C], call->loops - 1);
    l.m = still_before(&call->arrays[B], l.k.first);
    l.g = (nest){0, l.m.first};
    l.rows = points_in(call, l.m);
    l.depth = points_in(call, l.k);
    const int32_t *strides = strides_of(&call->arrays[B]);
    l.b_runs = l.k;
    l.b_step = l.k.first < l.k.end ? strides[l.k.end - 1] : 0;
    while (l.b_runs.first < l.b_runs.end &&
           strides[l.b_runs.end - 1] == l.b_step * (int64_t)l.b_run) {
        l.b_run *= call->sizes[--l.b_runs.end];
    }
    return l;
}

/* Points the panel at b from step `k` on: in place if that will do, or else at a packed copy. */
FSTEP_INLINE void find_b(const product_loops *l, ptrdiff_t at, size_t k, panel *p, float *packed) {
    const fstep_array *b = &l->call->arrays[B];
    const ptrdiff_t n_stride = strides_of(b)[l->call->loops - 1];
    const size_t width = fstep_round_up(p->width, LANES);
    const bool readable = b->operand->dtype == FSTEP_FLOAT32 &&
                          b->operand->region != FSTEP_REGION_NOISE && n_stride == 1 &&
                          l->b_run == l->depth && width == p->width;
    /* Spread-out rows would evict each other from the cache, which matters if they are reused. */
    if (readable && (SMALL_CPU || p->rows <= 32 || fstep_magnitude(l->b_step) <= 2 * width)) {
        p->b = floats_at(b, at + (ptrdiff_t)k * l->b_step);
        p->b_stride = l->b_step;
        return;
    }
    p->b = packed;
    p->b_stride = (ptrdiff_t)width;
    for (size_t i = 1; width != p->width && i <= p->depth; ++i) {
        store(packed + i * width - LANES, spread(0));
    }
    size_t index[FSTEP_MAX_LOOPS], skipped = k % l->b_run;
    seek(l->call, l->b_runs, k / l->b_run, index);
    for (size_t done = 0; done < p->depth; skipped = 0) {
        const block run = {at + offset_at(b, l->b_runs, index) + (ptrdiff_t)skipped * l->b_step,
                           l->b_step, n_stride, fstep_min(l->b_run - skipped, p->depth - done),
                           p->width};
        copy_block(l->call, packed + done * width, (ptrdiff_t)width, b, &run);
        done += run.rows;
        advance(l->call, l->b_runs, index);
    }
}

/* After this panel comes more of k or, at its end, the next columns. */
FSTEP_INLINE lookahead find_next_b(const product_loops *l, ptrdiff_t at, size_t k, const panel *p) {
    const fstep_array *b = &l->call->arrays[B];
    const ptrdiff_t n_stride = strides_of(b)[l->call->loops - 1];
    if (l->b_run != l->depth || l->depth * l->columns < FAR_AWAY) {
        return (lookahead){0};
    }
    const size_t width = fstep_element_bytes(b->operand->dtype), next = k + p->depth;
    const size_t depth = fstep_min(l->depth, panel_depth(p->width));
    const uintptr_t ahead =
        next < l->depth ? next * (size_t)l->b_step : p->width * (size_t)n_stride;
    const uintptr_t first = (uintptr_t)b->region + ((uintptr_t)at + ahead) * width;
    return n_stride == 1 ? (lookahead){first, (size_t)l->b_step * width, depth, p->width * width}
                         : (lookahead){first, (size_t)n_stride * width, p->width, depth * width};
}

/* The panel's rows, for the point `index` of the loops g. */
FSTEP_INLINE void multiply_block(const product_loops *l, const size_t *index, panel *p) {
    _Alignas(FSTEP_LINE) float packed[PANEL], start[LONE_ROW_VECTORS * LANES];
    const fstep_call *call = l->call;
    const size_t n = call->loops - 1;
    const bool depthwise = strides_of(&call->arrays[A])[n];
    for (size_t column = 0; column < l->columns; column += p->width) {
        ptrdiff_t at[START + 1];
        for (size_t i = 0; i <= START; ++i) {
            const fstep_array *array = &call->arrays[i];
            at[i] = array->first + offset_at(array, l->g, index) +
                    (ptrdiff_t)column * strides_of(array)[n];
        }
        p->width = panel_width(l->columns - column, p->rows, depthwise);
        p->c = floats_at(&call->arrays[C], at[C]);
        p->a = floats_at(&call->arrays[A], at[A]);
        const block first = {at[START], 0, strides_of(&call->arrays[START])[n], 1, p->width};
        copy_block(call, start, 0, &call->arrays[START], &first);

        const size_t most = panel_depth(p->width);
        for (size_t k = 0; k < l->depth; k += most) {
            const size_t depth = fstep_min(most, l->depth - k);
            if (p->first_step != k || p->depth != depth) {
                list_offsets(call, &call->arrays[A], l->k, p->first_step = k, p->depth = depth,
                             p->a_steps);
            }
            p->start = k || call->continues ? NULL : start;
            find_b(l, at[B], k, p, packed);
            if (!SMALL_CPU) {
                p->next_b = find_next_b(l, at[B], k, p);
            }
            multiply_panel(p, depthwise);
        }
    }
}

TARGET static bool product(fstep_call *call) {
    const product_loops l = find_loops(call);
    size_t index[FSTEP_MAX_LOOPS] = {0};
    panel p;
    p.first_step = p.depth = 0;
    for (size_t row = 0; row < l.rows; row += p.rows) {
        p.rows = fstep_min(BLOCK_ROWS, l.rows - row);
        list_offsets(call, &call->arrays[C], l.m, row, p.rows, p.c_rows);
        list_offsets(call, &call->arrays[A], l.m, row, p.rows, p.a_rows);
        do {
            multiply_block(&l, index, &p);
        } while (advance(call, l.g, index));
    }
    return true;
}
