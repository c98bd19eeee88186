/* Writes a checkpoint front to back, and keeps no list: each section walks the records anew. */
#ifndef FSTEP_WRITER_H
#define FSTEP_WRITER_H

#include "format.h"

typedef enum fstep_section {
    FSTEP_SURVEY, /* checks and counts the records */
    FSTEP_VALUES, /* looks for NaN and infinity */
    FSTEP_JSON,
    FSTEP_MANIFEST,
    FSTEP_DATA
} fstep_section;

/* What is asked of a save. */
typedef struct fstep_target {
    const fstep_medium *medium; /* NULL to write nothing */
    size_t *size;               /* may be NULL if there is a medium */
    bool check_values;          /* must be set if there is a medium */
} fstep_target;

typedef struct fstep_writer fstep_writer;

/* Must put the same records every time. */
typedef void fstep_walk(const void *source, fstep_writer *writer);

/* After the first fault every call does nothing, so only the last needs checking. */
struct fstep_writer {
    fstep_walk *walk;
    const void *source;
    const fstep_medium *medium; /* NULL while bytes are only counted */
    fstep_reason fault;
    const char *subject; /* of the fault */
    fstep_section section;
    fstep_dtype state_dtype;
    fstep_crc_method crc_method;
    uint32_t crc;
    size_t record_count, group_count;
    size_t capacity;    /* of the buffer, in whole pages */
    size_t position;    /* bytes put so far... */
    size_t buffered;    /* ...and how many of them wait in the buffer */
    size_t summed;      /* of those, how many are in the CRC */
    size_t tensors_end; /* where the tensors that were counted or described so far end */
};

/* output.c */
void fstep_put(fstep_writer *writer, const void *data, size_t size);
void fstep_put_strided(fstep_writer *writer, const fstep_part *part);
void fstep_pad(fstep_writer *writer, char filler); /* to a multiple of 8 bytes */
uint32_t fstep_end_crc(fstep_writer *writer);      /* of all that was put since the last call */
void fstep_finish(fstep_writer *writer);

/* json.c: the manifest comes first, and the checksums last. */
bool fstep_is_utf8(const char *name);
void fstep_open_json(fstep_writer *writer, size_t manifest_bytes);
void fstep_put_json(fstep_writer *writer, const fstep_record *record);
void fstep_close_json(fstep_writer *writer);

/* writer.c */
void fstep_put_record(fstep_writer *writer, const fstep_record *record);
fstep_status fstep_write(const fstep_target *target, const fstep_summary *summary, fstep_walk *walk,
                         const void *source, fstep_error *error);

/* save.c */
fstep_status fstep_save_to(const fstep_target *target, const fstep_optimizer *optimizer,
                           const fstep_contents *contents, fstep_error *error);

#endif
