/* The strided copier, against finding each element by itself. */
#include "../../runtime/src/base/tensor.h"
#include "check.h"

enum {
    HALF = sizeof large_arena / 4,
    MOST_ELEMENTS = 600
};

static uint32_t seed = 5;

static size_t below(size_t limit) { return next_random(&seed) % limit; }

static void shuffle(uint8_t *axes, size_t rank) {
    for (size_t at = 0; at < rank; ++at) {
        const size_t other = below(at + 1);
        axes[at] = axes[other];
        axes[other] = (uint8_t)at;
    }
}

static void copy_some_of_a_random_tensor(void) {
    unsigned char *const memory = large_arena, *const packed = memory + 2 * HALF;
    const size_t rank = below(6), width = (size_t)1 << below(4);
    size_t sizes[FSTEP_MAX_RANK], total = 1;
    ptrdiff_t strides[FSTEP_MAX_RANK];
    uint8_t layout[FSTEP_MAX_RANK] = {0}, order[FSTEP_MAX_RANK] = {0};
    shuffle(layout, rank);
    shuffle(order, rank);
    const size_t gap = 1 + below(2);
    for (size_t at = 0; at < rank; ++at) {
        const size_t axis = layout[at];
        strides[axis] = (ptrdiff_t)(total * gap * width) * (below(4) ? 1 : -1);
        total *= sizes[axis] = 1 + below(fstep_min(MOST_ELEMENTS / total, below(2) ? 4 : 90));
    }
    const fstep_tensor tensor = {"t", memory + HALF, FSTEP_UINT8, rank, sizes, strides};
    const size_t begin = below(total), count = below(total - begin + 1);
    for (fstep_direction direction = FSTEP_GATHER; direction <= FSTEP_SCATTER; ++direction) {
        for (size_t i = 0; i <= count * width; ++i) {
            packed[i] = (unsigned char)next_random(&seed);
        }
        const unsigned char next_byte = packed[count * width];
        fstep_copy(direction, &tensor, order, width, begin, count, packed);
        bool same = packed[count * width] == next_byte;
        for (size_t i = 0; i < count; ++i) {
            const unsigned char *element = tensor.data;
            for (size_t at = rank, rest = begin + i; at--; rest /= sizes[order[at]]) {
                element += (ptrdiff_t)(rest % sizes[order[at]]) * strides[order[at]];
            }
            same &= memcmp(element, packed + i * width, width) == 0;
        }
        CHECK(same);
    }
}

void test_copy(void) {
    for (int round = 0; round < 2000; ++round) {
        copy_some_of_a_random_tensor();
    }
}
