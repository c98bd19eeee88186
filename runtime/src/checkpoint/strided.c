/* Copies between the file's row-major order and a tensor that is laid out otherwise. */
#include "format.h"

#define SHORTEST_RUN 4 /* that repays finding its start */

/* The axis along which a tensor's floats lie closest together. */
typedef struct grain {
    ptrdiff_t stride;
    size_t hop;  /* from one to the next in row-major order... */
    size_t span; /* ...and how far that goes before the axis starts again */
} grain;

static grain grain_of(const fstep_tensor *tensor) {
    grain finest = {PTRDIFF_MAX, 1, 1};
    for (size_t axis = tensor->rank, hop = 1; axis--; hop *= tensor->sizes[axis]) {
        if (tensor->sizes[axis] > 1 &&
            fstep_magnitude(tensor->strides[axis]) < fstep_magnitude(finest.stride)) {
            finest = (grain){tensor->strides[axis], hop, hop * tensor->sizes[axis]};
        }
    }
    return finest;
}

static char *locate(const fstep_tensor *tensor, size_t index) {
    char *element = tensor->data;
    for (size_t axis = tensor->rank; axis--; index /= tensor->sizes[axis]) {
        element += (ptrdiff_t)(index % tensor->sizes[axis]) * tensor->strides[axis];
    }
    return element;
}

/* Follows the tensor's memory and hops about in `packed`, which is small enough to be cached. */
static void copy_with_the_grain(fstep_direction direction, const fstep_tensor *tensor, grain along,
                                size_t begin, size_t count, char *packed) {
    const ptrdiff_t hop = (ptrdiff_t)(along.hop * sizeof(float));
    for (size_t length; count; begin += length, count -= length, packed += length * sizeof(float)) {
        length = fstep_min(count, along.span - begin % along.span);
        for (size_t first = 0; first < fstep_min(along.hop, length); ++first) {
            char *live = locate(tensor, begin + first), *stored = packed + first * sizeof(float);
            const size_t run = (length - first + along.hop - 1) / along.hop;
            if (direction == FSTEP_GATHER) {
                fstep_copy_row(stored, hop, live, along.stride, sizeof(float), run);
            } else {
                fstep_copy_row(live, along.stride, stored, hop, sizeof(float), run);
            }
        }
    }
}

void fstep_copy_part(fstep_direction direction, const fstep_part *part, size_t offset, size_t bytes,
                     void *packed) {
    const size_t begin = offset / part->width, count = bytes / part->width;
    if (!FSTEP_COMPACT && part->width == sizeof(float)) {
        const grain along = grain_of(&part->tensor);
        if (fstep_min(count, along.span) / along.hop >= SHORTEST_RUN) {
            copy_with_the_grain(direction, &part->tensor, along, begin, count, packed);
            return;
        }
    }
    fstep_copy(direction, &part->tensor, NULL, part->width, begin, count, packed);
}
