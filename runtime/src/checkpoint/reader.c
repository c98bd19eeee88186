/* Reads a checkpoint through two cursors: one in the manifest, and one in the data.
 *
 * Each cursor keeps the CRC of the very bytes that it handed out. Nothing is trusted for having
 * been verified before, since a medium may answer differently each time. */
#include "format.h"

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
    cursor->crc = fstep_crc(reader->crc_kernel, cursor->crc, data, size);
    cursor->at += size;
}

static fstep_status take(const fstep_reader *reader, fstep_cursor *cursor, void *to, size_t size,
                         fstep_error *error) {
    if (size > cursor->end - cursor->at) {
        return malformed(error);
    }
    FSTEP_TRY(read_at(reader->medium, cursor->at, to, size, error));
    account(reader, cursor, to, size);
    return FSTEP_OK;
}

static fstep_status skip_to(const fstep_reader *reader, fstep_cursor *cursor, size_t offset,
                            fstep_error *error) {
    const fstep_medium *medium = reader->medium;
    while (cursor->at < offset) {
        const size_t piece = fstep_min(offset - cursor->at, medium->buffer_size);
        FSTEP_TRY(take(reader, cursor, medium->buffer, piece, error));
    }
    return FSTEP_OK;
}

static fstep_status check_to_end(const fstep_reader *reader, fstep_cursor cursor,
                                 fstep_error *error) {
    FSTEP_TRY(skip_to(reader, &cursor, cursor.end, error));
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
    FSTEP_TRY(read_at(medium, start, preamble, sizeof *preamble, error));
    if (preamble->magic != FSTEP_MAGIC) {
        return fstep_fail(error, FSTEP_NOT_A_CHECKPOINT, FSTEP_THE_FILE);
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
    FSTEP_TRY(skip_to(reader, &reader->manifest, start, error));
    account(reader, &reader->manifest, preamble, sizeof *preamble);
    return check_to_end(reader, reader->manifest, error);
}

fstep_status fstep_open_checkpoint(fstep_reader *reader, const fstep_medium *medium,
                                   fstep_error *error) {
    if (!reader) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "reader");
    }
    FSTEP_TRY(fstep_check_medium(medium, false, error));
    __builtin_memset(reader, 0, sizeof *reader);
    reader->medium = medium;
    reader->crc_kernel = fstep_fastest_crc_kernel();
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
    FSTEP_TRY(take(reader, &reader->manifest, &stored, sizeof stored, error));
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
    FSTEP_TRY(take(reader, &reader->manifest, name, length, error));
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
    FSTEP_TRY(take(reader, &reader->manifest, &stored, sizeof stored, error));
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
        FSTEP_TRY(take(reader, &reader->manifest, &size, sizeof size, error));
        reader->sizes[axis] = narrow(size);
    }
    FSTEP_TRY(take_name(reader, stored.name_length, error));
    return fstep_is_well_formed(record) ? place_parts(reader, error) : malformed(error);
}

static fstep_status read_part(fstep_reader *reader, size_t index, fstep_error *error) {
    const fstep_dtype state = reader->summary.state_dtype;
    fstep_part part;
    fstep_get_part(&reader->record, index, state, &part);
    uint8_t *const target = part.tensor.data, *const buffer = reader->medium->buffer;
    const bool direct = target && fstep_is_row_major(&part);
    /* Even direct reads go in pieces, so that the CRC finds them in the cache. */
    const size_t unit = index && state == FSTEP_INT8 ? FSTEP_INT8_HEADER + FSTEP_BLOCK : 8;
    const size_t most = reader->medium->buffer_size / unit * unit;
    reader->data.at = reader->offsets[index];
    for (size_t done = 0, piece; done < part.bytes; done += piece) {
        piece = fstep_min(most, part.bytes - done);
        FSTEP_TRY(take(reader, &reader->data, direct ? target + done : buffer, piece, error));
        if (!target) {
            reader->unsound |= index && !fstep_is_sound(state, index - 1, buffer, piece);
        } else if (!direct) {
            fstep_copy(FSTEP_SCATTER, &part.tensor, NULL, part.width, done / part.width,
                       piece / part.width, buffer);
        }
    }
    return skip_to(reader, &reader->data, reader->offsets[index] + part.stored_bytes, error);
}

fstep_status fstep_read_parts(fstep_reader *reader, fstep_error *error) {
    for (size_t index = 0; index < fstep_part_count(&reader->record); ++index) {
        FSTEP_TRY(read_part(reader, index, error));
    }
    if (reader->record.kind != FSTEP_END) {
        return FSTEP_OK;
    }
    FSTEP_TRY(check_to_end(reader, reader->manifest, error));
    return check_to_end(reader, reader->data, error);
}

fstep_status fstep_verify_checkpoint(const fstep_medium *medium, fstep_error *error) {
    fstep_reader reader;
    FSTEP_TRY(fstep_open_checkpoint(&reader, medium, error));
    do {
        FSTEP_TRY(fstep_next_record(&reader, error));
        FSTEP_TRY(fstep_read_parts(&reader, error));
    } while (reader.record.kind != FSTEP_END);
    return reader.unsound ? fstep_fail(error, FSTEP_BAD_MOMENT, FSTEP_THE_FILE) : FSTEP_OK;
}
