/* Opens a checkpoint, and hands out its bytes. */
#include "reader.h"

static fstep_reason read_at(const fstep_medium *medium, size_t offset, void *to, size_t size) {
    if (offset > medium->size || size > medium->size - offset) {
        return FSTEP_TRUNCATED;
    }
    const bool done = !size || medium->read(medium->context, medium->origin + offset, to, size);
    return done ? FSTEP_SOUND : FSTEP_READ_FAILED;
}

static void account(const fstep_reader *reader, fstep_cursor *cursor, const void *data,
                    size_t size) {
    cursor->crc = fstep_crc(reader->crc_method, cursor->crc, data, size);
    cursor->at += size;
}

fstep_reason fstep_take(const fstep_reader *reader, fstep_cursor *cursor, void *to, size_t size) {
    if (size > cursor->end - cursor->at) {
        return FSTEP_MALFORMED;
    }
    FSTEP_PASS_ON(read_at(reader->medium, cursor->at, to, size));
    account(reader, cursor, to, size);
    return FSTEP_SOUND;
}

fstep_reason fstep_skip_to(const fstep_reader *reader, fstep_cursor *cursor, size_t offset) {
    const fstep_medium *medium = reader->medium;
    while (cursor->at < offset) {
        const size_t piece = fstep_min(offset - cursor->at, medium->buffer_size);
        FSTEP_PASS_ON(fstep_take(reader, cursor, medium->buffer, piece));
    }
    return FSTEP_SOUND;
}

fstep_reason fstep_check_to_end(const fstep_reader *reader, const fstep_cursor *cursor) {
    fstep_cursor ahead = *cursor;
    FSTEP_PASS_ON(fstep_skip_to(reader, &ahead, ahead.end));
    return ahead.crc == ahead.expected ? FSTEP_SOUND : FSTEP_BAD_CHECKSUM;
}

/* This much is the same in every version, so that damage is never taken for a newer format. */
static fstep_reason open_frame(fstep_reader *reader, fstep_stored_preamble *preamble) {
    const fstep_medium *medium = reader->medium;
    uint64_t json_bytes;
    FSTEP_PASS_ON(read_at(medium, 0, &json_bytes, sizeof json_bytes));
    if (fstep_narrow(json_bytes) > FSTEP_MAX_HEADER) {
        return FSTEP_NOT_A_CHECKPOINT;
    }
    const size_t start = sizeof json_bytes + (size_t)json_bytes;
    /* Plain weights may be shorter than a preamble, and are not truncated for that. */
    const size_t room = medium->size - fstep_min(start, medium->size);
    preamble->magic = FSTEP_MAGIC;
    FSTEP_PASS_ON(read_at(medium, start, preamble, fstep_min(room, sizeof *preamble)));
    if (preamble->magic != FSTEP_MAGIC) {
        return FSTEP_NOT_A_CHECKPOINT;
    }
    if (room < sizeof *preamble) {
        return FSTEP_TRUNCATED;
    }
    const size_t manifest_bytes = fstep_narrow(preamble->manifest_bytes);
    if (manifest_bytes > FSTEP_MAX_HEADER || manifest_bytes < sizeof *preamble) {
        return FSTEP_MALFORMED;
    }
    const size_t middle = start + manifest_bytes;
    const size_t end = fstep_add(middle, fstep_narrow(preamble->data_bytes));
    fstep_stored_checksums checksums;
    FSTEP_PASS_ON(read_at(medium, end, &checksums, sizeof checksums));
    reader->size = end + sizeof checksums;
    reader->manifest = (fstep_cursor){0, middle, 0, checksums.manifest};
    reader->data = (fstep_cursor){middle, end, 0, checksums.data};

    account(reader, &reader->manifest, &json_bytes, sizeof json_bytes);
    FSTEP_PASS_ON(fstep_skip_to(reader, &reader->manifest, start));
    account(reader, &reader->manifest, preamble, sizeof *preamble);
    return fstep_check_to_end(reader, &reader->manifest);
}

fstep_reason fstep_open(fstep_reader *reader, const fstep_medium *medium) {
    __builtin_memset(reader, 0, sizeof *reader);
    reader->medium = medium;
    reader->crc_method = (uint8_t)fstep_fastest_crc();
    fstep_stored_preamble preamble;
    FSTEP_PASS_ON(open_frame(reader, &preamble));
    if (preamble.version > FSTEP_FORMAT_VERSION) {
        return FSTEP_NEWER_VERSION;
    }
    reader->summary =
        (fstep_summary){preamble.max_grad_norm, preamble.algorithm, preamble.state_dtype};
    reader->group_count = preamble.group_count;
    reader->records_left = preamble.record_count;
    const bool sensible = preamble.version && preamble.record_count <= FSTEP_MAX_RECORDS &&
                          fstep_is_known(&reader->summary);
    return sensible ? FSTEP_SOUND : FSTEP_MALFORMED;
}
