/* Gives the loader the records of a checkpoint on a medium. */
#include "loader.h"
#include "reader.h"

typedef struct file {
    fstep_reader reader;
    /* The reader as it was opened. */
    fstep_cursor manifest, data;
    size_t record_count;
} file;

static fstep_status walk_file(void *origin, fstep_loader *load) {
    file *from = origin;
    fstep_reader *reader = &from->reader;
    reader->manifest = from->manifest;
    reader->data = from->data;
    reader->records_left = from->record_count;
    do {
        ptrdiff_t strides[FSTEP_MAX_RANK];
        FSTEP_TRY(fstep_next_record(reader, load->error));
        FSTEP_TRY(fstep_match_record(load, strides));
        FSTEP_TRY(fstep_refuse_file(load->error, fstep_take_parts(reader, load->threads)));
        if (reader->unsound && !load->unsound) {
            load->unsound = load->name;
        }
    } while (reader->record.kind != FSTEP_END);
    return FSTEP_OK;
}

fstep_status fstep_load(fstep_optimizer *optimizer, const fstep_contents *contents,
                        const fstep_medium *medium, fstep_error *error) {
    file from;
    fstep_reader *reader = &from.reader;
    fstep_loader load = {.optimizer = optimizer, .contents = contents, .error = error};
    FSTEP_TRY(fstep_start_load(&load));
    FSTEP_TRY(fstep_check_medium(medium, false, error));
    FSTEP_TRY(fstep_refuse_file(error, fstep_open(reader, medium)));
    from.manifest = reader->manifest;
    from.data = reader->data;
    from.record_count = reader->records_left;
    load.summary = &reader->summary;
    load.group_count = reader->group_count;
    load.record = &reader->record;
    return fstep_load_records(&load, walk_file, &from);
}
