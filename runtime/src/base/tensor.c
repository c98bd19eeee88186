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
    size_t span = sizeof(float), below = 0; /* of which so many bytes lie below the origin */
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        const size_t hops = tensor->sizes[axis] - 1;
        const ptrdiff_t stride = hops ? stride_of(tensor, axis, sizeof(float)) : 0;
        alignment |= (uintptr_t)stride;
        const size_t reach = fstep_mul(hops, fstep_magnitude(stride));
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
static void copy_row(char *to, ptrdiff_t to_stride, const char *from, ptrdiff_t from_stride,
                     size_t width, size_t count) {
    if (width == sizeof(float)) {
        fstep_copy_row(to, to_stride, from, from_stride, sizeof(float), count);
    } else {
        fstep_copy_row(to, to_stride, from, from_stride, width, count);
    }
}

void fstep_copy(fstep_direction direction, const fstep_tensor *tensor, const uint8_t *order,
                size_t width, size_t begin, size_t count, void *packed) {
    /* An odometer over the axes longer than one, the fastest first. */
    struct {
        size_t size, index;
        ptrdiff_t stride;
    } wheels[FSTEP_MAX_RANK];
    wheels[0].size = 1, wheels[0].index = 0, wheels[0].stride = 0;
    size_t used = 0;
    char *element = tensor->data;
    for (size_t at = tensor->rank; at--;) {
        const size_t axis = order ? order[at] : at;
        const size_t size = tensor->sizes[axis];
        if (size > 1) {
            wheels[used].size = size;
            wheels[used].index = begin % size;
            wheels[used].stride = stride_of(tensor, axis, width);
            element += (ptrdiff_t)wheels[used].index * wheels[used].stride;
            begin /= size;
            ++used;
        }
    }
    for (char *buffer = packed; count;) {
        const size_t row = fstep_min(count, wheels[0].size - wheels[0].index);
        if (direction == FSTEP_GATHER) {
            copy_row(buffer, (ptrdiff_t)width, element, wheels[0].stride, width, row);
        } else {
            copy_row(element, wheels[0].stride, buffer, (ptrdiff_t)width, width, row);
        }
        buffer += row * width;
        count -= row;
        for (size_t at = 0; at < used; ++at) {
            if (at && wheels[at].index + 1 < wheels[at].size) {
                ++wheels[at].index;
                element += wheels[at].stride;
                break;
            }
            element -= (ptrdiff_t)wheels[at].index * wheels[at].stride;
            wheels[at].index = 0;
        }
    }
}
#endif
