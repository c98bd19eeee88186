/* The update pass. Dense float32 data is updated in place; all else passes through stack tiles. */
#include "pass.h"

/* How many weights or gradients are copied to the stack at once. On a small CPU that is less than
 * a tile of moments, which must hold a whole block. */
enum {
    STAGE = FSTEP_TILE > FSTEP_BLOCK ? FSTEP_TILE : 8
};

/* The int8 blocks of this many weights share their noise, so that a kernel works it out once. */
enum {
    NOISE_SPAN = 512
};
_Static_assert(NOISE_SPAN % FSTEP_TILE == 0, "the noise must not depend on the size of a tile");

/* Shuffles the numbers within each 64 steps. Otherwise a gradient that comes every 144 steps, say,
 * could meet nearly the same noise every time, and always be rounded the same way. */
static uint32_t shuffled(uint32_t step) {
    const uint32_t mixed = step / 64 * 0x9E3779B1u;
    return step ^ (mixed ^ mixed >> 15) * 0x85EBCA6Bu >> 26;
}

/* Rounding noise is index * a + step * b, modulo 2^32. Neither a / 2^32 nor b / 2^32 is near a
 * simple fraction, which spreads the noise evenly: a slowly decaying moment drops a level on time
 * instead of by luck. For second moments that also holds of 2b to 32b, since int8 rounds them with
 * the lower bits too. */
static fstep_dither dither_for(const fstep_codec *codec, const fstep_slot *slot, size_t moment,
                               size_t at) {
    const uint32_t per_step = moment ? 0x49EC6691u : 0x6A09E667u, per_index = 0x9E3779B9u;
    const size_t index = codec->dtype == FSTEP_INT8 ? at / NOISE_SPAN * FSTEP_BLOCK : at;
    const uint32_t first = (uint32_t)index * per_index + shuffled((uint32_t)slot->step) * per_step;
    return (fstep_dither){first + 0x80000000u, per_index};
}

static void copy_weights(fstep_direction direction, const fstep_slot *slot, size_t begin,
                         size_t count, float *tile) {
    ptrdiff_t strides[FSTEP_MAX_RANK];
    const fstep_tensor parameter = fstep_slot_tensor(slot, strides);
    fstep_copy(direction, &parameter, NULL, sizeof(float), begin, count, tile);
}

void fstep_update_in_place(const fstep_config *config, const fstep_run *run,
                           const fstep_coefficients *c) {
    _Alignas(FSTEP_LINE) float tile[FSTEP_TILE];
    const fstep_slot *slot = run->slot;
    const size_t moments = config->algorithm->moment_count(&slot->group->hyper);
    for (size_t at = run->begin, count; (count = fstep_readable(run, at)) != 0; at += count) {
        fstep_span span = {slot->data + at, fstep_read_gradient(slot, at, count, tile), {NULL}};
        for (size_t m = 0; m < moments; ++m) {
            span.moments[m] = (float *)(void *)slot->state + m * slot->count + at;
        }
        config->algorithm->update[config->backend](c, &span, count);
    }
}

/* Updates `count` weights from `begin` on, whose moments are decoded in `moments`. */
static void update_tile(const fstep_config *config, const fstep_slot *slot, size_t begin,
                        size_t count, float (*moments)[FSTEP_TILE], size_t moment_count,
                        const fstep_coefficients *c) {
    _Alignas(FSTEP_LINE) float weights[STAGE], gradient[STAGE];
    const size_t most = slot->gather_weights || slot->gather_gradient ? STAGE : count;
    for (size_t done = 0; done < count; done += most) {
        const size_t at = begin + done, staged = fstep_min(most, count - done);
        fstep_span span = {
            .weights = slot->gather_weights ? weights : slot->data + at,
            .gradient = fstep_read_gradient(slot, at, staged, gradient),
        };
        for (size_t m = 0; m < moment_count; ++m) {
            span.moments[m] = moments[m] + done;
        }
        if (slot->gather_weights) {
            copy_weights(FSTEP_GATHER, slot, at, staged, weights);
        }
        config->algorithm->update[config->backend](c, &span, staged);
        if (slot->gather_weights) {
            copy_weights(FSTEP_SCATTER, slot, at, staged, weights);
        }
    }
}

void fstep_update_encoded(const fstep_config *config, const fstep_run *run,
                          const fstep_coefficients *c) {
    _Alignas(FSTEP_LINE) float tiles[FSTEP_MAX_MOMENTS][FSTEP_TILE];
    const fstep_slot *slot = run->slot;
    const fstep_codec *codec = config->state;
    const size_t moments = config->algorithm->moment_count(&slot->group->hyper);
    const size_t moment_bytes = fstep_encoded_bytes(codec, slot->count);

    for (size_t at = run->begin; at < run->end; at += FSTEP_TILE) {
        const size_t count = fstep_min(FSTEP_TILE, run->end - at);
        const size_t offset = fstep_encoded_bytes(codec, at);
        for (size_t m = 0; m < moments; ++m) {
            codec->decode[config->backend](slot->state + m * moment_bytes + offset, count, m == 0,
                                           tiles[m]);
        }
        update_tile(config, slot, at, count, tiles, moments, c);
        for (size_t m = 0; m < moments; ++m) {
            codec->encode[config->backend](tiles[m], count, m == 0, dither_for(codec, slot, m, at),
                                           slot->state + m * moment_bytes + offset);
        }
    }
}

