/* Every kernel, for the backend that the including file chose. */

#include "loops.inc"

#include "copy.inc"
#include "elementary.inc"
#include "functions.inc"
#include "reduce.inc"

#include "lookup.inc"
#include "map.inc"
#include "pick.inc"
#include "product.inc"

fstep_kernel *const NAME(engine_kernels)[FSTEP_KERNELS] = {
    [FSTEP_KERNEL_MAP] = map,   [FSTEP_KERNEL_PRODUCT] = product,
    [FSTEP_KERNEL_TAKE] = take, [FSTEP_KERNEL_SCATTER] = scatter,
    [FSTEP_KERNEL_PICK] = pick, [FSTEP_KERNEL_UNPICK] = unpick,
};
