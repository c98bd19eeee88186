/* Which kernels this CPU can run. */
#include "cpu.h"

#if FSTEP_HAS_AVX
#include <cpuid.h>

/* The CPU must have the instructions, and the operating system must save their registers. */
static fstep_backend fastest(void) {
    enum {
        YMM_STATE = 0x06,
        ZMM_STATE = 0xE6
    };
    unsigned a, b, c, d, saved;
    __cpuid(1, a, b, c, d);
    if (!(c & bit_OSXSAVE) || !(c & bit_FMA)) { /* where they are set, leaf 7 exists too */
        return FSTEP_SCALAR;
    }
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    __cpuid_count(7, 0, a, b, c, d);
    if (!(b & bit_AVX2) || (saved & YMM_STATE) != YMM_STATE) {
        return FSTEP_SCALAR;
    }
    const bool wide = (b & bit_AVX512F) && (b & bit_AVX512BW);
    return wide && (saved & ZMM_STATE) == ZMM_STATE ? FSTEP_AVX512 : FSTEP_AVX2;
}
#else
static fstep_backend fastest(void) { return FSTEP_HAS_NEON ? FSTEP_NEON : FSTEP_SCALAR; }
#endif

bool fstep_backend_usable(fstep_backend backend) {
    if (backend == FSTEP_FASTEST || backend == FSTEP_SCALAR) {
        return true;
    }
    const fstep_backend best = fastest();
    return backend == best || (backend == FSTEP_AVX2 && best == FSTEP_AVX512);
}

fstep_backend fstep_choose_backend(fstep_backend wanted) {
    return wanted == FSTEP_FASTEST ? fastest() : wanted;
}
