#include "kernels.h"

#include "../../lanes/halves/scalar.h"

#include "bfloat16.inc"
#include "int8.inc"
#include "update.inc"
