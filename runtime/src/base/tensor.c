#include "tensor.h"

size_t fstep_name_length(const char *name) {
    size_t length = 0;
    while (length <= FSTEP_MAX_NAME && name[length]) {
        ++length;
    }
    return length;
}

int fstep_compare_names(const char *a, const char *b) {
    for (; *a && *a == *b; ++a, ++b) {
    }
    return (unsigned char)*a - (unsigned char)*b;
}

size_t fstep_element_count(const fstep_tensor *tensor) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        count = fstep_mul(count, tensor->sizes[axis]);
    }
    return count;
}

fstep_reason fstep_shape_fault(const fstep_tensor *tensor) {
    const char *name = tensor->name;
    if (!name || !name[0] || fstep_name_length(name) > FSTEP_MAX_NAME) {
        return FSTEP_BAD_NAME;
    }
    if (tensor->dtype != FSTEP_FLOAT32) {
        return FSTEP_BAD_DTYPE;
    }
    if (tensor->rank > FSTEP_MAX_RANK) {
        return FSTEP_BAD_RANK;
    }
    if (tensor->rank && !tensor->sizes) {
        return FSTEP_NULL_ARGUMENT;
    }
    const bool fits = fstep_element_count(tensor) <= PTRDIFF_MAX / sizeof(float);
    return fits ? FSTEP_SOUND : FSTEP_SIZE_OVERFLOW;
}

static size_t magnitude_of(ptrdiff_t stride) {
    return stride < 0 ? -(size_t)stride : (size_t)stride;
}

static ptrdiff_t stride_of(const fstep_tensor *tensor, size_t axis, size_t width) {
    if (tensor->strides) {
        return tensor->strides[axis];
    }
    while (++axis < tensor->rank) {
        width *= tensor->sizes[axis];
    }
    return (ptrdiff_t)width;
}

fstep_reason fstep_memory_fault(const fstep_tensor *tensor, fstep_extent *extent) {
    *extent = (fstep_extent){0, 0};
    if (fstep_element_count(tensor) == 0) {
        return FSTEP_SOUND;
    }
    const uintptr_t origin = (uintptr_t)tensor->data;
    uintptr_t alignment = origin;
    size_t span = sizeof(float), below = 0; /* negative strides reach below the origin */
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        const size_t hops = tensor->sizes[axis] - 1;
        const ptrdiff_t stride = hops ? stride_of(tensor, axis, sizeof(float)) : 0;
        alignment |= (uintptr_t)stride;
        const size_t reach = fstep_mul(hops, magnitude_of(stride));
        span = fstep_add(span, reach);
        below += stride < 0 ? reach : 0;
    }
    if (!origin || alignment % sizeof(float)) {
        return FSTEP_BAD_POINTER;
    }
    *extent = (fstep_extent){origin - below, origin - below + span};
    const bool wraps = span > PTRDIFF_MAX || extent->low > origin || extent->high < origin;
    return wraps ? FSTEP_SIZE_OVERFLOW : FSTEP_SOUND;
}

void fstep_memory_order(const fstep_tensor *tensor, uint8_t *order) {
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        size_t at = axis;
        for (; at && tensor->strides && tensor->strides[order[at - 1]] < tensor->strides[axis];
             --at) {
            order[at] = order[at - 1];
        }
        order[at] = (uint8_t)axis;
    }
}

bool fstep_is_dense(const fstep_tensor *tensor, const uint8_t *order) {
    size_t expected = sizeof(float);
    bool dense = true;
    for (size_t at = tensor->rank; at--;) {
        const size_t axis = order ? order[at] : at;
        const size_t size = tensor->sizes[axis];
        dense &= size == 1 || (size_t)stride_of(tensor, axis, sizeof(float)) == expected;
        expected *= size;
    }
    return dense || expected == 0;
}

/* ---- Copying ------------------------------------------------------------------------------- */

#if FSTEP_COMPACT
/* Finds each element afresh, which takes half the code and a third of the stack. */
void fstep_copy(fstep_direction direction, const fstep_tensor *tensor, const uint8_t *order,
                size_t width, size_t begin, size_t count, void *packed) {
    for (char *buffer = packed; count--; buffer += width) {
        char *element = tensor->data;
        for (size_t at = tensor->rank, rest = begin++; at--;) {
            const size_t axis = order ? order[at] : at;
            element += (ptrdiff_t)(rest % tensor->sizes[axis]) * stride_of(tensor, axis, width);
            rest /= tensor->sizes[axis];
        }
        const bool gather = direction == FSTEP_GATHER;
        __builtin_memcpy(gather ? buffer : element, gather ? element : buffer, width);
    }
}
#else
/* A position in a tensor is like an odometer, with a wheel for each axis, the fastest first. */
typedef struct wheel {
    size_t size, index;
    ptrdiff_t stride;
} wheel;

