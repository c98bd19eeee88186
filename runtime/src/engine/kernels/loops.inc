/* Walks an instruction's loops. */

/* Firmware keeps one copy of such a function. Elsewhere each caller's constants go into its own. */
#if FSTEP_COMPACT
#define FSTEP_SHARED TARGET static FSTEP_NOINLINE
#else
#define FSTEP_SHARED FSTEP_INLINE
#endif

/* The loops from `first` up to, but without, `end`. */
typedef struct nest {
    size_t first, end;
} nest;

FSTEP_INLINE const int32_t *strides_of(const fstep_array *array) {
    return fstep_strides(array->operand);
}

FSTEP_INLINE float *floats_at(const fstep_array *array, ptrdiff_t at) {
    return (float *)array->region + at;
}

FSTEP_INLINE size_t points_in(const fstep_call *call, nest loops) {
    size_t points = 1;
    for (size_t loop = loops.first; loop < loops.end; ++loop) {
        points *= call->sizes[loop];
    }
    return points;
}

/* The innermost loops before `end` along which `array` stays put. */
FSTEP_INLINE nest still_before(const fstep_array *array, size_t end) {
    nest loops = {end, end};
    while (loops.first && !strides_of(array)[loops.first - 1]) {
        --loops.first;
    }
    return loops;
}

FSTEP_INLINE ptrdiff_t offset_at(const fstep_array *array, nest loops, const size_t *index) {
    ptrdiff_t offset = 0;
    for (size_t loop = loops.first; loop < loops.end; ++loop) {
        offset += (ptrdiff_t)index[loop] * strides_of(array)[loop];
    }
    return offset;
}

/* Counts `index` on, like an odometer. At the end it is back at zero, and this returns false. */
FSTEP_INLINE bool advance(const fstep_call *call, nest loops, size_t *index) {
    for (size_t loop = loops.end; loop-- > loops.first;) {
        if (++index[loop] < call->sizes[loop]) {
            return true;
        }
        index[loop] = 0;
    }
    return false;
}

/* Sets `index` to that of the loops' point number `point`. */
FSTEP_INLINE void seek(const fstep_call *call, nest loops, size_t point, size_t *index) {
    for (size_t loop = loops.end; loop-- > loops.first;) {
        index[loop] = point ? point % call->sizes[loop] : 0;
        point = point ? point / call->sizes[loop] : 0;
    }
}

/* The offsets of `count` points of the loops, from number `point` on. */
TARGET static void list_offsets(const fstep_call *call, const fstep_array *array, nest loops,
                                size_t point, size_t count, int32_t *offsets) {
    if (loops.first == loops.end) {
        offsets[0] = 0;
        return;
    }
    size_t index[FSTEP_MAX_LOOPS];
    seek(call, loops, point, index);
    const size_t last = loops.end - 1;
    const ptrdiff_t stride = strides_of(array)[last];
    for (const int32_t *end = offsets + count; offsets != end; index[last] = 0) {
        uint32_t offset = (uint32_t)offset_at(array, loops, index); /* it may wrap after the last */
        const size_t run = fstep_min(call->sizes[last] - index[last], (size_t)(end - offsets));
        const int32_t *const run_end = offsets + run;
        for (; LANES > 1 && run_end - offsets > LANES; offsets += LANES) {
            const words some = offset + lane_numbers() * (uint32_t)stride;
            __builtin_memcpy(offsets, &some, sizeof some);
            offset += LANES * (uint32_t)stride;
        }
        do {
            *offsets++ = (int32_t)offset;
            offset += (uint32_t)stride;
        } while (offsets != run_end);
        advance(call, (nest){loops.first, last}, index);
    }
}
