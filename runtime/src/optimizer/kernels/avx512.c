#include "kernels.h"

#if FSTEP_HAS_AVX
#include "../../lanes/avx512.h"

#include "codecs.inc"
#include "update.inc"
#endif
