/* The x86 intrinsics, without the allocator that they would otherwise take from <stdlib.h>. */
#ifndef FSTEP_X86_H
#define FSTEP_X86_H

#define _MM_MALLOC_H_INCLUDED /* GCC */
#define __MM_MALLOC_H         /* Clang */
#include <immintrin.h>

#endif
