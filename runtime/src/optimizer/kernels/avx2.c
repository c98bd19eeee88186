#include "kernels.h"

#if FSTEP_HAS_AVX
#include "../../lanes/halves/avx2.h"

#include "bfloat16.inc"
#include "int8.inc"
#include "update.inc"

#include "adam_int8.inc" /* which uses the two above */
#endif
