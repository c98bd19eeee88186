/* What a kernel is given. Each is written once, in an .inc file, and compiled for every backend.
 *
 * Vectors run across results, never along a sum, except in sums of a fixed 16 lanes. So no result
 * depends on the width of a vector, the size of a tile or the length of a slice. */
#ifndef FSTEP_ENGINE_KERNELS_H
#define FSTEP_ENGINE_KERNELS_H

#include "../../lanes/lanes.h"
#include "../program.h"

/* An operand, with its region found and its offset moved to the slice under way. */
typedef struct fstep_array {
    const fstep_operand *operand;
    void *region;
    ptrdiff_t first;
} fstep_array;

typedef struct fstep_call {
    const fstep_instruction *instruction;
    size_t loops, sizes[FSTEP_MAX_LOOPS];
    fstep_array arrays[FSTEP_LINKED_SLOTS];
    uint64_t noise_count;
    bool continues; /* earlier slices have begun its sums */
    float bad_index;
} fstep_call;

/* Returns false, with `bad_index` set, if an index from the data is out of range. */
typedef bool fstep_kernel(fstep_call *call);

extern fstep_kernel *const fstep_engine_kernels_scalar[FSTEP_KERNELS];
extern fstep_kernel *const fstep_engine_kernels_avx2[FSTEP_KERNELS];
extern fstep_kernel *const fstep_engine_kernels_avx512[FSTEP_KERNELS];
extern fstep_kernel *const fstep_engine_kernels_neon[FSTEP_KERNELS];

#endif
