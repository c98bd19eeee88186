/* Elementary functions, without branches and with the same bits on every backend.
 *
 * Each is within 2.6 units in the last place of the true value, subnormals included, and treats
 * NaN, infinities and signed zeros as C does. The one limit is that sin and cos give NaN past 2^20.
 * The polynomials are minimax fits, lowest power first. */

FSTEP_INLINE floats magnitude_of(floats x) { return from_bits(bits_of(x) & 0x7FFFFFFFu); }

/* Negates x where `sign` has its sign bit set. */
FSTEP_INLINE floats times_sign(floats x, floats sign) {
    return from_bits(bits_of(x) ^ (bits_of(sign) & 0x80000000u));
}

FSTEP_INLINE floats horner(floats x, const float *terms, size_t count) {
    floats sum = spread(terms[count - 1]);
#pragma GCC unroll 16
    for (size_t i = count - 1; i > 0; --i) {
        sum = fused(sum, x, spread(terms[i - 1]));
    }
    return sum;
}

#define POLYNOMIAL(x, terms) horner(x, terms, sizeof(terms) / sizeof *(terms))

/* Adding this rounds a small float to an integer, which the sum holds in its low bits. */
#define ROUNDER 0x1.8p23f

/* A constant that ends in REST is what float32 rounds off the one before it. */
#define LN2 0x1.62e43p-1f
#define LN2_REST (-0x1.05c61p-29f)

/* exp(x) = 2^n (1 + r + r^2 curve), where |r| <= ln(2) / 2. */
typedef struct exp_parts {
    words exponent; /* its low bits are n + 254: the sum of two biased exponents */
    floats r, curve;
} exp_parts;

FSTEP_INLINE exp_parts split_exp(floats x) {
    /* (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2 */
    static const float curve[] = {0.49999997f, 0.16666546f, 0.041667435f, 0.008366261f,
                                  0.001387066f};
    const floats rounded = fused(x, spread(1 / LN2), spread(ROUNDER + 254));
    const floats n = rounded - (ROUNDER + 254);
    const floats r = fused(n, spread(-LN2_REST), fused(n, spread(-LN2), x));
    return (exp_parts){bits_of(rounded), r, POLYNOMIAL(r, curve)};
}

/* 2^n may be out of float32's range, so it is applied as the product of these two. */
FSTEP_INLINE floats first_factor(exp_parts e) { return from_bits(e.exponent >> 1 << 23); }

FSTEP_INLINE floats second_factor(exp_parts e) {
    return from_bits((e.exponent << 23) - bits_of(first_factor(e)));
}

/* Below -104 the result is zero. A product that underflows is slow on some CPUs, so such an x is
 * replaced by -176, for which n is -254 and both factors are exactly zero. */
FSTEP_INLINE floats exp_of(floats x) {
    const exp_parts e = split_exp(choose(less(x, spread(-104)), spread(-176), capped(x, 89)));
    const floats near_one = fused(fused(e.curve, e.r, spread(1)), e.r, spread(1));
    return near_one * first_factor(e) * second_factor(e);
}

FSTEP_INLINE floats expm1_of(floats x) {
    const exp_parts e = split_exp(-capped(-capped(x, 89), 89));
    const floats first = first_factor(e), second = second_factor(e);
    const floats inverse = from_bits(0x7F000000u - bits_of(second));
    const floats y = fused(fused(e.curve * e.r, e.r, e.r), first, first - inverse) * second;
    return times_sign(magnitude_of(y), x); /* for -0 */
}

FSTEP_INLINE floats sigmoid_of(floats x) {
    const floats small = exp_of(-magnitude_of(x));
    return choose(less(x, spread(0)), small, spread(1)) / (small + 1);
}

/* g / (g + 2), where g = exp(2 |x|) - 1. It rounds to 1 before 10, so 2^n stays in range. */
FSTEP_INLINE floats tanh_of(floats x) {
    const exp_parts e = split_exp(capped(magnitude_of(x), 10) * 2);
    const floats power = from_bits((e.exponent - 127) << 23);
    const floats g = fused(fused(e.curve * e.r, e.r, e.r), power, power - 1);
    return times_sign(g / (g + 2), x);
}

