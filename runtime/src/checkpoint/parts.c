/* Reads the tensors' data, on several threads where a large one is worth it. */
#include "reader.h"

/* Some of a part's bytes: those from the cursor to its end. */
typedef struct range {
    fstep_cursor cursor;
    uint8_t *buffer;
    size_t piece_bytes;
    bool unsound;
} range;

typedef struct job {
    const fstep_reader *reader;
    fstep_part part;
    size_t index;
} job;

/* Even direct reads go in pieces, so that the CRC finds them in the cache. */
static fstep_reason read_range(const job *work, range *own) {
    const fstep_reader *reader = work->reader;
    const fstep_part *part = &work->part;
    uint8_t *const target = part->tensor.data;
    const bool direct = target && fstep_is_row_major(part);
    while (own->cursor.at < own->cursor.end) {
        const size_t done = own->cursor.at - reader->offsets[work->index];
        const size_t piece = fstep_min(own->piece_bytes, own->cursor.end - own->cursor.at);
        FSTEP_PASS_ON(
            fstep_take(reader, &own->cursor, direct ? target + done : own->buffer, piece));
        if (!target && work->index) {
            own->unsound |= !fstep_is_sound(reader->crc_method, reader->summary.state_dtype,
                                            work->index - 1, own->buffer, piece);
        } else if (target && !direct) {
            fstep_copy_part(FSTEP_SCATTER, part, done, piece, own->buffer);
        }
    }
    return FSTEP_SOUND;
}

#if FSTEP_LARGE_CPU
enum {
    SHARES = 4,
    SMALLEST_SHARE = 32 * 1024
};

typedef struct shared_job {
    const job *work;
    range shares[SHARES];
} shared_job;

static void read_share(void *argument, size_t index) {
    shared_job *shared = argument;
    range own = shared->shares[index]; /* a copy, since others write to that cache line */
    read_range(shared->work, &own);
    shared->shares[index] = own;
}

/* Reads as much of `whole` as it can. What is left after a failure is tried again by the caller,
 * whose thread then has the cause. */
static void read_in_shares(const fstep_threads *threads, const job *work, size_t unit,
                           range *whole) {
    const size_t bytes = work->part.bytes / SHARES / unit * unit;
    const size_t piece = whole->piece_bytes / SHARES / unit * unit;
    if (fstep_min(bytes, piece) < SMALLEST_SHARE) {
        return;
    }
    shared_job shared = {.work = work};
    for (size_t i = 0; i < SHARES; ++i) {
        const size_t at = whole->cursor.at + i * bytes;
        shared.shares[i] = (range){{at, at + bytes, 0, 0}, whole->buffer + i * piece, piece, false};
    }
    fstep_run_tasks(threads, read_share, &shared, SHARES);
    const uint32_t shift = fstep_crc_shift(bytes);
    for (const range *share = shared.shares;
         share < shared.shares + SHARES && share->cursor.at == share->cursor.end; ++share) {
        whole->cursor.crc = fstep_crc_multiply(whole->cursor.crc, shift) ^ share->cursor.crc;
        whole->cursor.at += bytes;
        whole->unsound |= share->unsound;
    }
}
#endif

fstep_reason fstep_take_parts(fstep_reader *reader, const fstep_threads *threads) {
    const fstep_medium *medium = reader->medium;
    const fstep_dtype state = reader->summary.state_dtype;
    if (reader->record.kind == FSTEP_END) {
        FSTEP_PASS_ON(fstep_check_to_end(reader, &reader->manifest));
        return fstep_check_to_end(reader, &reader->data);
    }
    job work;
    work.reader = reader;
    for (work.index = 0; work.index < fstep_part_count(&reader->record); ++work.index) {
        fstep_get_part(&reader->record, work.index, state, &work.part);
        const size_t start = reader->offsets[work.index];
        /* Pieces hold whole values, or whole blocks. */
        const size_t unit = work.index && state == FSTEP_INT8 ? FSTEP_INT8_BLOCK_BYTES : 8;
        range whole = {{start, start + work.part.bytes, reader->data.crc, 0},
                       medium->buffer,
                       medium->buffer_size / unit * unit,
                       false};
#if FSTEP_LARGE_CPU
        if (threads && threads->parallel_for && medium->concurrent_reads) {
            read_in_shares(threads, &work, unit, &whole);
        }
#endif
        (void)threads;
        FSTEP_PASS_ON(read_range(&work, &whole));
        reader->unsound |= whole.unsound;
        reader->data.at = whole.cursor.at;
        reader->data.crc = whole.cursor.crc;
        FSTEP_PASS_ON(fstep_skip_to(reader, &reader->data, start + work.part.stored_bytes));
    }
    return FSTEP_SOUND;
}

fstep_status fstep_read_record(fstep_reader *reader, fstep_error *error) {
    return fstep_refuse_file(error, fstep_take_parts(reader, NULL));
}

fstep_reason fstep_verify(const fstep_medium *medium) {
    fstep_reader reader;
    FSTEP_PASS_ON(fstep_open(&reader, medium));
    do {
        FSTEP_PASS_ON(fstep_take_record(&reader));
        FSTEP_PASS_ON(fstep_take_parts(&reader, NULL));
    } while (reader.record.kind != FSTEP_END);
    return reader.unsound ? FSTEP_BAD_MOMENT : FSTEP_SOUND;
}
