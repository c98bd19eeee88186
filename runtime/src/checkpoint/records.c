/* Gives the writer a tool's own list of records. */
#include "writer.h"

typedef struct list_source {
    const fstep_record *records;
    size_t count;
} list_source;

static void walk_list(const void *source, fstep_writer *writer) {
    const list_source *list = source;
    for (size_t i = 0; i < list->count; ++i) {
        fstep_put_record(writer, &list->records[i]);
    }
}

fstep_status fstep_save_records(const fstep_summary *summary, const fstep_record *records,
                                size_t count, const fstep_medium *medium, size_t *size,
                                fstep_error *error) {
    if (!summary || (count && !records)) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "records");
    }
    if (!fstep_is_known(summary)) {
        return fstep_fail(error, FSTEP_BAD_CHOICE, "summary");
    }
    const fstep_target target = {medium, size, medium != NULL};
    return fstep_write(&target, summary, walk_list, &(list_source){records, count}, error);
}
