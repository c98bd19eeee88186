/* Every kernel, for the backend that the including file chose. */

#include "loops.inc"

#include "copy.inc"
#include "elementary.inc"
#include "functions.inc"
#include "reduce.inc"
#include "tiles.inc"

#include "batch_norm.inc"

#include "lookup.inc"
#include "map.inc"
#include "pick.inc"
#include "product.inc"

#define KERNEL(kind, name)                                                                         \
    [FSTEP_KERNEL_##kind] = FSTEP_LINKS(KERNELS, FSTEP_KERNEL_##kind) ? name : NULL

fstep_kernel *const NAME(engine_kernels)[FSTEP_KERNELS] = {
    KERNEL(MAP, map),         KERNEL(PRODUCT, product), KERNEL(TAKE, take),
    KERNEL(SCATTER, scatter), KERNEL(PICK, pick),       KERNEL(UNPICK, unpick),
};
