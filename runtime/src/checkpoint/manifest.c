/* Reads the manifest, a record at a time. */
#include "reader.h"

static fstep_reason take(fstep_reader *reader, void *to, size_t size) {
    return fstep_take(reader, &reader->manifest, to, size);
}

static fstep_reason take_settings(fstep_reader *reader) {
    for (const fstep_field *field = fstep_settings_fields; field->size; ++field) {
        uint8_t *bytes = (uint8_t *)&reader->record + field->offset;
        const fstep_reason fault = take(reader, bytes, field->size);
        if (field->is_bool) { /* even after a fault, since no other value may be left in one */
            *bytes = *bytes != 0;
        }
        FSTEP_PASS_ON(fault);
    }
    return FSTEP_SOUND;
}

static fstep_reason take_name(fstep_reader *reader, size_t length) {
    char *name = reader->medium->buffer;
    if (length > FSTEP_MAX_NAME || (!length && reader->record.kind != FSTEP_GROUP)) {
        return FSTEP_MALFORMED;
    }
    if (length >= reader->medium->buffer_size) {
        return FSTEP_BAD_MEDIUM;
    }
    FSTEP_PASS_ON(take(reader, name, length));
    name[length] = 0;
    reader->record.tensor.name = name;
    return fstep_name_length(name) == length ? FSTEP_SOUND : FSTEP_MALFORMED;
}

/* Finds the record's parts, and moves the data cursor past them. */
static fstep_reason place_parts(fstep_reader *reader) {
    for (size_t index = 0; index < fstep_part_count(&reader->record); ++index) {
        fstep_part part;
        fstep_get_part(&reader->record, index, reader->summary.state_dtype, &part);
        if (part.stored_bytes > reader->data.end - reader->data.at) {
            return FSTEP_MALFORMED;
        }
        reader->offsets[index] = reader->data.at;
        reader->data.at += part.stored_bytes;
    }
    return FSTEP_SOUND;
}

fstep_reason fstep_take_record(fstep_reader *reader) {
    fstep_record *record = __builtin_memset(&reader->record, 0, sizeof reader->record);
    if (!reader->records_left) {
        return reader->data.at == reader->data.end ? FSTEP_SOUND : FSTEP_MALFORMED;
    }
    --reader->records_left;
    fstep_stored_record stored;
    FSTEP_PASS_ON(take(reader, &stored, sizeof stored));
    if (stored.rank > FSTEP_MAX_RANK) {
        return FSTEP_MALFORMED;
    }
    record->kind = stored.kind;
    record->tensor.dtype = stored.dtype;
    record->tensor.rank = stored.rank;
    record->tensor.sizes = reader->sizes;
    record->step = stored.step;
    record->moment_count = stored.moment_count;
    record->warm = stored.warm;
    if (record->kind == FSTEP_GROUP) {
        FSTEP_PASS_ON(take_settings(reader));
    }
    for (size_t axis = 0; axis < stored.rank; ++axis) {
        uint64_t size;
        FSTEP_PASS_ON(take(reader, &size, sizeof size));
        reader->sizes[axis] = fstep_narrow(size);
    }
    FSTEP_PASS_ON(take_name(reader, stored.name_length));
    return fstep_is_well_formed(record) ? place_parts(reader) : FSTEP_MALFORMED;
}

fstep_status fstep_next_record(fstep_reader *reader, fstep_error *error) {
    return fstep_refuse_file(error, fstep_take_record(reader));
}
