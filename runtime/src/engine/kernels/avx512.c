#include "kernels.h"

#if FSTEP_HAS_AVX
#include "../../lanes/avx512.h"

#include "all.inc"
#endif
