/* Checks and walks tensor descriptions.
 *
 * An `order` lists a tensor's axes from the slowest to the fastest; NULL is row-major. It numbers
 * the elements, and `begin` and `count` are in that numbering. */
#ifndef FSTEP_TENSOR_H
#define FSTEP_TENSOR_H

#include "base.h"

typedef struct fstep_extent {
    uintptr_t low, high; /* the bytes from low up to, but without, high */
} fstep_extent;

/* At most FSTEP_MAX_NAME + 1. */
size_t fstep_name_length(const char *name);
int fstep_compare_names(const char *a, const char *b);

/* Checks the name, dtype, rank and size, which is all that a plan needs. */
fstep_reason fstep_shape_fault(const fstep_tensor *tensor);
size_t fstep_element_count(const fstep_tensor *tensor);

/* Checks the pointer and strides, and gives the addresses that the tensor spans, if any. */
fstep_reason fstep_memory_fault(const fstep_tensor *tensor, fstep_extent *extent);

/* Fills in the order in which the axes lie in memory. */
void fstep_memory_order(const fstep_tensor *tensor, uint8_t *order);
/* Whether the floats follow each other in that order, with no gaps. */
bool fstep_is_dense(const fstep_tensor *tensor, const uint8_t *order);

/* Copies elements of `width` bytes between a tensor and a packed buffer. */
typedef enum fstep_direction {
    FSTEP_GATHER,
    FSTEP_SCATTER
} fstep_direction;

void fstep_copy(fstep_direction direction, const fstep_tensor *tensor, const uint8_t *order,
                size_t width, size_t begin, size_t count, void *packed);

#endif
