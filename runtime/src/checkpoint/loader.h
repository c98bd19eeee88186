/* Loading is one walk over some records, made twice: to check them, and then to apply them.
 * The second walk repeats every check that guards memory. */
#ifndef FSTEP_LOADER_H
#define FSTEP_LOADER_H

#include "../base/parallel.h"
#include "format.h"

typedef struct fstep_loader {
    /* From the caller, who zeroes the rest. */
    fstep_optimizer *optimizer;
    const fstep_contents *contents;
    fstep_error *error;
    const fstep_summary *summary;
    size_t group_count;
    fstep_record *record; /* where the walk puts each in turn, with no pointers to data */

    const fstep_threads *threads; /* the optimizer's */
    bool applying, weights_only;
    bool one_for_all;    /* the file's only group has no settings, and stands for all of ours */
    fstep_group *group;  /* the one that the last group record was for... */
    size_t moment_count; /* ...and how many moments it has once loaded */
    size_t state_bytes;  /* deferred state that the load must reserve */
    size_t filled;       /* frozen tensors and properties */
    const char *name;    /* of the last parameter */
    const char *unsound; /* set by the walk, to the name of one that has a bad moment */
} fstep_loader;

/* Checks the optimizer and the contents, before there are any records. */
fstep_status fstep_start_load(fstep_loader *load);

/* Matches the record with the optimizer. While applying, it also points the record at where its
 * parts belong, for the walk to copy them there. `strides` must last until it has. */
fstep_status fstep_match_record(fstep_loader *load, ptrdiff_t strides[FSTEP_MAX_RANK]);

typedef fstep_status fstep_load_walk(void *origin, fstep_loader *load);
fstep_status fstep_load_records(fstep_loader *load, fstep_load_walk *walk, void *origin);

#endif
