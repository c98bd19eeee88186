/* Reads a checkpoint through two cursors: one in the manifest, and one in the data.
 *
 * Each cursor keeps the CRC of the very bytes that it handed out. Nothing is trusted for having
 * been verified before, since a medium may answer differently each time.
 *
 * These functions give the file's fault, or FSTEP_SOUND. fstep_refuse_file makes it an error. */
#ifndef FSTEP_READER_H
#define FSTEP_READER_H

#include "../base/parallel.h"
#include "format.h"

/* reader.c: the medium has passed fstep_check_medium. */
fstep_reason fstep_open(fstep_reader *reader, const fstep_medium *medium);
fstep_reason fstep_take(const fstep_reader *reader, fstep_cursor *cursor, void *to, size_t size);
fstep_reason fstep_skip_to(const fstep_reader *reader, fstep_cursor *cursor, size_t offset);
fstep_reason fstep_check_to_end(const fstep_reader *reader, const fstep_cursor *cursor);

/* manifest.c */
fstep_reason fstep_take_record(fstep_reader *reader);

/* parts.c: reads the record's parts to where it points, and sets `unsound` if a moment with
 * nowhere to go is bad. `threads` may be NULL. */
fstep_reason fstep_take_parts(fstep_reader *reader, const fstep_threads *threads);
fstep_reason fstep_verify(const fstep_medium *medium);

#endif
