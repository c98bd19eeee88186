/* The scalar backend's a * b + c, rounded once. A C library's fmaf may round twice, and a
 * freestanding build has none, so this is the CPU's instruction or else an exact emulation. */

#if defined(__FP_FAST_FMAF) && !defined(__clang__)
FSTEP_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

/* On bare metal, Clang would turn the builtin into a call to fmaf. */
#elif defined(__aarch64__)
FSTEP_INLINE float fused(float a, float b, float c) {
    __asm__("fmadd %s0, %s1, %s2, %s0" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

#elif defined(__ARM_FEATURE_FMA) && defined(__ARM_FP)
FSTEP_INLINE float fused(float a, float b, float c) {
    __asm__("vfma.f32 %0, %1, %2" : "+t"(c) : "t"(a), "t"(b));
    return c;
}

#elif defined(__riscv_flen)
FSTEP_INLINE float fused(float a, float b, float c) {
    __asm__("fmadd.s %0, %1, %2, %0" : "+f"(c) : "f"(a), "f"(b));
    return c;
}

#else
typedef union double_bits {
    double value;
    uint64_t bits;
} double_bits;

/* x + y, but if that is inexact, whichever neighbouring double has an odd last bit. Such a double
 * is never halfway between two floats, so it rounds to the same float as the exact sum. */
static FSTEP_NOINLINE __attribute__((unused)) double add_to_odd(double x, double y) {
    double_bits sum = {x + y};
    const double y_taken = sum.value - x, lost = (x - (sum.value - y_taken)) + (y - y_taken);
    if (lost != 0 && sum.bits % 2 == 0) {
        sum.bits = (lost > 0) == (sum.value > 0) ? sum.bits + 1 : sum.bits - 1;
    }
    return sum.value;
}

#if FSTEP_COMPACT
#define FSTEP_EMULATION static FSTEP_NOINLINE __attribute__((unused))
#else
#define FSTEP_EMULATION FSTEP_INLINE
#endif

/* The product is exact in a double. Rounding the sum twice does harm only if the first time puts
 * it halfway between two floats, which its low 29 bits show unless those floats are subnormal. */
FSTEP_EMULATION float fused(float a, float b, float c) {
    const double product = (double)a * (double)b;
    const double_bits sum = {product + (double)c};
    const uint32_t exponent = (uint32_t)(sum.bits >> 52) & 0x7FFu;
    const bool halfway = (sum.bits & 0x1FFFFFFFu) == 0x10000000u;
    const bool subnormal = exponent > 0 && exponent < 1023 - 126;
    return (float)(halfway || subnormal ? add_to_odd(product, (double)c) : sum.value);
}
#endif
