/* The optimizer's own record of each parameter. */
#include "optimizer.h"

size_t fstep_slot_bytes(const fstep_tensor *parameter) {
    const size_t axes = parameter->rank * (sizeof(size_t) + sizeof(uint8_t));
    const size_t name = fstep_name_length(parameter->name) + 1;
    return fstep_round_up(FSTEP_SLOT_BYTES + axes + name, FSTEP_RECORD_ALIGN);
}

/* The tensor's memory is addressable, and clear of all that a step writes. */
fstep_reason fstep_placement_fault(const fstep_optimizer *optimizer, const fstep_tensor *tensor) {
    fstep_extent extent;
    FSTEP_PASS_ON(fstep_memory_fault(tensor, &extent));
    const uintptr_t arena = (uintptr_t)optimizer->arena.buffer;
    const bool lent = extent.low >= optimizer->sums.low && extent.high <= optimizer->sums.high;
    if (!lent && extent.high > arena && extent.low < arena + optimizer->arena.size) {
        return FSTEP_OVERLAPS_ARENA;
    }
    return fstep_find_overlap(optimizer, extent) ? FSTEP_OVERLAPS_PARAMETER : FSTEP_SOUND;
}

/* The tensor has the slot's dtype and shape. */
fstep_reason fstep_likeness_fault(const fstep_slot *slot, const fstep_tensor *tensor) {
    if (tensor->dtype != FSTEP_FLOAT32) {
        return FSTEP_BAD_DTYPE;
    }
    if (tensor->rank != slot->rank) {
        return FSTEP_SHAPE_MISMATCH;
    }
    for (size_t axis = 0; axis < slot->rank; ++axis) {
        if (!tensor->sizes || tensor->sizes[axis] != slot->sizes[axis]) {
            return FSTEP_SHAPE_MISMATCH;
        }
    }
    return FSTEP_SOUND;
}

static fstep_reason newcomer_fault(const fstep_optimizer *optimizer, const fstep_tensor *parameter,
                                   const uint8_t *order) {
    if (!fstep_is_dense(parameter, order)) {
        return FSTEP_NOT_DENSE;
    }
    return fstep_find_slot(optimizer, parameter->name)
               ? FSTEP_DUPLICATE_NAME
               : fstep_placement_fault(optimizer, parameter);
}

/* The caller has checked the shape, and that there is room. */
fstep_status fstep_register(fstep_optimizer *optimizer, fstep_group *group,
                            const fstep_tensor *parameter, fstep_error *error) {
    uint8_t order[FSTEP_MAX_RANK];
    fstep_memory_order(parameter, order);
    const fstep_reason fault = newcomer_fault(optimizer, parameter, order);
    if (fault) {
        return fstep_fail(error, fault, parameter->name);
    }

    const size_t rank = parameter->rank;
    fstep_slot *slot = fstep_arena_take_record(&optimizer->arena, fstep_slot_bytes(parameter));
    slot->group = group;
    slot->data = parameter->data;
    slot->count = fstep_element_count(parameter);
    slot->rank = (uint8_t)rank;
    /* Encoded state is row-major, so that its blocks and rounding do not depend on the layout. */
    slot->gather_weights =
        optimizer->config.state->dtype != FSTEP_FLOAT32 && !fstep_is_dense(parameter, NULL);
    uint8_t *tail = (uint8_t *)(slot->sizes + rank);
    for (size_t axis = 0; axis < rank; ++axis) {
        slot->sizes[axis] = parameter->sizes[axis];
        tail[axis] = order[axis];
    }
    __builtin_memcpy(tail + rank, parameter->name, fstep_name_length(parameter->name));

    fstep_index_insert(optimizer, FSTEP_BY_NAME, slot);
    fstep_index_insert(optimizer, FSTEP_BY_ADDRESS, slot);
    *optimizer->slots_end = slot;
    optimizer->slots_end = &slot->next;
    ++optimizer->slot_count;
    return FSTEP_OK;
}

fstep_status fstep_move_parameter(fstep_optimizer *optimizer, const fstep_tensor *parameter,
                                  fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    if (!parameter || !parameter->name) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "parameter");
    }
    fstep_slot *slot = fstep_find_slot(optimizer, parameter->name);
    if (!slot) {
        return fstep_fail(error, FSTEP_UNKNOWN_NAME, parameter->name);
    }
    FSTEP_TRY(fstep_refuse_if(error, fstep_likeness_fault(slot, parameter), parameter->name));
    if (!fstep_is_dense(parameter, fstep_slot_order(slot))) {
        return fstep_fail(error, FSTEP_LAYOUT_MISMATCH, parameter->name);
    }
    fstep_index_remove(optimizer, FSTEP_BY_ADDRESS, slot);
    const fstep_reason fault = fstep_placement_fault(optimizer, parameter);
    if (!fault) {
        slot->data = parameter->data;
    }
    fstep_index_insert(optimizer, FSTEP_BY_ADDRESS, slot);
    return fstep_refuse_if(error, fault, parameter->name);
}

fstep_slot *fstep_next_slot(const fstep_optimizer *optimizer, const fstep_slot *previous) {
    return previous ? previous->next : optimizer->slots;
}

void fstep_inspect_slot(const fstep_optimizer *optimizer, const fstep_slot *slot,
                        fstep_slot_info *info) {
    *info = (fstep_slot_info){
        .name = fstep_slot_name(slot),
        .data = slot->data,
        .rank = slot->rank,
        .sizes = slot->sizes,
        .count = slot->count,
        .group = slot->group,
        .step = slot->step,
        .warm = slot->warm,
        .moment_bytes = fstep_encoded_bytes(optimizer->config.state, slot->count),
    };
    fstep_slot_tensor(slot, info->strides);
    info->moment_count = fstep_slot_moments(optimizer, slot, info->moments);
}

fstep_status fstep_set_slot_history(fstep_optimizer *optimizer, fstep_slot *slot, uint64_t step,
                                    bool warm, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    if (!slot) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "slot");
    }
    slot->step = step;
    slot->warm = warm;
    return FSTEP_OK;
}
