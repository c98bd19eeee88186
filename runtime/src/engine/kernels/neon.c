#include "kernels.h"

#if FSTEP_HAS_NEON
#include "../../lanes/neon.h"

#include "all.inc"
#endif