#if FSTEP_HAS_AVX || FSTEP_HAS_NEON
/* For the end of a tensor: works on copies, whose last block is filled up with zeros. Those stay
 * zero and change no header, and this is quicker than the scalar backend. */
static void update_padded(fstep_adam_int8_kernel *kernel, const fstep_coefficients *c, bool coupled,
                          const fstep_int8_span *span, size_t count) {
    _Alignas(FSTEP_LINE) float weights[NOISE_SPAN], gradient[NOISE_SPAN];
    uint8_t moments[2][FSTEP_MOMENT_BYTES(NOISE_SPAN, FSTEP_INT8)];
    const size_t whole = count / FSTEP_BLOCK, bytes = (size_t)FSTEP_MOMENT_BYTES(count, FSTEP_INT8);
    for (size_t m = 0; m < 2; ++m) {
        __builtin_memset(moments[m] + whole * (FSTEP_INT8_HEADER + FSTEP_BLOCK) + FSTEP_INT8_HEADER,
                         0, FSTEP_BLOCK);
        __builtin_memcpy(moments[m], span->moments[m], bytes);
    }
    __builtin_memset(weights + whole * FSTEP_BLOCK, 0, FSTEP_BLOCK * sizeof(float));
    __builtin_memset(gradient + whole * FSTEP_BLOCK, 0, FSTEP_BLOCK * sizeof(float));
    __builtin_memcpy(weights, span->weights, count * sizeof(float));
    __builtin_memcpy(gradient, span->gradient, count * sizeof(float));
    const fstep_int8_span padded = {
        weights, gradient, {moments[0], moments[1]}, {span->dither[0], span->dither[1]}};
    kernel(c, coupled, &padded, whole + 1);
    __builtin_memcpy(span->weights, weights, count * sizeof(float));
    for (size_t m = 0; m < 2; ++m) {
        __builtin_memcpy(span->moments[m], moments[m], bytes);
    }
}

/* Gives the usual case to the kernel that decodes, updates and encodes at once. */
void fstep_update_int8(const fstep_config *config, const fstep_run *run,
                       const fstep_coefficients *c) {
    static fstep_adam_int8_kernel *const kernels[] = FSTEP_KERNEL_TABLE(adam_int8);
    fstep_adam_int8_kernel *const kernel = kernels[config->backend];
    const fstep_slot *slot = run->slot;
    const fstep_algorithm_id algorithm = config->algorithm->id;
    if (!kernel || algorithm == FSTEP_SGD || !c->adam.plain || slot->gather_weights ||
        slot->gather_gradient) {
        fstep_update_encoded(config, run, c);
        return;
    }
    const bool coupled = algorithm == FSTEP_ADAM && c->adam.weight_decay != 0;
    for (size_t at = run->begin; at < run->end; at += NOISE_SPAN) {
        const size_t count = fstep_min(NOISE_SPAN, run->end - at);
        uint8_t *first = slot->state + FSTEP_MOMENT_BYTES(at, FSTEP_INT8);
        const fstep_int8_span span = {
            .weights = slot->data + at,
            .gradient = (const float *)slot->gradient->data + at,
            .moments = {first, first + FSTEP_MOMENT_BYTES(slot->count, FSTEP_INT8)},
            .dither = {dither_for(config->state, slot, 0, at),
                       dither_for(config->state, slot, 1, at)},
        };
        if (count % FSTEP_BLOCK) {
            update_padded(kernel, c, coupled, &span, count);
        } else {
            kernel(c, coupled, &span, count / FSTEP_BLOCK);
        }
    }
}
#endif

static bool same_coefficients(const fstep_slot *a, const fstep_slot *b) {
    return a && a->group == b->group && a->step == b->step && a->warm == b->warm;
}

void fstep_update(const fstep_optimizer *optimizer, fstep_share *share) {
    const float clip_factor = optimizer->pending.clip_factor;
    const fstep_slot *derived_for = NULL;
    fstep_coefficients c;
    while (fstep_next_run(share, SIZE_MAX)) {
        const fstep_slot *slot = share->run.slot;
        if (!same_coefficients(derived_for, slot)) {
            c.gradient_scale = slot->group->hyper.maximize ? -clip_factor : clip_factor;
            optimizer->config.algorithm->derive(slot, &c);
            derived_for = slot;
        }
        optimizer->config.state->update_run(&optimizer->config, &share->run, &c);
    }
}
