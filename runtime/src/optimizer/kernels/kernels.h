/* The optimizer's inner loops. The scalar backend also finishes the others' tails. */
#ifndef FSTEP_KERNELS_H
#define FSTEP_KERNELS_H

#include "../../base/int8.h"
#include "../../lanes/lanes.h"

#define FSTEP_SUMS 16 /* partial sums, the same for every vector width */

#define FSTEP_SAFE_GRADIENT 0x1p63f /* its square still fits in a float */

/* Twice this is under 2^103, and so too small to round even the largest float up to infinity.
 * The check pass refuses gradients that lead past it, as far as it can tell from them alone. The
 * kernels cap the rest, which depends on the weights, the moments or a later change of settings. */
#define FSTEP_SAFE_CHANGE 5e30f

/* A moving average: x = keep * x + gain * sample. */
typedef struct fstep_average {
    float keep, gain;
} fstep_average;

typedef struct fstep_adam_coefficients {
    fstep_average first, second;
    float eps, keep, step_size;
    float weight_decay; /* Adam's. AdamW's is in `keep`. */
    bool plain;         /* no amsgrad, and no change can exceed FSTEP_SAFE_CHANGE */
} fstep_adam_coefficients;

typedef struct fstep_sgd_coefficients {
    fstep_average momentum;
    float lr, weight_decay;
    float limit; /* of the decayed gradient, and of the momentum */
    bool decays, nesterov;
} fstep_sgd_coefficients;

typedef struct fstep_coefficients {
    float gradient_scale; /* the clip factor, negated to maximize */
    union {
        fstep_adam_coefficients adam;
        fstep_sgd_coefficients sgd;
    };
} fstep_coefficients;

typedef struct fstep_span {
    float *weights;
    const float *gradient;
    float *moments[FSTEP_MAX_MOMENTS]; /* NULL where unused */
} fstep_span;

/* Element i is rounded up if its remainder plus (first + i * stride) / 2^32 reaches one. With int8
 * state, i counts from the start of each block. */
typedef struct fstep_dither {
    uint32_t first, stride;
} fstep_dither;

typedef struct fstep_int8_span {
    float *weights;
    const float *gradient;
    uint8_t *moments[2];
    fstep_dither dither[2];
} fstep_int8_span;

typedef void fstep_squares_kernel(const float *values, size_t count, float sums[FSTEP_SUMS]);
typedef void fstep_update_kernel(const fstep_coefficients *coefficients, const fstep_span *span,
                                 size_t count);
typedef void fstep_decode_kernel(const uint8_t *encoded, size_t count, bool is_signed,
                                 float *values);
typedef void fstep_encode_kernel(const float *values, size_t count, bool is_signed,
                                 fstep_dither dither, uint8_t *encoded);

/* Only for `plain` coefficients. The scalar backend lacks it, so that firmware stays small. */
typedef void fstep_adam_int8_kernel(const fstep_coefficients *coefficients, bool coupled,
                                    const fstep_int8_span *span, size_t blocks);
fstep_adam_int8_kernel fstep_adam_int8_avx2, fstep_adam_int8_avx512, fstep_adam_int8_neon;
#define fstep_adam_int8_scalar NULL

#define FSTEP_DECLARE_KERNELS(backend)                                                             \
    fstep_squares_kernel fstep_add_squares_##backend;                                              \
    fstep_update_kernel fstep_adam_##backend, fstep_adamw_##backend, fstep_sgd_##backend;          \
    fstep_decode_kernel fstep_decode_bfloat16_##backend, fstep_decode_int8_##backend;              \
    fstep_encode_kernel fstep_encode_bfloat16_##backend, fstep_encode_int8_##backend

FSTEP_DECLARE_KERNELS(scalar);
FSTEP_DECLARE_KERNELS(avx2);
FSTEP_DECLARE_KERNELS(avx512);
FSTEP_DECLARE_KERNELS(neon);

#endif
