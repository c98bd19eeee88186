#include "kernels.h"

#if FSTEP_HAS_NEON
#include "../../lanes/neon.h"

#include "codecs.inc"
#include "update.inc"
#endif
