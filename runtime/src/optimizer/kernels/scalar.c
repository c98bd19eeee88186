#include "kernels.h"

#include "../../lanes/scalar.h"

#include "codecs.inc"
#include "update.inc"
