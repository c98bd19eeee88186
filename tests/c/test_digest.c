/* Prints "digest BACKEND HASH", a hash of the bits of a fixed set of training runs. It must be the
 * same for every backend, on every target. */
#include "check.h"

#include <stdio.h>

enum {
    ROWS = 63,
    COLUMNS = 67,
    MATRIX = ROWS * COLUMNS, /* just over one chunk of the sum of squares */
    CUBE = 3 * 5 * 7,
    WEIGHTS = MATRIX + CUBE + 1,
    STEPS = 6
};

static float weights[WEIGHTS], slopes[WEIGHTS + CUBE];
static const size_t MATRIX_SIZES[] = {ROWS, COLUMNS}, CUBE_SIZES[] = {3, 5, 7};
static const ptrdiff_t TRANSPOSED[] = {4, 4 * ROWS}, CHANNELS_LAST[] = {4, 4 * 21, 4 * 3},
                       BACKWARDS_WITH_GAPS[] = {-8 * 35, -8 * 7, -8};

static const fstep_tensor MODEL[] = {
    {"matrix", weights, FSTEP_FLOAT32, 2, MATRIX_SIZES, NULL},
    {"cube", weights + MATRIX, FSTEP_FLOAT32, 3, CUBE_SIZES, CHANNELS_LAST},
    {"scalar", weights + MATRIX + CUBE, FSTEP_FLOAT32, 0, NULL, NULL}};
static const fstep_tensor SLOPES[] = {
    {"matrix", slopes, FSTEP_FLOAT32, 2, MATRIX_SIZES, NULL},
    {"scalar", slopes + MATRIX, FSTEP_FLOAT32, 0, NULL, NULL},
    {"cube", slopes + COUNT(slopes) - 1, FSTEP_FLOAT32, 3, CUBE_SIZES, BACKWARDS_WITH_GAPS},
    {"matrix", slopes, FSTEP_FLOAT32, 2, MATRIX_SIZES, TRANSPOSED}};

#define ADAMW .lr = 0.01, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8

/* Those with an epsilon are for Adam and AdamW, which take turns. */
static const fstep_hyper RUNS[] = {
    {ADAMW, .correct_bias = true, .weight_decay = 0.1},
    {ADAMW, .correct_bias = true, .amsgrad = true, .schedule = {FSTEP_COSINE, 2, 7}},
    {ADAMW, .correct_bias = true, .variant = FSTEP_HUGGINGFACE, .weight_decay = 0.1},
    {ADAMW, .maximize = true, .schedule = {FSTEP_LINEAR, 1, 5}},
    {.lr = 0.03},
    {.lr = 0.03, .weight_decay = 0.1, .maximize = true},
    {.lr = 0.03, .momentum = 0.9, .dampening = 0.3, .schedule = {FSTEP_CONSTANT, 3, 0}},
    {.lr = 0.03, .momentum = 0.8, .nesterov = true, .weight_decay = 0.1},
};

/* FNV-1a. */
static void absorb(uint32_t *hash, const void *data, size_t size) {
    for (const unsigned char *byte = data; size--; ++byte) {
        *hash = (*hash ^ *byte) * 16777619u;
    }
}

/* Mostly near one, but also zero, and so small that the square is subnormal. */
static void randomize(float *values, size_t count, uint32_t *seed) {
    static const float scales[] = {0x1p-23f, 0x1p-23f, 0x1p-26f, 0x1p-35f, 0x1p-45f, 0x1p-83f, 0};
    for (size_t i = 0; i < count; ++i) {
        values[i] = (float)((int32_t)next_random(seed) - 0x800000) * scales[i % COUNT(scales)];
    }
}

static void absorb_state(uint32_t *hash, const fstep_optimizer *optimizer) {
    const fstep_config *config = fstep_get_config(optimizer);
    for (fstep_slot *slot = NULL; (slot = fstep_next_slot(optimizer, slot));) {
        fstep_slot_info info;
        fstep_inspect_slot(optimizer, slot, &info);
        for (size_t m = 0; m < info.moment_count; ++m) {
            absorb(hash, info.moments[m], info.moment_bytes);
            fstep_decode_moment(config->state, config->backend, m, info.moments[m], info.count,
                                slopes);
            absorb(hash, slopes, info.count * sizeof(float));
            fstep_encode_moment(config->state, config->backend, m, slopes, info.count,
                                info.moments[m]);
            absorb(hash, info.moments[m], info.moment_bytes);
        }
    }
}

static void train(uint32_t *hash, const fstep_config *config, const fstep_hyper *hyper) {
    const fstep_group_spec group = {*hyper, MODEL, COUNT(MODEL), NULL};
    fstep_optimizer *optimizer;
    uint32_t seed = 7;
    randomize(weights, WEIGHTS, &seed);
    OK(fstep_create(config, &group, 1, large_arena + 1, sizeof large_arena - 1, &optimizer, NULL));
    for (size_t step = 0; step < STEPS; ++step) {
        randomize(slopes, COUNT(slopes), &seed);
        slopes[5] = config->max_grad_norm > 0 && step == 4 ? 1e25f : slopes[5];
        fstep_report report;
        OK(fstep_step(optimizer, SLOPES + step % 2, step == 2 ? 1 : 3, &report, NULL));
        absorb(hash, &report.sum_of_squares, sizeof(double));
        absorb(hash, &report.grad_norm, sizeof(double));
        absorb(hash, &fstep_get_progress(fstep_next_group(optimizer, NULL))->lr, sizeof(double));
    }
    absorb(hash, weights, sizeof weights);
    absorb_state(hash, optimizer);
}

static uint32_t digest(fstep_backend backend) {
    const fstep_codec *codecs[] = {fstep_float32_state(), fstep_bfloat16_state(),
                                   fstep_int8_state()};
    uint32_t hash = 2166136261u;
    for (size_t run = 0; run < COUNT(RUNS); ++run) {
        for (size_t i = 0; i < 2 * COUNT(codecs); ++i) {
            const fstep_algorithm *adaptive = (i + i / 2) % 2 ? fstep_adam() : fstep_adamw();
            const fstep_config config = {.algorithm = RUNS[run].eps > 0 ? adaptive : fstep_sgd(),
                                         .state = codecs[i / 2],
                                         .max_grad_norm = i % 2 ? 3 : 0,
                                         .backend = backend,
                                         .defer_state = run % 2};
            train(&hash, &config, RUNS + run);
        }
    }
    return hash;
}

void test_digest(void) {
    static const char *const names[] = {[FSTEP_SCALAR] = "scalar",
                                        [FSTEP_NEON] = "neon",
                                        [FSTEP_AVX2] = "avx2",
                                        [FSTEP_AVX512] = "avx512"};
    const uint32_t scalar = digest(FSTEP_SCALAR);
    for (unsigned backend = FSTEP_SCALAR; backend < COUNT(names); ++backend) {
        if (fstep_backend_usable((fstep_backend)backend)) {
            const uint32_t hash = backend == FSTEP_SCALAR ? scalar : digest((fstep_backend)backend);
            printf("digest %s %08lx\n", names[backend], (unsigned long)hash);
            CHECK(hash == scalar);
        }
    }
}
