/* Adds up the gradients of several batches, for one step with their mean. */
#include "optimizer.h"

enum {
    RUN = FSTEP_COMPACT ? 1 : 16 /* compilers turn a loop of constant length into vectors */
};

FSTEP_NO_HELIUM static void add(float *restrict to, const float *restrict from, size_t count) {
    for (; count >= RUN; count -= RUN, to += RUN, from += RUN) {
        for (size_t i = 0; i < RUN; ++i) {
            to[i] += from[i];
        }
    }
    while (count--) {
        *to++ += *from++;
    }
}

static void add_gradient(float *to, const fstep_slot *slot) {
    const uint8_t *order = fstep_slot_order(slot);
    if (fstep_is_dense(slot->gradient, order)) {
        add(to, slot->gradient->data, slot->count);
        return;
    }
    float tile[FSTEP_TILE];
    for (size_t begin = 0; begin < slot->count; begin += FSTEP_TILE) {
        const size_t count = fstep_min(FSTEP_TILE, slot->count - begin);
        fstep_copy(FSTEP_GATHER, slot->gradient, order, sizeof(float), begin, count, tile);
        add(to + begin, tile, count);
    }
}

/* Adding a number to -0 gives that very number, whereas 0 + -0 is 0. */
static void start(float *values, size_t count) {
    for (; count >= RUN; count -= RUN, values += RUN) {
        for (size_t i = 0; i < RUN; ++i) {
            values[i] = -0.0f;
        }
    }
    while (count--) {
        *values++ = -0.0f;
    }
}

static fstep_status add_attached(const fstep_optimizer *optimizer, fstep_sum *sum,
                                 fstep_error *error) {
    size_t at = 0;
    for (const fstep_slot *slot = optimizer->slots; slot; slot = slot->next) {
        at = fstep_add(at, slot->count);
        if (slot->gradient && at > sum->count) {
            return fstep_fail(error, FSTEP_OUTSIDE_SUM, fstep_slot_name(slot));
        }
    }
    start(sum->values, sum->batches++ ? 0 : sum->count);
    at = 0;
    for (const fstep_slot *slot = optimizer->slots; slot; at += slot->count, slot = slot->next) {
        if (slot->gradient) {
            add_gradient(sum->values + at, slot);
        }
    }
    return FSTEP_OK;
}

fstep_status fstep_add_to_sum(fstep_optimizer *optimizer, fstep_sum *sum,
                              const fstep_tensor *gradients, size_t count, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    if (!sum || !sum->values) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "sum");
    }
    optimizer->pending.mark = optimizer->arena.low; /* so that the abort lets the gradients go */
    fstep_status status = fstep_attach_gradients(optimizer, gradients, count, error);
    if (status == FSTEP_OK) {
        status = add_attached(optimizer, sum, error);
    }
    fstep_abort(optimizer);
    return status;
}

FSTEP_NO_HELIUM void fstep_take_mean(fstep_sum *sum) {
    const float batches = (float)sum->batches;
    float *values = sum->values;
    size_t count = sum->batches ? sum->count : 0;
    for (; count >= RUN; count -= RUN, values += RUN) {
        for (size_t i = 0; i < RUN; ++i) {
            values[i] /= batches;
        }
    }
    while (count--) {
        *values++ /= batches;
    }
    sum->batches = 0;
}
