/* Reserve: moments come from the arena, for all the tensors that need them or for none. */
#include "optimizer.h"

static size_t missing_bytes(const fstep_optimizer *optimizer, const fstep_slot *slot) {
    const bool left_out = optimizer->pending.mark && !slot->gradient;
    if (slot->state || left_out) {
        return 0;
    }
    return fstep_state_bytes(&optimizer->config, &slot->group->hyper, slot->count);
}

static size_t all_missing_bytes(const fstep_optimizer *optimizer, const fstep_slot *first) {
    size_t bytes = 0;
    for (const fstep_slot *slot = first; slot; slot = slot->next) {
        bytes = fstep_add(bytes, missing_bytes(optimizer, slot));
    }
    return bytes;
}

size_t fstep_deferred_bytes(const fstep_optimizer *optimizer) {
    return all_missing_bytes(optimizer, optimizer->slots);
}

fstep_status fstep_reserve_state(fstep_optimizer *optimizer, fstep_slot *first,
                                 fstep_error *error) {
    size_t remaining = all_missing_bytes(optimizer, first);
    FSTEP_TRY(fstep_arena_check(&optimizer->arena, remaining, error));
    for (fstep_slot *slot = first; remaining; slot = slot->next) {
        const size_t bytes = missing_bytes(optimizer, slot);
        if (bytes) {
            slot->state = fstep_arena_take_moments(&optimizer->arena, bytes);
            remaining -= bytes;
        }
    }
    return FSTEP_OK;
}

/* Zero bytes are zero moments in every format. */
void fstep_clear_state_since(const fstep_optimizer *optimizer, unsigned char *mark) {
    __builtin_memset(mark, 0, (size_t)(optimizer->arena.low - mark));
}

fstep_status fstep_allocate_from(fstep_optimizer *optimizer, fstep_slot *first,
                                 fstep_error *error) {
    unsigned char *mark = optimizer->arena.low;
    const fstep_status status = fstep_reserve_state(optimizer, first, error);
    fstep_clear_state_since(optimizer, mark);
    return status;
}

fstep_status fstep_reserve_sums(fstep_optimizer *optimizer, size_t count, float **sums,
                                fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    if (!sums) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "sums");
    }
    const size_t bytes = fstep_round_up(fstep_mul(count, sizeof(float)), FSTEP_LINE);
    if (bytes > optimizer->sums.high - optimizer->sums.low) {
        FSTEP_TRY(fstep_arena_check(&optimizer->arena, bytes, error));
        const uintptr_t low = (uintptr_t)fstep_arena_take_moments(&optimizer->arena, bytes);
        optimizer->sums = (fstep_extent){low, low + bytes};
    }
    *sums = (float *)optimizer->sums.low;
    return FSTEP_OK;
}

fstep_status fstep_allocate_state(fstep_optimizer *optimizer, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    return fstep_allocate_from(optimizer, optimizer->slots, error);
}