/* Sets the wheels before `first` to zero, and adds one to the rest. Gives the bytes moved. */
static inline ptrdiff_t turn(wheel *wheels, size_t count, size_t first) {
    ptrdiff_t moved = 0;
    for (size_t at = 0; at < count; ++at) {
        if (at >= first && wheels[at].index + 1 < wheels[at].size) {
            ++wheels[at].index;
            return moved + wheels[at].stride;
        }
        moved -= (ptrdiff_t)wheels[at].index * wheels[at].stride;
        wheels[at].index = 0;
    }
    return moved;
}

/* The axis that the rows of a copy follow. It need not be the fastest: a transposed tensor is best
 * copied along its own memory, with hops through the buffer, which stays in the cache. */
typedef struct row_axis {
    size_t wheel;
    size_t hop; /* elements of the buffer from one of a row to the next */
} row_axis;

static row_axis cheapest_axis(const wheel *wheels, size_t wheel_count, size_t count) {
    enum {
        ROW_COST = 16 * FSTEP_LINE /* starting a row takes as long as fetching so many bytes */
    };
    row_axis best = {0, 1};
    size_t lowest = SIZE_MAX;
    for (size_t at = 0, hop = 1; at < wheel_count && hop < count; hop *= wheels[at++].size) {
        const size_t length = fstep_min(wheels[at].size, count / hop);
        const size_t cost =
            ROW_COST / length + fstep_min(magnitude_of(wheels[at].stride), FSTEP_LINE);
        if (cost < lowest) {
            best = (row_axis){at, hop};
            lowest = cost;
        }
    }
    return best;
}

static inline void copy_row(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                            size_t width, size_t count) {
    if (width == sizeof(float)) { /* a constant width needs no call */
        for (ptrdiff_t i = 0; i < (ptrdiff_t)count; ++i) {
            __builtin_memcpy(to + i * to_stride, from + i * from_stride, sizeof(float));
        }
    } else {
        for (ptrdiff_t i = 0; i < (ptrdiff_t)count; ++i) {
            __builtin_memcpy(to + i * to_stride, from + i * from_stride, width);
        }
    }
}

void fstep_copy(fstep_direction direction, const fstep_tensor *tensor, const uint8_t *order,
                size_t width, size_t begin, size_t count, void *packed) {
    wheel wheels[FSTEP_MAX_RANK];
    wheels[0] = (wheel){.size = 1};
    size_t used = 0;
    char *element = tensor->data;
    for (size_t at = tensor->rank, rest = begin; at--;) {
        const size_t axis = order ? order[at] : at, size = tensor->sizes[axis];
        if (size > 1) {
            wheels[used] = (wheel){size, rest % size, stride_of(tensor, axis, width)};
            element += (ptrdiff_t)wheels[used].index * wheels[used].stride;
            rest /= size;
            ++used;
        }
    }
    const row_axis along = cheapest_axis(wheels, used, count);
    const ptrdiff_t stride = wheels[along.wheel].stride, hop = (ptrdiff_t)(along.hop * width);
    /* Each round fills the buffer up to where the rows' axis starts again. */
    const size_t span = along.hop * wheels[along.wheel].size;
    char *buffer = packed;
    for (size_t part = span - begin % span; count; part = span) {
        part = fstep_min(part, count);
        const size_t rows = fstep_min(along.hop, part);
        const size_t shortest = part == span ? wheels[along.wheel].size : part / along.hop,
                     longer = part - shortest * along.hop;
        for (size_t row = 0; row < rows; ++row) {
            element += row ? turn(wheels, used, 0) : 0;
            if (direction == FSTEP_GATHER) {
                copy_row(buffer + row * width, hop, element, stride, width,
                         shortest + (row < longer));
            } else {
                copy_row(element, stride, buffer + row * width, hop, width,
                         shortest + (row < longer));
            }
        }
        element += turn(wheels, used, along.wheel + 1);
        buffer += part * width;
        count -= part;
    }
}
#endif
