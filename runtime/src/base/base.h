/* What every file of the core needs: checked sizes, errors and a few tuning constants. */
#ifndef FSTEP_BASE_H
#define FSTEP_BASE_H

/* The same bits everywhere need plain IEEE arithmetic, whatever flags a user's build passes. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) ||             \
    defined(__RECIPROCAL_MATH__)
#error "firmstep needs IEEE arithmetic: compile it without -ffast-math or its parts"
#endif
#if __FLT_EVAL_METHOD__ == 2
#error "x87 arithmetic rounds twice: compile firmstep with -msse2 -mfpmath=sse"
#endif
_Static_assert(sizeof 0.1 == 8, "compile firmstep without -fsingle-precision-constant");

/* By default both compilers fuse a multiply and an add where the CPU can, and round once less. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

/* Helium, the Cortex-M's vector unit, flushes subnormals to zero, yet both compilers would use it
 * for a loop over floats. */
#if defined(__ARM_FEATURE_MVE) && defined(__clang__)
#define FSTEP_NO_HELIUM __attribute__((target("no-mve.fp")))
#else
#define FSTEP_NO_HELIUM
#endif
#if defined(__ARM_FEATURE_MVE) && !defined(__clang__)
#pragma GCC optimize("no-tree-loop-vectorize", "no-tree-slp-vectorize")
#endif

/* For a Cortex-M0 at -Os, GCC 12 pops spare registers that it has told callers are preserved. */
#if defined(__thumb__) && !defined(__thumb2__) && !defined(__clang__)
#pragma GCC optimize("no-ipa-ra")
#endif

#include "firmstep.h"

#if SIZE_MAX > UINT32_MAX
#define FSTEP_TILE 512 /* values staged on the stack at a time */
#else
#define FSTEP_TILE FSTEP_BLOCK
#endif

#define FSTEP_NOINLINE __attribute__((noinline))

/* Firmware is built with -Os, and gets one copy of each loop. The results are the same. */
#ifdef __OPTIMIZE_SIZE__
#define FSTEP_COMPACT 1
#define FSTEP_UNROLL
#else
#define FSTEP_COMPACT 0
#define FSTEP_UNROLL _Pragma("GCC unroll 16")
#endif

/* Returns from the caller if `call` fails. */
#define FSTEP_TRY(call)                                                                            \
    do {                                                                                           \
        const fstep_status tried = (call);                                                         \
        if (tried != FSTEP_OK) {                                                                   \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

/* Fills in `error` and returns the status that belongs to `reason`. */
fstep_status fstep_fail(fstep_error *error, fstep_reason reason, const char *subject);

/* A function whose name ends in `fault` gives the reason to refuse something, or FSTEP_SOUND. */
#define FSTEP_SOUND ((fstep_reason)0)

/* Returns from the caller if `call` finds a fault. */
#define FSTEP_PASS_ON(call)                                                                        \
    do {                                                                                           \
        const fstep_reason found = (call);                                                         \
        if (found != FSTEP_SOUND) {                                                                \
            return found;                                                                          \
        }                                                                                          \
    } while (0)

static inline fstep_status fstep_refuse_if(fstep_error *error, fstep_reason fault,
                                           const char *subject) {
    return fault ? fstep_fail(error, fault, subject) : FSTEP_OK;
}

/* Sizes saturate at SIZE_MAX instead of wrapping, so a whole sum needs one check, at its end. */
static inline size_t fstep_add(size_t a, size_t b) { return a > SIZE_MAX - b ? SIZE_MAX : a + b; }

static inline size_t fstep_mul(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static inline size_t fstep_round_up(size_t size, size_t power_of_two) {
    return fstep_add(size, -size & (power_of_two - 1));
}

static inline size_t fstep_min(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t fstep_max(size_t a, size_t b) { return a > b ? a : b; }

#endif
