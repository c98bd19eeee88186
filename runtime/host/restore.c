/* Gives the loader records that are already in memory. The rules are the loader's; only the copy is
 * here, since going through a medium and its checksums takes three times as long. */
#include "../src/checkpoint/loader.h"
#include "firmstep_media.h"

#include <stdatomic.h>
#include <string.h>

/* Bytes for a thread at a time: whole values, and whole blocks. */
#define PIECE ((size_t)8192 * FSTEP_INT8_BLOCK_BYTES)

typedef struct list {
    const fstep_record *records;
    size_t count;
    fstep_crc_method crc_method;
} list;

/* One part of a record: to be copied or, if it has nowhere to go, checked. */
typedef struct job {
    fstep_part from, to;
    size_t index;
    fstep_dtype state;
    fstep_crc_method crc_method;
    atomic_bool unsound;
} job;

static void do_piece(void *argument, size_t piece) {
    job *work = argument;
    const size_t offset = piece * PIECE, bytes = fstep_min(PIECE, work->from.bytes - offset);
    uint8_t *values = (uint8_t *)work->from.tensor.data + offset, *target = work->to.tensor.data;
    if (target && fstep_is_row_major(&work->to)) {
        memcpy(target + offset, values, bytes);
    } else if (target) {
        fstep_copy_part(FSTEP_SCATTER, &work->to, offset, bytes, values);
    } else if (!fstep_is_sound(work->crc_method, work->state, work->index - 1, values, bytes)) {
        work->unsound = true;
    }
}

static fstep_status walk_list(void *origin, fstep_loader *load) {
    const list *all = origin;
    for (size_t i = 0; i < all->count; ++i) {
        const fstep_record *from = &all->records[i];
        fstep_record *to = load->record;
        *to = *from;
        to->tensor.data = NULL;
        memset(to->moments, 0, sizeof to->moments);
        ptrdiff_t strides[FSTEP_MAX_RANK];
        FSTEP_TRY(fstep_match_record(load, strides));
        for (size_t index = 0; index < fstep_part_count(from); ++index) {
            job work = {
                .index = index, .state = load->summary->state_dtype, .crc_method = all->crc_method};
            fstep_get_part(from, index, work.state, &work.from);
            fstep_get_part(to, index, work.state, &work.to);
            if (load->applying ? work.to.tensor.data != NULL : index > 0) {
                fstep_run_tasks(load->threads, do_piece, &work,
                                (work.from.bytes + PIECE - 1) / PIECE);
            }
            if (work.unsound && !load->unsound) {
                load->unsound = load->name;
            }
        }
    }
    return FSTEP_OK;
}

fstep_status fstep_restore(fstep_optimizer *optimizer, const fstep_contents *contents,
                           const fstep_summary *summary, const fstep_record *records, size_t count,
                           fstep_error *error) {
    fstep_record record;
    fstep_loader load = {.optimizer = optimizer,
                         .contents = contents,
                         .error = error,
                         .summary = summary,
                         .record = &record};
    FSTEP_TRY(fstep_start_load(&load));
    size_t size; /* measuring a save checks each record's form */
    FSTEP_TRY(fstep_save_records(summary, records, count, NULL, &size, error));
    for (size_t i = 0; i < count; ++i) {
        if (records[i].tensor.strides) {
            return fstep_fail(error, FSTEP_NOT_STORABLE, records[i].tensor.name);
        }
        load.group_count += records[i].kind == FSTEP_GROUP;
    }
    return fstep_load_records(&load, walk_list, &(list){records, count, fstep_fastest_crc()});
}
