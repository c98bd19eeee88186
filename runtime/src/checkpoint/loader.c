/* The rules by which records fit an optimizer, wherever they come from. */
#include "loader.h"

#include "../optimizer/optimizer.h"

static fstep_status differs(const fstep_loader *load, const char *subject) {
    return fstep_fail(load->error, FSTEP_OTHER_IN_CHECKPOINT, subject);
}

/* ---- Groups -------------------------------------------------------------------------------- */

static FSTEP_NOINLINE fstep_status load_settings(fstep_loader *load, fstep_group *group) {
    fstep_record *record = load->record;
    fstep_hyper *hyper = &record->hyper;
    const fstep_algorithm *algorithm = load->optimizer->config.algorithm;
    /* Where one saved group stands for several, each keeps its own rate. */
    const bool own_rates = load->one_for_all && load->optimizer->groups->next;
    if (!record->has_settings) {
        const double initial_lr = own_rates ? group->hyper.lr : hyper->lr;
        *hyper = group->hyper;
        hyper->lr = initial_lr;
    }
    fstep_error cause;
    if (fstep_check_ranges(algorithm, hyper, &cause) != FSTEP_OK ||
        fstep_check_range(&cause, FSTEP_BAD_RATE, "lr", record->lr) != FSTEP_OK) {
        return fstep_fail(load->error, FSTEP_BAD_SETTING, cause.subject);
    }
    if (hyper->amsgrad != group->hyper.amsgrad) {
        return differs(load, "amsgrad");
    }
    if (load->contents->keep_settings) {
        /* A rate that was set by hand still holds, unless the settings now call for another. */
        record->has_lr &= fstep_scheduled_lr(hyper, record->step) ==
                          fstep_scheduled_lr(&group->hyper, record->step);
        *hyper = group->hyper;
    }
    load->moment_count = algorithm->moment_count(hyper);
    if (load->applying) {
        group->hyper = *hyper;
        group->progress.step = record->step;
        group->progress.lr =
            record->has_lr && !own_rates ? record->lr : fstep_scheduled_lr(hyper, record->step);
    }
    return FSTEP_OK;
}

static fstep_status load_group(fstep_loader *load) {
    load->one_for_all = load->group_count == 1 && !load->record->has_settings;
    do {
        load->group = fstep_next_group(load->optimizer, load->group);
        if (!load->group) {
            return differs(load, "the number of groups");
        }
        FSTEP_TRY(load_settings(load, load->group));
    } while (load->one_for_all && load->group->next);
    return FSTEP_OK;
}

/* ---- Tensors ------------------------------------------------------------------------------- */

/* Points the record at `live`, whose strides must outlast the read. */
static fstep_status aim_at(fstep_loader *load, const fstep_tensor *live) {
    fstep_tensor *stored = &load->record->tensor;
    const bool text = load->record->kind == FSTEP_PROPERTY && live->rank;
    bool same = live->dtype == stored->dtype && live->rank == stored->rank;
    for (size_t axis = 0; same && axis < live->rank; ++axis) {
        same = live->sizes && (text ? stored->sizes[axis] <= live->sizes[axis]
                                    : stored->sizes[axis] == live->sizes[axis]);
    }
    if (!same) {
        return fstep_fail(load->error, FSTEP_OTHER_SHAPE, live->name);
    }
    if (!live->data && fstep_element_count(live)) {
        return fstep_fail(load->error, FSTEP_NULL_ARGUMENT, live->name);
    }
    if (load->applying && live->data) {
        __builtin_memset(live->data, 0, text ? live->sizes[0] : 0);
        stored->data = live->data;
        stored->strides = live->strides;
    }
    return FSTEP_OK;
}

static fstep_status load_state(fstep_loader *load, fstep_slot *slot) {
    fstep_optimizer *optimizer = load->optimizer;
    const fstep_config *config = &optimizer->config;
    fstep_record *record = load->record;
    const char *name = fstep_slot_name(slot);
    if (!load->group || (slot->group != load->group && !load->one_for_all)) {
        return fstep_fail(load->error, FSTEP_OTHER_GROUP, name);
    }
    const size_t in_use = load->one_for_all ? config->algorithm->moment_count(&slot->group->hyper)
                                            : load->moment_count;
    const size_t kept = fstep_moments_kept(in_use);
    if (record->moment_count && record->moment_count != kept) {
        return differs(load, "the number of moments");
    }
    if (record->moment_count && load->summary->state_dtype != config->state->dtype) {
        return differs(load, "state_dtype");
    }
    const bool has_history = record->warm && (in_use || !load->one_for_all);
    const bool stored = record->moment_count && has_history;
    const size_t bytes = fstep_moments_bytes(config, kept, slot->count);
    if (!slot->state && bytes && (stored || (in_use && !config->defer_state))) {
        load->state_bytes = fstep_add(load->state_bytes, bytes);
        if (load->applying) {
            FSTEP_TRY(fstep_arena_check(&optimizer->arena, bytes, load->error));
            slot->state =
                __builtin_memset(fstep_arena_take_moments(&optimizer->arena, bytes), 0, bytes);
        }
    }
    if (load->applying) {
        slot->step = record->step;
        slot->warm = has_history;
        if (stored) {
            fstep_slot_moments(optimizer, slot, record->moments);
        } else if (slot->state) {
            __builtin_memset(slot->state, 0, bytes);
        }
    }
    return FSTEP_OK;
}

