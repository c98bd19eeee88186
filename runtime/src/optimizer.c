/* Planning, creating and growing an optimizer. */
#include "optimizer.h"

fstep_status fstep_check_idle(const fstep_optimizer *optimizer, fstep_error *error) {
    if (!optimizer) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "optimizer");
    }
    if (optimizer->pending.mark.low) {
        return fstep_fail(error, FSTEP_STEP_PENDING, NULL);
    }
    if (optimizer->torn_weights || optimizer->torn_state) {
        return fstep_fail(error, FSTEP_HALF_LOADED, NULL);
    }
    return FSTEP_OK;
}

static fstep_status check_norm(double max_grad_norm, fstep_error *error) {
    return fstep_check_range(error, FSTEP_BAD_NORM, "max_grad_norm", max_grad_norm);
}

static fstep_status resolve(const fstep_config *given, fstep_config *config, fstep_error *error) {
    if (!given || !given->algorithm) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "algorithm");
    }
    *config = *given;
    config->state = given->state ? given->state : fstep_float32_state();
    return check_norm(given->max_grad_norm, error);
}

/* Checks names, shapes and settings, and adds what the groups need to `layout`. Both the size
 * query and the real allocation go through here. */
static fstep_status lay_out(const fstep_config *config, size_t tensors,
                            const fstep_group_spec *groups, size_t count, fstep_layout *layout,
                            fstep_error *error) {
    for (size_t g = 0; g < count; ++g) {
        if (!groups || (groups[g].count && !groups[g].tensors)) {
            return fstep_fail(error, FSTEP_NULL_ARGUMENT, "groups");
        }
        const fstep_group_spec *spec = &groups[g];
        const fstep_hyper *hyper = spec->join ? &spec->join->hyper : &spec->hyper;
        FSTEP_TRY(fstep_check_hyper(config->algorithm, hyper, error));
        tensors = fstep_add(tensors, spec->count);
        if (tensors > FSTEP_MAX_TENSORS) {
            return fstep_fail(error, FSTEP_TOO_MANY_TENSORS, NULL);
        }
        layout->fixed = fstep_add(layout->fixed, spec->join ? 0 : FSTEP_GROUP_BYTES);
        for (size_t t = 0; t < spec->count; ++t) {
            const fstep_tensor *tensor = &spec->tensors[t];
            FSTEP_TRY(fstep_check_shape(tensor, error));
            const size_t state = fstep_state_bytes(config, hyper, fstep_element_count(tensor));
            layout->state = fstep_add(layout->state, state);
            layout->metadata = fstep_add(layout->metadata, fstep_slot_bytes(tensor));
        }
    }
    layout->total = fstep_add(fstep_add(layout->fixed, layout->metadata), layout->state);
    return layout->total < SIZE_MAX ? FSTEP_OK
                                    : fstep_fail(error, FSTEP_SIZE_OVERFLOW, "the arena");
}

fstep_status fstep_plan(const fstep_config *config, const fstep_group_spec *groups, size_t count,
                        fstep_layout *layout, fstep_error *error) {
    if (!layout) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "layout");
    }
    fstep_config resolved;
    fstep_layout planned = {.fixed = FSTEP_FIXED_BYTES(0)};
    FSTEP_TRY(resolve(config, &resolved, error));
    FSTEP_TRY(lay_out(&resolved, 0, groups, count, &planned, error));
    *layout = planned;
    return FSTEP_OK;
}

static bool owns(const fstep_optimizer *optimizer, const fstep_group *group) {
    return (uintptr_t)group - (uintptr_t)optimizer->arena.buffer < optimizer->arena.size;
}

/* Everything that can be known before the arena is written. */
static fstep_status check_groups(const fstep_optimizer *optimizer, const fstep_group_spec *groups,
                                 size_t count, size_t extra_bytes, fstep_error *error) {
    fstep_layout layout = {.fixed = extra_bytes};
    FSTEP_TRY(lay_out(&optimizer->config, optimizer->slot_count, groups, count, &layout, error));
    for (size_t g = 0; g < count; ++g) {
        if (groups[g].join && !owns(optimizer, groups[g].join)) {
            return fstep_fail(error, FSTEP_BAD_CHOICE, "join");
        }
        for (size_t t = 0; t < groups[g].count; ++t) {
            FSTEP_TRY(fstep_check_placement(optimizer, &groups[g].tensors[t], error));
        }
    }
    const size_t deferred = optimizer->config.defer_state ? layout.state : 0;
    return fstep_arena_check(&optimizer->arena, layout.total - deferred, error);
}

