/* Opens a checkpoint, and reads its manifest. */
#include "reader.h"

static fstep_status read_at(const fstep_medium *medium, size_t offset, void *to, size_t size,
                            fstep_error *error) {
    if (offset > medium->size || size > medium->size - offset) {
        return fstep_fail(error, FSTEP_TRUNCATED, FSTEP_THE_FILE);
    }
    if (size && !medium->read(medium->context, medium->origin + offset, to, size)) {
        return fstep_fail(error, FSTEP_READ_FAILED, FSTEP_THE_FILE);
    }
    return FSTEP_OK;
}

static fstep_status malformed(fstep_error *error) {
    return fstep_fail(error, FSTEP_MALFORMED, FSTEP_THE_FILE);
}

static void account(const fstep_reader *reader, fstep_cursor *cursor, const void *data,
                    size_t size) {
    cursor->crc = fstep_crc(reader->kernel, cursor->crc, data, size);
    cursor->at += size;
}

fstep_status fstep_take(const fstep_reader *reader, fstep_cursor *cursor, void *to, size_t size,
                        fstep_error *error) {
    if (size > cursor->end - cursor->at) {
        return malformed(error);
    }
    FSTEP_TRY(read_at(reader->medium, cursor->at, to, size, error));
    account(reader, cursor, to, size);
    return FSTEP_OK;
}

fstep_status fstep_skip_to(const fstep_reader *reader, fstep_cursor *cursor, size_t offset,
                           fstep_error *error) {
    const fstep_medium *medium = reader->medium;
    while (cursor->at < offset) {
        const size_t piece = fstep_min(offset - cursor->at, medium->buffer_size);
        FSTEP_TRY(fstep_take(reader, cursor, medium->buffer, piece, error));
    }
    return FSTEP_OK;
}

fstep_status fstep_check_to_end(const fstep_reader *reader, fstep_cursor cursor,
                                fstep_error *error) {
    FSTEP_TRY(fstep_skip_to(reader, &cursor, cursor.end, error));
    return cursor.crc == cursor.expected ? FSTEP_OK
                                         : fstep_fail(error, FSTEP_BAD_CHECKSUM, FSTEP_THE_FILE);
}

static size_t narrow(uint64_t size) { return size < SIZE_MAX ? (size_t)size : SIZE_MAX; }

/* This much is the same in every version, so that damage is never taken for a newer format. */
static fstep_status open_frame(fstep_reader *reader, fstep_stored_preamble *preamble,
                               fstep_error *error) {
    const fstep_medium *medium = reader->medium;
    uint64_t json_bytes;
    FSTEP_TRY(read_at(medium, 0, &json_bytes, sizeof json_bytes, error));
    if (json_bytes > FSTEP_MAX_HEADER) {
        return fstep_fail(error, FSTEP_NOT_A_CHECKPOINT, FSTEP_THE_FILE);
    }
    const size_t start = sizeof json_bytes + (size_t)json_bytes;
    /* Plain weights may be shorter than a preamble, and are not truncated for that. */
    const size_t room = medium->size - fstep_min(start, medium->size);
    preamble->magic = FSTEP_MAGIC;
    FSTEP_TRY(read_at(medium, start, preamble, fstep_min(room, sizeof *preamble), error));
    if (preamble->magic != FSTEP_MAGIC) {
        return fstep_fail(error, FSTEP_NOT_A_CHECKPOINT, FSTEP_THE_FILE);
    }
    if (room < sizeof *preamble) {
        return fstep_fail(error, FSTEP_TRUNCATED, FSTEP_THE_FILE);
    }
    if (preamble->manifest_bytes > FSTEP_MAX_HEADER ||
        preamble->manifest_bytes < sizeof *preamble) {
        return malformed(error);
    }
    const size_t middle = start + (size_t)preamble->manifest_bytes;
    const size_t end = fstep_add(middle, narrow(preamble->data_bytes));
    fstep_stored_checksums checksums;
    FSTEP_TRY(read_at(medium, end, &checksums, sizeof checksums, error));
    reader->size = end + sizeof checksums;
    reader->manifest = (fstep_cursor){0, middle, 0, checksums.manifest};
    reader->data = (fstep_cursor){middle, end, 0, checksums.data};

    account(reader, &reader->manifest, &json_bytes, sizeof json_bytes);
    FSTEP_TRY(fstep_skip_to(reader, &reader->manifest, start, error));
    account(reader, &reader->manifest, preamble, sizeof *preamble);
    return fstep_check_to_end(reader, reader->manifest, error);
}