static int compare_listed(const fstep_loader *load, size_t index, fstep_tensor *listed) {
    const fstep_record *record = load->record;
    *listed = record->kind == FSTEP_PROPERTY
                  ? fstep_property_tensor(&load->contents->properties[index])
                  : load->contents->frozen[index];
    return fstep_compare_names(record->tensor.name, listed->name);
}

/* Bisects, in the hope that the list is sorted, and then tries every entry. Firmware's lists are
 * short, so it skips the bisection. */
static bool find_listed(const fstep_loader *load, fstep_tensor *found) {
    const size_t count = load->record->kind == FSTEP_PROPERTY ? load->contents->property_count
                                                              : load->contents->frozen_count;
    int order = 1;
    for (size_t low = 0, high = count; !FSTEP_COMPACT && order && low < high;) {
        const size_t middle = low + (high - low) / 2;
        order = compare_listed(load, middle, found);
        low = order > 0 ? middle + 1 : low;
        high = order > 0 ? high : middle;
    }
    for (size_t index = 0; order && index < count; ++index) {
        order = compare_listed(load, index, found);
    }
    return order == 0;
}

static fstep_status load_tensor(fstep_loader *load, ptrdiff_t strides[FSTEP_MAX_RANK]) {
    const fstep_record_kind kind = load->record->kind;
    const char *name = load->record->tensor.name;
    /* For weights alone, it does not matter which of them were being trained. */
    const bool trainable = kind == FSTEP_PARAMETER || (load->weights_only && kind == FSTEP_FROZEN);
    fstep_slot *slot = trainable ? fstep_find_slot(load->optimizer, name) : NULL;
    fstep_tensor live;
    if (slot) {
        if (slot->in_checkpoint) {
            return fstep_refuse_file(load->error, FSTEP_MALFORMED);
        }
        slot->in_checkpoint = true;
        live = fstep_slot_tensor(slot, strides);
        load->name = live.name;
        FSTEP_TRY(aim_at(load, &live));
        return load->weights_only ? FSTEP_OK : load_state(load, slot);
    }
    if ((load->weights_only || !trainable) && find_listed(load, &live)) {
        ++load->filled;
        return aim_at(load, &live);
    }
    return kind == FSTEP_PARAMETER ? fstep_fail(load->error, FSTEP_ONLY_IN_CHECKPOINT, name)
                                   : FSTEP_OK;
}

fstep_status fstep_match_record(fstep_loader *load, ptrdiff_t strides[FSTEP_MAX_RANK]) {
    if (load->record->kind >= FSTEP_PARAMETER) {
        return load_tensor(load, strides);
    }
    return load->record->kind == FSTEP_GROUP && !load->weights_only ? load_group(load) : FSTEP_OK;
}

/* ---- The two walks ------------------------------------------------------------------------- */

/* Also clears each slot's `in_checkpoint`, whatever happens. */
static fstep_status walk_once(fstep_loader *load, fstep_load_walk *walk, void *origin) {
    load->group = NULL;
    fstep_status status = walk(origin, load);
    for (fstep_slot *slot = load->optimizer->slots; slot; slot = slot->next) {
        if (status == FSTEP_OK && !slot->in_checkpoint) {
            status = fstep_fail(load->error, FSTEP_NOT_IN_CHECKPOINT, fstep_slot_name(slot));
        }
        slot->in_checkpoint = false;
    }
    return status;
}

static fstep_status check_all(fstep_loader *load, fstep_load_walk *walk, void *origin) {
    const fstep_optimizer *optimizer = load->optimizer;
    const fstep_algorithm_id algorithm = load->summary->algorithm;
    if (!load->weights_only && !load->group_count && optimizer->groups) {
        return fstep_refuse_file(load->error, FSTEP_NO_STATE_SAVED);
    }
    if (!load->weights_only && algorithm && algorithm != optimizer->config.algorithm->id) {
        return differs(load, "the algorithm");
    }
    FSTEP_TRY(walk_once(load, walk, origin));
    if (!load->weights_only && load->unsound) { /* only now, since damage is the likelier cause */
        return fstep_fail(load->error, FSTEP_BAD_MOMENT, load->unsound);
    }
    if (!load->weights_only && fstep_next_group(optimizer, load->group)) {
        return differs(load, "the number of groups");
    }
    if (load->filled != load->contents->frozen_count + load->contents->property_count) {
        return fstep_fail(load->error, FSTEP_NOT_IN_CHECKPOINT, "a frozen tensor or property");
    }
    return fstep_arena_check(&optimizer->arena, load->state_bytes, load->error);
}

fstep_status fstep_start_load(fstep_loader *load) {
    const fstep_optimizer *optimizer = load->optimizer;
    if (!optimizer || optimizer->pending.mark) { /* a half-loaded optimizer may load again */
        return fstep_check_idle(optimizer, load->error);
    }
    return fstep_check_contents(optimizer, &load->contents, load->error);
}

fstep_status fstep_load_records(fstep_loader *load, fstep_load_walk *walk, void *origin) {
    fstep_optimizer *optimizer = load->optimizer;
    load->weights_only = load->contents->weights_only;
    load->threads = FSTEP_LARGE_CPU ? &optimizer->threads : NULL;
    FSTEP_TRY(check_all(load, walk, origin));

    load->applying = optimizer->torn_weights = true;
    optimizer->torn_state |= !load->weights_only;
    FSTEP_TRY(walk_once(load, walk, origin));
    optimizer->torn_weights = false;
    optimizer->torn_state &= load->weights_only;
    if (!load->weights_only && !load->contents->keep_settings &&
        load->summary->max_grad_norm >= 0) {
        optimizer->config.max_grad_norm = load->summary->max_grad_norm;
    }
    return FSTEP_OK;
}
