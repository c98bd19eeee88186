/* The update pass. Dense float32 data is updated in place; all else passes through stack tiles. */
#include "pass.h"

/* A tile of encoded state must hold a whole block. Weights and gradients can come in less. */
enum {
    STAGE = FSTEP_TILE > FSTEP_BLOCK ? FSTEP_TILE : 8
};

/* Rounding noise is index * a + step * b, modulo 2^32. Fractions of irrational numbers for a and b
 * spread it evenly, so a slowly decaying moment drops a level on time instead of by luck. */
static fstep_dither dither_for(const fstep_slot *slot, size_t moment, size_t index) {
    static const uint32_t per_step[FSTEP_MAX_MOMENTS] = {0x6A09E667u, 0x9E3779B9u, 0x9E3779B9u};
    const uint32_t per_index = 0xC13FA9A9u;
    const uint32_t first = (uint32_t)index * per_index + (uint32_t)slot->step * per_step[moment];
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
    for (size_t done = 0; done < count; done += STAGE) {
        const size_t at = begin + done, staged = fstep_min(STAGE, count - done);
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
            codec->encode[config->backend](tiles[m], count, m == 0, dither_for(slot, m, at),
                                           slot->state + m * moment_bytes + offset);
        }
    }
}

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
