/* Lays records out as a checkpoint. */
#include "writer.h"

static fstep_reason record_fault(const fstep_record *record) {
    const fstep_tensor *tensor = &record->tensor;
    const char *name = tensor->name;
    if (!name || fstep_name_length(name) > FSTEP_MAX_NAME ||
        (!name[0] && record->kind != FSTEP_GROUP)) {
        return FSTEP_BAD_NAME;
    }
    if (!fstep_is_utf8(name)) {
        return FSTEP_BAD_TEXT;
    }
    if (tensor->rank > FSTEP_MAX_RANK) {
        return FSTEP_BAD_RANK;
    }
    const bool storable = (!tensor->rank || tensor->sizes) && fstep_is_well_formed(record);
    return storable ? FSTEP_SOUND : FSTEP_NOT_STORABLE;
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
        for (const fstep_field *field = fstep_settings_fields; field->size; ++field) {
            fstep_put(writer, (const uint8_t *)record + field->offset, field->size);
        }
    }
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        fstep_put(writer, &(uint64_t){tensor->sizes[axis]}, sizeof(uint64_t));
    }
    fstep_put(writer, tensor->name, stored.name_length);
}

static bool holds_sound_values(const fstep_writer *writer, const fstep_part *part,
                               fstep_dtype dtype, size_t moment) {
    uint8_t order[FSTEP_MAX_RANK];
    fstep_memory_order(&part->tensor, order);
    if (fstep_is_dense(&part->tensor, order)) {
        return fstep_is_sound(writer->crc_method, dtype, moment, part->tensor.data, part->bytes);
    }
    bool sound = true;
    for (size_t at = 0; sound && at < part->bytes; at += sizeof(float)) {
        uint8_t value[sizeof(float)];
        fstep_copy_part(FSTEP_GATHER, part, at, sizeof value, value);
        sound = fstep_is_sound(writer->crc_method, dtype, moment, value, sizeof value);
    }
    return sound;
}

static FSTEP_NOINLINE fstep_reason value_fault(const fstep_writer *writer,
                                               const fstep_record *record) {
    for (size_t index = record->kind == FSTEP_PARAMETER ? fstep_part_count(record) : 0; index--;) {
        fstep_part part;
        fstep_get_part(record, index, writer->state_dtype, &part);
        /* Weights are float32, and like a first moment may have either sign. */
        const fstep_dtype dtype = index ? writer->state_dtype : FSTEP_FLOAT32;
        if (!holds_sound_values(writer, &part, dtype, index ? index - 1 : 0)) {
            return index ? FSTEP_BAD_MOMENT : FSTEP_BAD_WEIGHT;
        }
    }
    return FSTEP_SOUND;
}

static fstep_reason put_parts(fstep_writer *writer, const fstep_record *record) {
    for (size_t index = 0; index < fstep_part_count(record); ++index) {
        fstep_part part;
        fstep_get_part(record, index, writer->state_dtype, &part);
        const void *data = part.tensor.data;
        if (part.bytes && !data) {
            return FSTEP_NULL_ARGUMENT;
        }
        if (writer->section == FSTEP_SURVEY) {
            writer->tensors_end = fstep_add(writer->tensors_end, part.stored_bytes);
        } else if (fstep_is_row_major(&part)) {
            fstep_put(writer, data, part.bytes);
            fstep_put(writer, "\0\0", part.stored_bytes - part.bytes);
        } else {
            fstep_put_strided(writer, &part);
        }
    }
    return FSTEP_SOUND;
}

static fstep_reason put_section_of(fstep_writer *writer, const fstep_record *record) {
    switch (writer->section) {
    case FSTEP_SURVEY:
        FSTEP_PASS_ON(record_fault(record));
        ++writer->record_count;
        writer->group_count += record->kind == FSTEP_GROUP;
        put_entry(writer, record);
        return put_parts(writer, record);
    case FSTEP_VALUES:
        return value_fault(writer, record);
    case FSTEP_JSON:
        fstep_put_json(writer, record);
        return FSTEP_SOUND;
    case FSTEP_MANIFEST:
        put_entry(writer, record);
        return FSTEP_SOUND;
    default:
        return put_parts(writer, record);
    }
}

