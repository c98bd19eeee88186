/* Lays records out as a checkpoint. */
#include "writer.h"

static void check_record(fstep_writer *writer, const fstep_record *record) {
    const fstep_tensor *tensor = &record->tensor;
    const char *name = tensor->name;
    if (!name || fstep_name_length(name) > FSTEP_MAX_NAME ||
        (!name[0] && record->kind != FSTEP_GROUP)) {
        fstep_give_up(writer, FSTEP_BAD_NAME, name);
    } else if (!fstep_is_utf8(name)) {
        fstep_give_up(writer, FSTEP_BAD_TEXT, name);
    } else if (tensor->rank > FSTEP_MAX_RANK) {
        fstep_give_up(writer, FSTEP_BAD_RANK, name);
    } else if ((tensor->rank && !tensor->sizes) || !fstep_is_well_formed(record)) {
        fstep_give_up(writer, FSTEP_NOT_STORABLE, name);
    } else if (++writer->record_count > FSTEP_MAX_RECORDS) {
        fstep_give_up(writer, FSTEP_CHECKPOINT_TOO_LARGE, FSTEP_THE_FILE);
    }
    writer->group_count += record->kind == FSTEP_GROUP;
}

static FSTEP_NOINLINE void put_entry(fstep_writer *writer, const fstep_record *record) {
    const fstep_tensor *tensor = &record->tensor;
    const fstep_stored_record stored = {
        .kind = (uint8_t)record->kind,
        .dtype = (uint8_t)tensor->dtype,
        .rank = (uint8_t)tensor->rank,
        .moment_count = (uint8_t)record->moment_count,
        .warm = record->warm,
        .name_length = (uint16_t)fstep_name_length(tensor->name),
        .step = record->step,
    };
    fstep_put(writer, &stored, sizeof stored);
    if (record->kind == FSTEP_GROUP) {
        const fstep_hyper *hyper = &record->hyper;
        fstep_stored_group group = {
            .lr = record->lr,
            .warmup_steps = hyper->schedule.warmup_steps,
            .total_steps = hyper->schedule.total_steps,
            .schedule = (uint8_t)hyper->schedule.kind,
            .variant = (uint8_t)hyper->variant,
            .correct_bias = hyper->correct_bias,
            .amsgrad = hyper->amsgrad,
            .nesterov = hyper->nesterov,
            .maximize = hyper->maximize,
            .has_settings = record->has_settings,
            .has_lr = record->has_lr,
        };
        __builtin_memcpy(group.numbers, hyper, sizeof group.numbers);
        fstep_put(writer, &group, sizeof group);
    }
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        fstep_put(writer, &(uint64_t){tensor->sizes[axis]}, sizeof(uint64_t));
    }
    fstep_put(writer, tensor->name, stored.name_length);
}

static void put_parts(fstep_writer *writer, const fstep_record *record) {
    for (size_t index = 0; index < fstep_part_count(record); ++index) {
        fstep_part part;
        fstep_get_part(record, index, writer->state_dtype, &part);
        const void *data = part.tensor.data;
        if (part.bytes && !data) {
            fstep_give_up(writer, FSTEP_NULL_ARGUMENT, part.tensor.name);
        } else if (writer->section == FSTEP_SURVEY) {
            writer->tensors_end = fstep_add(writer->tensors_end, part.stored_bytes);
        } else if (index && !fstep_is_sound(writer->kernel, writer->state_dtype, index - 1, data,
                                            part.bytes)) {
            /* What would not load must not take the place of what does. */
            fstep_give_up(writer, FSTEP_BAD_MOMENT, part.tensor.name);
        } else if (fstep_is_row_major(&part)) {
            fstep_put(writer, data, part.bytes);
            fstep_put(writer, "\0\0", part.stored_bytes - part.bytes);
        } else {
            fstep_put_strided(writer, &part);
        }
    }
}

