/* Taking back what an optimizer has added. Records grow down the arena, and moments up. */
#include "optimizer.h"

static bool is_below(const void *first, const void *second) {
    return (uintptr_t)first < (uintptr_t)second;
}

fstep_mark fstep_get_mark(const fstep_optimizer *optimizer) {
    unsigned char *before_step = optimizer->pending.mark; /* what lies past it may yet be aborted */
    return (fstep_mark){before_step ? before_step : optimizer->arena.low, optimizer->arena.high};
}

void fstep_truncate(fstep_optimizer *optimizer, fstep_group **groups_end, fstep_slot **slots_end,
                    fstep_mark mark) {
    for (fstep_slot *slot = *slots_end; slot; slot = slot->next) {
        fstep_index_remove(optimizer, FSTEP_BY_NAME, slot);
        fstep_index_remove(optimizer, FSTEP_BY_ADDRESS, slot);
        --optimizer->slot_count;
    }
    *(optimizer->groups_end = groups_end) = NULL;
    *(optimizer->slots_end = slots_end) = NULL;
    fstep_arena *arena = &optimizer->arena;
    fstep_clear_state_since(optimizer, mark.low); /* leave no trace at either end */
    __builtin_memset(arena->high, 0, (size_t)(mark.high - arena->high));
    arena->low = mark.low;
    arena->high = mark.high;
}

fstep_status fstep_rewind(fstep_optimizer *optimizer, fstep_mark mark, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    const fstep_arena *arena = &optimizer->arena;
    if (is_below(mark.low, arena->buffer) || is_below(arena->low, mark.low) ||
        is_below(mark.high, arena->high) || is_below(optimizer, mark.high)) {
        return fstep_fail(error, FSTEP_BAD_CHOICE, "mark");
    }
    fstep_group **groups_end = &optimizer->groups;
    while (!is_below(*groups_end, mark.high)) { /* NULL is below */
        groups_end = &(*groups_end)->next;
    }
    fstep_slot **slots_end = &optimizer->slots;
    for (fstep_slot *slot; !is_below(slot = *slots_end, mark.high); slots_end = &slot->next) {
        if (!is_below(slot->state, mark.low)) {
            slot->state = NULL;
            slot->step = slot->warm ? 0 : slot->step;
            slot->warm = false;
        }
    }
    if (optimizer->sums.low >= (uintptr_t)mark.low) {
        optimizer->sums = (fstep_extent){0};
    }
    fstep_truncate(optimizer, groups_end, slots_end, mark);
    return FSTEP_OK;
}
