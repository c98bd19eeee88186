/* Which instruction sets this build has, and which of them this CPU can run. */
#ifndef FSTEP_CPU_H
#define FSTEP_CPU_H

#include "base.h"

#if defined(__x86_64__)
#define FSTEP_HAS_AVX 1
#else
#define FSTEP_HAS_AVX 0
#endif

#if defined(__aarch64__) && defined(__ARM_NEON)
#define FSTEP_HAS_NEON 1
#else
#define FSTEP_HAS_NEON 0
#endif

/* FSTEP_FASTEST becomes the backend that it stands for here. */
fstep_backend fstep_choose_backend(fstep_backend wanted);

#endif