void fstep_put_record(fstep_writer *writer, const fstep_record *record) {
    const fstep_reason fault = writer->fault ? FSTEP_SOUND : put_section_of(writer, record);
    if (fault && !writer->fault) {
        writer->fault = fault;
        writer->subject = record->tensor.name;
    }
}

static void put_section(fstep_writer *writer, fstep_section section) {
    writer->section = section;
    writer->walk(writer->source, writer);
}

static void put_json(fstep_writer *writer, size_t manifest_bytes) {
    fstep_open_json(writer, manifest_bytes);
    put_section(writer, FSTEP_JSON);
    fstep_close_json(writer);
}

fstep_status fstep_write(const fstep_target *target, const fstep_summary *summary, fstep_walk *walk,
                         const void *source, fstep_error *error) {
    /* Measure. */
    fstep_writer writer = {.walk = walk,
                           .source = source,
                           .subject = FSTEP_THE_FILE,
                           .state_dtype = summary->state_dtype};
    put_section(&writer, FSTEP_SURVEY);
    const size_t manifest_bytes =
        fstep_round_up(fstep_add(sizeof(fstep_stored_preamble), writer.position), 8);
    const size_t data_bytes = writer.tensors_end;
    writer.position = 0;
    put_json(&writer, manifest_bytes);
    FSTEP_TRY(fstep_refuse_if(error, writer.fault, writer.subject));
    const uint64_t json_bytes = writer.position;
    if (writer.record_count > FSTEP_MAX_RECORDS || json_bytes > FSTEP_MAX_HEADER ||
        manifest_bytes > FSTEP_MAX_HEADER) {
        return fstep_refuse_file(error, FSTEP_CHECKPOINT_TOO_LARGE);
    }
    fstep_stored_checksums checksums;
    const size_t total = fstep_add(data_bytes, sizeof json_bytes + writer.position +
                                                   manifest_bytes + sizeof checksums);
    if (total == SIZE_MAX) {
        return fstep_refuse_file(error, FSTEP_SIZE_OVERFLOW);
    }

    /* A ruined run must not replace a good checkpoint, so this comes before the first write. */
    if (target->check_values) {
        writer.crc_method = fstep_fastest_crc();
        put_section(&writer, FSTEP_VALUES);
        FSTEP_TRY(fstep_refuse_if(error, writer.fault, writer.subject));
    }
    if (target->size) {
        *target->size = total;
    }
    const fstep_medium *medium = target->medium;
    if (target->size && !medium) {
        return FSTEP_OK;
    }
    FSTEP_TRY(fstep_check_medium(medium, true, error));
    const size_t page = fstep_unit(medium->write_size);
    if (total > medium->size / page * page) {
        return fstep_refuse_file(error, FSTEP_MEDIUM_FULL);
    }

    /* Write. */
    writer.medium = medium;
    writer.capacity = medium->buffer_size / page * page;
    writer.position = 0;
    fstep_put(&writer, &json_bytes, sizeof json_bytes);
    put_json(&writer, manifest_bytes);

    /* The earliest version that holds it, so that older firmware can still read what it knows. */
    const bool needs_version_2 =
        summary->algorithm == FSTEP_ADAM || summary->state_dtype == FSTEP_INT8;
    const fstep_stored_preamble preamble = {
        .magic = FSTEP_MAGIC,
        .version = needs_version_2 ? 2 : 1,
        .record_count = (uint32_t)writer.record_count,
        .manifest_bytes = manifest_bytes,
        .data_bytes = data_bytes,
        .max_grad_norm = summary->max_grad_norm,
        .group_count = (uint32_t)writer.group_count,
        .algorithm = (uint8_t)summary->algorithm,
        .state_dtype = (uint8_t)summary->state_dtype,
    };
    fstep_put(&writer, &preamble, sizeof preamble);
    put_section(&writer, FSTEP_MANIFEST);
    fstep_pad(&writer, 0);
    checksums.manifest = fstep_end_crc(&writer);

    put_section(&writer, FSTEP_DATA);
    checksums.data = fstep_end_crc(&writer);

    fstep_put(&writer, &checksums, sizeof checksums);
    fstep_finish(&writer);
    return fstep_refuse_if(error, writer.fault, writer.subject);
}
