#include "kernels.h"

#include "../../lanes/scalar.h"

#include "all.inc"