fstep_status fstep_open_checkpoint(fstep_reader *reader, const fstep_medium *medium,
                                   fstep_error *error) {
    if (!reader) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "reader");
    }
    FSTEP_TRY(fstep_check_medium(medium, false, error));
    __builtin_memset(reader, 0, sizeof *reader);
    reader->medium = medium;
    reader->kernel = fstep_fastest_kernel();
    fstep_stored_preamble preamble;
    FSTEP_TRY(open_frame(reader, &preamble, error));
    if (preamble.version > FSTEP_FORMAT_VERSION) {
        return fstep_fail(error, FSTEP_NEWER_VERSION, FSTEP_THE_FILE);
    }
    reader->summary =
        (fstep_summary){preamble.max_grad_norm, preamble.algorithm, preamble.state_dtype};
    reader->group_count = preamble.group_count;
    reader->records_left = preamble.record_count;
    const bool sensible = preamble.version && preamble.record_count <= FSTEP_MAX_RECORDS &&
                          fstep_is_known(&reader->summary);
    return sensible ? FSTEP_OK : malformed(error);
}

static FSTEP_NOINLINE fstep_status take_group(fstep_reader *reader, fstep_error *error) {
    fstep_stored_group stored;
    FSTEP_TRY(fstep_take(reader, &reader->manifest, &stored, sizeof stored, error));
    fstep_record *record = &reader->record;
    fstep_hyper *hyper = &record->hyper;
    __builtin_memcpy(hyper, stored.numbers, sizeof stored.numbers);
    hyper->schedule = (fstep_schedule){stored.schedule, stored.warmup_steps, stored.total_steps};
    hyper->variant = stored.variant;
    hyper->correct_bias = stored.correct_bias;
    hyper->amsgrad = stored.amsgrad;
    hyper->nesterov = stored.nesterov;
    hyper->maximize = stored.maximize;
    record->has_settings = stored.has_settings;
    record->has_lr = stored.has_lr;
    record->lr = stored.lr;
    return FSTEP_OK;
}

static fstep_status take_name(fstep_reader *reader, size_t length, fstep_error *error) {
    char *name = reader->medium->buffer;
    if (length > FSTEP_MAX_NAME || (!length && reader->record.kind != FSTEP_GROUP)) {
        return malformed(error);
    }
    if (length >= reader->medium->buffer_size) {
        return fstep_fail(error, FSTEP_BAD_MEDIUM, "buffer_size");
    }
    FSTEP_TRY(fstep_take(reader, &reader->manifest, name, length, error));
    name[length] = 0;
    reader->record.tensor.name = name;
    return fstep_name_length(name) == length ? FSTEP_OK : malformed(error);
}

/* Finds the record's parts, and moves the data cursor past them. */
static fstep_status place_parts(fstep_reader *reader, fstep_error *error) {
    for (size_t index = 0; index < fstep_part_count(&reader->record); ++index) {
        fstep_part part;
        fstep_get_part(&reader->record, index, reader->summary.state_dtype, &part);
        if (part.stored_bytes > reader->data.end - reader->data.at) {
            return malformed(error);
        }
        reader->offsets[index] = reader->data.at;
        reader->data.at += part.stored_bytes;
    }
    return FSTEP_OK;
}

fstep_status fstep_next_record(fstep_reader *reader, fstep_error *error) {
    fstep_record *record = __builtin_memset(&reader->record, 0, sizeof reader->record);
    if (!reader->records_left) {
        return reader->data.at == reader->data.end ? FSTEP_OK : malformed(error);
    }
    --reader->records_left;
    fstep_stored_record stored;
    FSTEP_TRY(fstep_take(reader, &reader->manifest, &stored, sizeof stored, error));
    if (stored.rank > FSTEP_MAX_RANK) {
        return malformed(error);
    }
    record->kind = stored.kind;
    record->tensor.dtype = stored.dtype;
    record->tensor.rank = stored.rank;
    record->tensor.sizes = reader->sizes;
    record->step = stored.step;
    record->moment_count = stored.moment_count;
    record->warm = stored.warm;
    if (record->kind == FSTEP_GROUP) {
        FSTEP_TRY(take_group(reader, error));
    }
    for (size_t axis = 0; axis < stored.rank; ++axis) {
        uint64_t size;
        FSTEP_TRY(fstep_take(reader, &reader->manifest, &size, sizeof size, error));
        reader->sizes[axis] = narrow(size);
    }
    FSTEP_TRY(take_name(reader, stored.name_length, error));
    return fstep_is_well_formed(record) ? place_parts(reader, error) : malformed(error);
}
