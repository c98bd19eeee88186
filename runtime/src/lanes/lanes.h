/* Vector operations, so that a kernel is written once and compiled once per instruction set.
 *
 * Each backend's header defines LANES, REGISTERS, NAME(kernel), TARGET, the types `floats`, `words`
 * and `truths`, and the few operations that C has no operator for; scalar.h says what each does.
 * All of them are exact, so every backend gives the same bits. A .c file includes one backend, then
 * its kernels. */
#ifndef FSTEP_LANES_H
#define FSTEP_LANES_H

#include "../base/cpu.h"

/* One table per kernel, indexed by backend, so that an unused kernel drops out at link time. */
/* clang-format off */
#if FSTEP_HAS_AVX
#define FSTEP_BACKENDS (FSTEP_AVX512 + 1)
#define FSTEP_KERNEL_TABLE(kernel) {[FSTEP_SCALAR] = fstep_##kernel##_scalar, \
                                    [FSTEP_AVX2] = fstep_##kernel##_avx2,     \
                                    [FSTEP_AVX512] = fstep_##kernel##_avx512}
#elif FSTEP_HAS_NEON
#define FSTEP_BACKENDS (FSTEP_NEON + 1)
#define FSTEP_KERNEL_TABLE(kernel) {[FSTEP_SCALAR] = fstep_##kernel##_scalar, \
                                    [FSTEP_NEON] = fstep_##kernel##_neon}
#else
#define FSTEP_BACKENDS (FSTEP_SCALAR + 1)
#define FSTEP_KERNEL_TABLE(kernel) {[FSTEP_SCALAR] = fstep_##kernel##_scalar}
#endif
/* clang-format on */

#define FSTEP_INLINE static inline __attribute__((always_inline)) TARGET

#endif