void fstep_put_record(fstep_writer *writer, const fstep_record *record) {
    const fstep_section section = writer->section;
    if (section == FSTEP_SURVEY) {
        check_record(writer, record);
    }
    if (writer->status != FSTEP_OK) {
        return;
    }
    if (section == FSTEP_JSON) {
        fstep_put_json(writer, record);
    }
    if (section == FSTEP_SURVEY || section == FSTEP_MANIFEST) {
        put_entry(writer, record);
    }
    if (section == FSTEP_SURVEY || section == FSTEP_DATA) {
        put_parts(writer, record);
    }
}

static void put_json(fstep_writer *writer, fstep_walk *walk, const void *source,
                     size_t manifest_bytes) {
    writer->section = FSTEP_JSON;
    fstep_open_json(writer, manifest_bytes);
    walk(source, writer);
    fstep_close_json(writer);
}

fstep_status fstep_write(const fstep_summary *summary, fstep_walk *walk, const void *source,
                         const fstep_medium *medium, size_t *size, fstep_error *error) {
    /* Measure. */
    fstep_writer writer = {.error = error, .state_dtype = summary->state_dtype};
    walk(source, &writer);
    const size_t manifest_bytes =
        fstep_round_up(fstep_add(sizeof(fstep_stored_preamble), writer.position), 8);
    const size_t data_bytes = writer.tensors_end;
    writer.position = 0;
    put_json(&writer, walk, source, manifest_bytes);
    FSTEP_TRY(writer.status);
    const uint64_t json_bytes = writer.position;
    if (json_bytes > FSTEP_MAX_HEADER || manifest_bytes > FSTEP_MAX_HEADER) {
        return fstep_fail(error, FSTEP_CHECKPOINT_TOO_LARGE, FSTEP_THE_FILE);
    }
    fstep_stored_checksums checksums;
    const size_t total = fstep_add(data_bytes, sizeof json_bytes + writer.position +
                                                   manifest_bytes + sizeof checksums);
    if (total == SIZE_MAX) {
        return fstep_fail(error, FSTEP_SIZE_OVERFLOW, FSTEP_THE_FILE);
    }
    if (size) {
        *size = total;
    }
    if (!medium) {
        return size ? FSTEP_OK : fstep_fail(error, FSTEP_NULL_ARGUMENT, "medium");
    }
    FSTEP_TRY(fstep_check_medium(medium, true, error));
    if (total > medium->size - medium->size % fstep_unit(medium->write_size)) {
        return fstep_fail(error, FSTEP_MEDIUM_FULL, FSTEP_THE_FILE);
    }

    /* Write. */
    writer.medium = medium;
    writer.capacity = medium->buffer_size - medium->buffer_size % fstep_unit(medium->write_size);
    writer.position = 0;
    writer.kernel = fstep_fastest_kernel();
    fstep_put(&writer, &json_bytes, sizeof json_bytes);
    put_json(&writer, walk, source, manifest_bytes);

    const fstep_stored_preamble preamble = {
        .magic = FSTEP_MAGIC,
        .version = FSTEP_FORMAT_VERSION,
        .record_count = writer.record_count,
        .manifest_bytes = manifest_bytes,
        .data_bytes = data_bytes,
        .max_grad_norm = summary->max_grad_norm,
        .group_count = writer.group_count,
        .algorithm = (uint8_t)summary->algorithm,
        .state_dtype = (uint8_t)summary->state_dtype,
    };
    fstep_put(&writer, &preamble, sizeof preamble);
    writer.section = FSTEP_MANIFEST;
    walk(source, &writer);
    fstep_pad(&writer, 0, 8);
    checksums.manifest = fstep_end_crc(&writer);

    writer.section = FSTEP_DATA;
    walk(source, &writer);
    checksums.data = fstep_end_crc(&writer);

    fstep_put(&writer, &checksums, sizeof checksums);
    fstep_finish(&writer);
    return writer.status;
}
