/* The update pass. Dense float32 data is updated in place; all else passes through stack tiles. */
#include "pass.h"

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

static void update_run(const fstep_config *config, fstep_run run, const fstep_coefficients *c) {
    _Alignas(FSTEP_LINE) struct {
        float weights[FSTEP_TILE], gradient[FSTEP_TILE], moments[FSTEP_MAX_MOMENTS][FSTEP_TILE];
    } tiles;
    const fstep_slot *slot = run.slot;
    const fstep_codec *codec = config->state;
    const size_t moments = config->algorithm->moment_count(&slot->group->hyper);
    const size_t moment_bytes = fstep_encoded_bytes(codec, slot->count);
    const bool encoded = codec->dtype != FSTEP_FLOAT32;
    const size_t most = encoded || slot->gather_gradient ? FSTEP_TILE : run.end - run.begin;

    for (size_t at = run.begin; at < run.end; at += most) {
        const size_t count = fstep_min(most, run.end - at);
        const size_t offset = fstep_encoded_bytes(codec, at);
        fstep_span span = {
            .weights = slot->gather_weights ? tiles.weights : slot->data + at,
            .gradient = fstep_read_gradient(slot, at, count, tiles.gradient),
        };
        if (slot->gather_weights) {
            copy_weights(FSTEP_GATHER, slot, at, count, tiles.weights);
        }
        for (size_t m = 0; m < moments; ++m) {
            void *stored = slot->state + m * moment_bytes + offset;
            span.moments[m] = encoded ? tiles.moments[m] : stored;
            if (encoded) {
                codec->decode[config->backend](stored, count, m == 0, tiles.moments[m]);
            }
        }

        config->algorithm->update[config->backend](c, &span, 0, count);

        for (size_t m = 0; encoded && m < moments; ++m) {
            codec->encode[config->backend](tiles.moments[m], count, m == 0, dither_for(slot, m, at),
                                           slot->state + m * moment_bytes + offset);
        }
        if (slot->gather_weights) {
            copy_weights(FSTEP_SCATTER, slot, at, count, tiles.weights);
        }
    }
}

static bool same_coefficients(const fstep_slot *a, const fstep_slot *b) {
    return a && a->group == b->group && a->step == b->step && a->warm == b->warm;
}

static void update_share(const fstep_optimizer *optimizer, fstep_share *share) {
    const float clip_factor = optimizer->pending.clip_factor;
    const fstep_slot *derived_for = NULL;
    fstep_coefficients c;
    while (fstep_next_run(share)) {
        const fstep_slot *slot = share->run.slot;
        if (!same_coefficients(derived_for, slot)) {
            c.gradient_scale = slot->group->hyper.maximize ? -clip_factor : clip_factor;
            optimizer->config.algorithm->derive(slot, &c);
            derived_for = slot;
        }
        update_run(&optimizer->config, share->run, &c);
    }
}

void fstep_update(const fstep_optimizer *optimizer) { fstep_run_pass(optimizer, update_share); }