static fstep_group *append_group(fstep_optimizer *optimizer, const fstep_hyper *hyper) {
    fstep_group *group = fstep_arena_take_record(&optimizer->arena, FSTEP_GROUP_BYTES);
    group->hyper = *hyper;
    group->progress = (fstep_progress){.lr = fstep_scheduled_lr(hyper, 0)};
    group->next = NULL;
    *optimizer->groups_end = group;
    optimizer->groups_end = &group->next;
    return group;
}

static fstep_status register_groups(fstep_optimizer *optimizer, const fstep_group_spec *groups,
                                    size_t count, fstep_error *error) {
    fstep_slot **added = optimizer->slots_end;
    for (size_t g = 0; g < count; ++g) {
        const fstep_group_spec *spec = &groups[g];
        fstep_group *group = spec->join ? spec->join : append_group(optimizer, &spec->hyper);
        for (size_t t = 0; t < spec->count; ++t) {
            FSTEP_TRY(fstep_register(optimizer, group, &spec->tensors[t], error));
        }
    }
    const fstep_mark mark = optimizer->arena.free;
    FSTEP_TRY(fstep_reserve_state(optimizer, optimizer->config.defer_state ? NULL : *added, error));
    fstep_clear_state_since(optimizer, mark);
    return FSTEP_OK;
}

/* New tensors can clash with each other, which shows only once they are in the index. */
static fstep_status register_or_undo(fstep_optimizer *optimizer, const fstep_group_spec *groups,
                                     size_t count, fstep_error *error) {
    const fstep_mark mark = optimizer->arena.free;
    fstep_group **groups_end = optimizer->groups_end;
    fstep_slot **slots_end = optimizer->slots_end;
    const fstep_status status = register_groups(optimizer, groups, count, error);
    if (status != FSTEP_OK) {
        fstep_truncate(optimizer, groups_end, slots_end, mark);
    }
    return status;
}

fstep_status fstep_create(const fstep_config *config, const fstep_group_spec *groups, size_t count,
                          void *arena, size_t size, fstep_optimizer **optimizer,
                          fstep_error *error) {
    if (!optimizer || (!arena && size)) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, optimizer ? "arena" : "optimizer");
    }
    fstep_optimizer draft = {.arena = fstep_arena_over(arena, size)};
    FSTEP_TRY(resolve(config, &draft.config, error));
    if (!fstep_backend_usable(config->backend)) {
        return fstep_fail(error, FSTEP_BAD_BACKEND, "backend");
    }
    draft.config.backend = fstep_choose_backend(config->backend);
    FSTEP_TRY(check_groups(&draft, groups, count, FSTEP_HANDLE_BYTES, error));

    fstep_optimizer *created = fstep_arena_take_record(&draft.arena, FSTEP_HANDLE_BYTES);
    *created = draft;
    created->groups_end = &created->groups;
    created->slots_end = &created->slots;
    FSTEP_TRY(register_groups(created, groups, count, error));
    *optimizer = created;
    return FSTEP_OK;
}

fstep_status fstep_add_groups(fstep_optimizer *optimizer, const fstep_group_spec *groups,
                              size_t count, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    FSTEP_TRY(check_groups(optimizer, groups, count, 0, error));
    return register_or_undo(optimizer, groups, count, error);
}

const fstep_config *fstep_get_config(const fstep_optimizer *optimizer) {
    return &optimizer->config;
}

fstep_status fstep_set_max_grad_norm(fstep_optimizer *optimizer, double max_grad_norm,
                                     fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    FSTEP_TRY(check_norm(max_grad_norm, error));
    optimizer->config.max_grad_norm = max_grad_norm;
    return FSTEP_OK;
}

size_t fstep_used_bytes(const fstep_optimizer *optimizer) { return optimizer->arena.used; }
