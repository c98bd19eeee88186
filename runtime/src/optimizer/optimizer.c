/* Planning, creating and growing an optimizer. */
#include "optimizer.h"

static fstep_status check_norm(double max_grad_norm, fstep_error *error) {
    return fstep_check_range(error, FSTEP_BAD_NORM, "max_grad_norm", max_grad_norm);
}

/* A draft is an optimizer that is not yet in an arena. It starts out zeroed. */
static fstep_status configure(fstep_optimizer *draft, const fstep_config *config,
                              fstep_error *error) {
    if (!config || !config->algorithm) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "algorithm");
    }
    draft->config = *config;
    draft->config.state = config->state ? config->state : fstep_float32_state();
    return check_norm(config->max_grad_norm, error);
}

static bool owns(const fstep_optimizer *optimizer, const fstep_group *group) {
    return (uintptr_t)group - (uintptr_t)optimizer->arena.buffer < optimizer->arena.size;
}

/* Checks all that can be known before the arena is written, and adds what the groups need to
 * `layout`. Both the size query, which has no arena, and the real allocation go through here. */
static fstep_status lay_out(const fstep_optimizer *optimizer, const fstep_group_spec *spec,
                            size_t count, fstep_layout *layout, fstep_error *error) {
    const fstep_config *config = &optimizer->config;
    const bool placed = optimizer->arena.buffer;
    for (size_t room = FSTEP_MAX_TENSORS - optimizer->slot_count; count--; ++spec) {
        if (!spec || (spec->count && !spec->tensors)) {
            return fstep_fail(error, FSTEP_NULL_ARGUMENT, "groups");
        }
        if (spec->count > room) {
            return fstep_fail(error, FSTEP_TOO_MANY_TENSORS, NULL);
        }
        room -= spec->count;
        const fstep_hyper *hyper = &spec->hyper;
        if (!spec->join) {
            FSTEP_TRY(fstep_check_ranges(config->algorithm, hyper, error));
            FSTEP_TRY(fstep_check_decay(config->algorithm, hyper, hyper->lr, error));
            layout->fixed = fstep_add(layout->fixed, FSTEP_GROUP_BYTES);
        } else if (!placed || owns(optimizer, spec->join)) {
            hyper = &spec->join->hyper;
        } else {
            return fstep_fail(error, FSTEP_BAD_CHOICE, "join");
        }
        for (size_t t = 0; t < spec->count; ++t) {
            const fstep_tensor *tensor = &spec->tensors[t];
            fstep_reason fault = fstep_shape_fault(tensor);
            if (!fault && placed) {
                fault = fstep_placement_fault(optimizer, tensor);
            }
            if (fault) {
                return fstep_fail(error, fault, tensor->name);
            }
            layout->metadata += fstep_slot_bytes(tensor); /* under 2^31 in all, by the limits */
            const size_t state = fstep_state_bytes(config, hyper, fstep_element_count(tensor));
            layout->state = fstep_add(layout->state, state);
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
    fstep_optimizer draft = {0};
    fstep_layout planned = {.fixed = FSTEP_FIXED_BYTES(0)};
    FSTEP_TRY(configure(&draft, config, error));
    FSTEP_TRY(lay_out(&draft, groups, count, &planned, error));
    *layout = planned;
    return FSTEP_OK;
}

static fstep_status check_room(const fstep_optimizer *optimizer, const fstep_group_spec *groups,
                               size_t count, size_t extra_bytes, fstep_error *error) {
    fstep_layout layout = {.fixed = extra_bytes};
    FSTEP_TRY(lay_out(optimizer, groups, count, &layout, error));
    const size_t deferred = optimizer->config.defer_state ? layout.state : 0;
    return fstep_arena_check(&optimizer->arena, layout.total - deferred, error);
}

static fstep_group *append_group(fstep_optimizer *optimizer, const fstep_hyper *hyper) {
    fstep_group *group = fstep_arena_take_record(&optimizer->arena, FSTEP_GROUP_BYTES);
    group->hyper = *hyper;
    group->progress.lr = fstep_scheduled_lr(hyper, 0);
    *optimizer->groups_end = group;
    optimizer->groups_end = &group->next;
    return group;
}

static fstep_status register_groups(fstep_optimizer *optimizer, const fstep_group_spec *spec,
                                    size_t count, fstep_error *error) {
    fstep_slot **added = optimizer->slots_end;
    for (; count--; ++spec) {
        fstep_group *group = spec->join ? spec->join : append_group(optimizer, &spec->hyper);
        for (size_t t = 0; t < spec->count; ++t) {
            FSTEP_TRY(fstep_register(optimizer, group, &spec->tensors[t], error));
        }
    }
    return optimizer->config.defer_state ? FSTEP_OK : fstep_allocate_from(optimizer, *added, error);
}

/* New tensors can clash with each other, which shows only once they are in the index. */
static fstep_status register_or_undo(fstep_optimizer *optimizer, const fstep_group_spec *groups,
                                     size_t count, fstep_error *error) {
    const fstep_mark mark = fstep_get_mark(optimizer);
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
    fstep_optimizer draft = {0};
    FSTEP_TRY(configure(&draft, config, error));
    if (!fstep_backend_usable(config->backend)) {
        return fstep_fail(error, FSTEP_BAD_BACKEND, "backend");
    }
    draft.config.backend = fstep_choose_backend(config->backend);
    fstep_arena_init(&draft.arena, arena, size);
    FSTEP_TRY(check_room(&draft, groups, count, FSTEP_HANDLE_BYTES, error));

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
    FSTEP_TRY(check_room(optimizer, groups, count, 0, error));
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

size_t fstep_used_bytes(const fstep_optimizer *optimizer) {
    return fstep_arena_used(&optimizer->arena);
}
