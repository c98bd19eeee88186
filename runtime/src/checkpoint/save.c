/* Gives the writer the records of an optimizer. */
#include "../optimizer/optimizer.h"
#include "writer.h"

typedef struct live_source {
    const fstep_optimizer *optimizer;
    const fstep_contents *contents;
} live_source;

/* No tensor joined a group after the next group began, so one pass over the slots will do. */
static bool slots_follow_groups(const fstep_optimizer *optimizer) {
    const fstep_group *group = optimizer->groups;
    for (const fstep_slot *slot = optimizer->slots; slot && group; slot = slot->next) {
        while (group && group != slot->group) {
            group = group->next;
        }
    }
    return group != NULL;
}

static void describe_group(const fstep_group *group, fstep_record *record) {
    record->tensor.name = "";
    record->step = group->progress.step;
    record->lr = group->progress.lr;
    record->hyper = group->hyper;
    record->has_settings = record->has_lr = true;
}

static void describe_state(const fstep_optimizer *optimizer, const fstep_slot *slot,
                           fstep_record *record) {
    record->step = slot->step;
    record->warm = slot->warm;
    record->moment_count = fstep_slot_moments(optimizer, slot, record->moments);
}

/* One record serves for all, to spare the stack. */
static void put_and_clear(fstep_writer *writer, fstep_record_kind kind, fstep_record *record) {
    record->kind = kind;
    fstep_put_record(writer, record);
    __builtin_memset(record, 0, sizeof *record);
}

static void walk_optimizer(const void *source, fstep_writer *writer) {
    const live_source *live = source;
    const fstep_contents *contents = live->contents;
    const bool in_order = !FSTEP_COMPACT && slots_follow_groups(live->optimizer);
    fstep_record record = {0};
    ptrdiff_t strides[FSTEP_MAX_RANK];
    const fstep_slot *slot = live->optimizer->slots;
    for (const fstep_group *group = live->optimizer->groups; group; group = group->next) {
        if (!contents->weights_only) {
            describe_group(group, &record);
            put_and_clear(writer, FSTEP_GROUP, &record);
        }
        slot = in_order ? slot : live->optimizer->slots;
        for (; slot && (slot->group == group || !in_order); slot = slot->next) {
            if (slot->group == group) {
                record.tensor = fstep_slot_tensor(slot, strides);
                if (!contents->weights_only) {
                    describe_state(live->optimizer, slot, &record);
                }
                put_and_clear(writer, FSTEP_PARAMETER, &record);
            }
        }
    }
    for (size_t width = 8; width; width /= 2) { /* the widest first, which keeps them aligned */
        for (size_t i = 0; i < contents->frozen_count; ++i) {
            if (fstep_dtype_width(contents->frozen[i].dtype) == width) {
                record.tensor = contents->frozen[i];
                put_and_clear(writer, FSTEP_FROZEN, &record);
            }
        }
    }
    for (size_t i = 0; i < contents->property_count; ++i) {
        record.tensor = fstep_property_tensor(&contents->properties[i]);
        put_and_clear(writer, FSTEP_PROPERTY, &record);
    }
}

fstep_status fstep_save_to(const fstep_target *target, const fstep_optimizer *optimizer,
                           const fstep_contents *contents, fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    FSTEP_TRY(fstep_check_contents(optimizer, &contents, error));
    const fstep_config *config = &optimizer->config;
    fstep_summary summary = {config->max_grad_norm, config->algorithm->id, config->state->dtype};
    if (contents->weights_only) {
        summary = (fstep_summary){.max_grad_norm = -1};
    }
    const live_source source = {optimizer, contents};
    return fstep_write(target, &summary, walk_optimizer, &source, error);
}

fstep_status fstep_save(const fstep_optimizer *optimizer, const fstep_contents *contents,
                        const fstep_medium *medium, size_t *size, fstep_error *error) {
    return fstep_save_to(&(fstep_target){medium, size, medium != NULL}, optimizer, contents, error);
}