FSTEP_INLINE floats erf_of(floats x) {
    /* erf(t) / t - 1 in powers of t^2, for t <= 1 */
    static const float middle[] = {0.12837912f,   -0.3761232f,  0.112801135f,
                                   -0.026709216f, 0.004914908f, -0.0005619892f};
    /* The eighth root of 1 - erf(t) in powers of t - 1, for 1 <= t <= 4, where erf rounds to 1 */
    static const float tail[] = {0.7935802f,    -0.26177913f,   -0.04044946f,  0.018655179f,
                                 0.0027889733f, -0.0015481935f, 0.00014481014f};
    const floats t = capped(magnitude_of(x), 4);
    const floats root = POLYNOMIAL(t - 1, tail), fourth = (root * root) * (root * root);
    const floats below_one = fused(POLYNOMIAL(t * t, middle), t, t);
    return times_sign(choose(less(t, spread(1)), below_one, fused(-fourth, fourth, spread(1))), x);
}

/* log(x) + extra, where extra is tiny. x = 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2). */
FSTEP_INLINE floats log_plus(floats x, floats extra) {
    /* (log(1 + f) - f) / f^2 on that interval */
    static const float curve[] = {-0.4999999f,  0.33333945f, -0.25001776f, 0.19962241f,
                                  -0.16570319f, 0.14916341f, -0.14307648f, 0.08738731f};
    const uint32_t one = 0x3F800000u, root_of_half = 0x3F3504F3u;
    const truths subnormal = less(x, spread(0x1p-126f));
    const words bits = bits_of(x * choose(subnormal, spread(0x1p23f), spread(1)));
    const words shifted = bits + (one - root_of_half);
    const floats bias = choose(subnormal, spread(127 + 23), spread(127));
    const floats n = from_integers(shifted >> 23) - bias;
    const floats f = from_bits((shifted & 0x7FFFFFu) + root_of_half) - 1;
    const floats rest = fused(POLYNOMIAL(f, curve) * f, f, fused(n, spread(LN2_REST), extra));
    const floats infinity = spread(__builtin_inff());
    const floats y = choose(less(x, infinity), fused(n, spread(LN2), f + rest), x);
    const floats edge = choose(equal(x, spread(0)), -infinity, spread(__builtin_nanf("")));
    return choose(less(spread(0), x), y, edge);
}

FSTEP_INLINE floats log_of(floats x) { return log_plus(x, spread(0)); }

FSTEP_INLINE floats log1p_of(floats x) {
    const floats sum = x + 1, rounded_off = x - (sum - 1);
    return choose(equal(sum, spread(1)), x, log_plus(sum, rounded_off / sum));
}

/* sin(x + quarters pi / 2), for x >= 0. Past 2^20, n is too rough to keep r in the interval. */
FSTEP_INLINE floats turned_sine(floats x, uint32_t quarters) {
    /* (sin(r) - r) / r^3 and (cos(r) - 1) / r^2 in powers of r^2, for |r| <= 0.83 */
    static const float odd[] = {-0.1666665f, 0.008331838f, -0.00019473341f};
    static const float even[] = {-0.5f, 0.041666638f, -0.0013886951f, 2.4392224e-05f};
    static const float half_pi[] = {0x1.921fb6p0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f}; /* a sum */
    const floats rounded = fused(x, spread(1 / half_pi[0]), spread(ROUNDER)), n = rounded - ROUNDER;
    floats r = fused(n, spread(-half_pi[0]), x);
    r = fused(n, spread(-half_pi[2]), fused(n, spread(-half_pi[1]), r));
    const floats sine = fused(POLYNOMIAL(r * r, odd) * (r * r), r, r);
    const floats cosine = fused(POLYNOMIAL(r * r, even), r * r, spread(1));
    const words quadrant = bits_of(rounded) + quarters;
    const floats y = choose(equal(from_integers(quadrant & 1), spread(0)), sine, cosine);
    return choose(at_most(x, spread(0x1p20f)), times_sign(y, from_bits(quadrant << 30)),
                  spread(__builtin_nanf("")));
}

FSTEP_INLINE floats sin_of(floats x) { return times_sign(turned_sine(magnitude_of(x), 0), x); }

FSTEP_INLINE floats cos_of(floats x) { return turned_sine(magnitude_of(x), 1); }

/* Ties go to the even neighbour. From 2^23 on, every float is an integer. */
FSTEP_INLINE floats round_of(floats x) {
    const floats size = magnitude_of(x);
    return choose(less(size, spread(0x1p23f)), times_sign(size + 0x1p23f - 0x1p23f, x), x);
}

FSTEP_INLINE floats floor_of(floats x) {
    const floats nearest = round_of(x);
    return choose(less(x, nearest), nearest - 1, nearest);
}

#undef POLYNOMIAL
#undef ROUNDER
#undef LN2
#undef LN2_REST
