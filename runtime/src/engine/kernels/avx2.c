#include "kernels.h"

#if FSTEP_HAS_AVX
#include "../../lanes/avx2.h"

#include "all.inc"
#endif
