/* Pick finds the first maximum in each window, and its place there. Unpick adds a gradient back
 * at that place. Vectors run along the last loop. The loops before it on which the places stay
 * put are the window's. */

enum {
    WINDOWS_AT_ONCE = SIZE_MAX > UINT32_MAX ? 256 : 16,
    TAPS_AT_ONCE = WINDOWS_AT_ONCE
};

typedef struct window_list {
    float *seen, *values, *places;
    size_t count, columns, first_tap, tap_count;
    int32_t seen_at[WINDOWS_AT_ONCE], value_at[WINDOWS_AT_ONCE], place_at[WINDOWS_AT_ONCE];
    int32_t taps[TAPS_AT_ONCE];
} window_list;

FSTEP_INLINE void pick_vector(const window_list *w, const float *seen, float *value, float *place,
                              size_t some) {
    floats best = w->first_tap ? load_some(value, some) : spread(-__builtin_inff());
    floats best_tap = w->first_tap ? load_some(place, some) : spread(0);
    floats tap = spread((float)(int32_t)w->first_tap);
    const int32_t *offset = w->taps, *const end = offset + w->tap_count;
    do {
        const floats x = load_some(seen + *offset, some);
        best_tap = choose(at_most(x, best), best_tap, tap);
        best = maximum_of(best, x);
        tap += 1;
    } while (++offset != end);
    store_some(value, best, some);
    store_some(place, best_tap, some);
}

FSTEP_INLINE void unpick_vector(const window_list *w, float *seen, const float *value,
                                const float *place, size_t some) {
    if (LANES == 1) { /* a single lane can go straight to its tap */
        const float first = (float)(int32_t)w->first_tap, k = *place - first;
        if (k >= 0 && k < (float)(int32_t)w->tap_count) {
            seen[w->taps[(int32_t)k]] += *value;
        }
        return;
    }
    const floats gradient = load_some(value, some), best_tap = load_some(place, some);
    floats tap = spread((float)(int32_t)w->first_tap);
    for (size_t k = 0; k < w->tap_count; ++k, tap += 1) {
        float *to = seen + w->taps[k];
        const floats share = choose(equal(tap, best_tap), gradient, spread(0));
        store_some(to, load_some(to, some) + share, some);
    }
}

FSTEP_INLINE void visit_vector(const window_list *w, bool picks, size_t i, size_t column,
                               size_t some) {
    float *seen = w->seen + w->seen_at[i] + column, *value = w->values + w->value_at[i] + column;
    float *place = w->places + w->place_at[i] + column;
    picks ? pick_vector(w, seen, value, place, some) : unpick_vector(w, seen, value, place, some);
}

FSTEP_SHARED void visit_windows(const fstep_call *call, bool picks) {
    const fstep_array *seen = &call->arrays[picks ? 2 : 0];
    const fstep_array *values = &call->arrays[picks ? 0 : 1], *places = values + 1;
    const nest within = still_before(places, call->loops - 1), outer = {0, within.first};
    const size_t windows = points_in(call, outer), taps = points_in(call, within);
    window_list w;
    w.seen = floats_at(seen, seen->first);
    w.values = floats_at(values, values->first);
    w.places = floats_at(places, places->first);
    w.columns = call->sizes[call->loops - 1];
    /* Overlapping windows must add in one order on every CPU, so a long one is done by itself. */
    const size_t most = taps > TAPS_AT_ONCE ? 1 : WINDOWS_AT_ONCE;
    for (size_t first = 0; first < windows; first += w.count) {
        w.count = fstep_min(most, windows - first);
        list_offsets(call, seen, outer, first, w.count, w.seen_at);
        list_offsets(call, values, outer, first, w.count, w.value_at);
        list_offsets(call, places, outer, first, w.count, w.place_at);
        for (w.first_tap = 0; w.first_tap < taps; w.first_tap += w.tap_count) {
            w.tap_count = fstep_min(TAPS_AT_ONCE, taps - w.first_tap);
            list_offsets(call, seen, within, w.first_tap, w.tap_count, w.taps);
            for (size_t i = 0; i < w.count; ++i) {
                size_t column = 0;
                for (; column + LANES <= w.columns; column += LANES) {
                    visit_vector(&w, picks, i, column, LANES);
                }
                if (LANES > 1 && column < w.columns) {
                    visit_vector(&w, picks, i, column, w.columns - column);
                }
            }
        }
    }
}

TARGET static bool pick(fstep_call *call) {
    visit_windows(call, true);
    return true;
}

TARGET static bool unpick(fstep_call *call) {
    visit_windows(call, false);
    return true;
}
