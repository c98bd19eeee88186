/* Reads a checkpoint through two cursors: one in the manifest, and one in the data.
 *
 * Each cursor keeps the CRC of the very bytes that it handed out. Nothing is trusted for having
 * been verified before, since a medium may answer differently each time. */
#ifndef FSTEP_READER_H
#define FSTEP_READER_H

#include "format.h"

/* reader.c */
fstep_status fstep_take(const fstep_reader *reader, fstep_cursor *cursor, void *to, size_t size,
                        fstep_error *error);
fstep_status fstep_skip_to(const fstep_reader *reader, fstep_cursor *cursor, size_t offset,
                           fstep_error *error);
fstep_status fstep_check_to_end(const fstep_reader *reader, fstep_cursor cursor,
                                fstep_error *error);

/* parts.c: fstep_read_record, which sets `unsound` if a moment with nowhere to go is bad.
 * `threads` is an optimizer whose threads may help, or NULL. */
fstep_status fstep_read_parts(fstep_reader *reader, const fstep_optimizer *threads,
                              fstep_error *error);

#endif
