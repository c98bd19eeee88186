/* Checkpoints in files and in memory, for a POSIX host. Firmware leaves this folder out. */
#ifndef FIRMSTEP_MEDIA_H
#define FIRMSTEP_MEDIA_H

#include "firmstep.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef: begin */

/* A checkpoint is read in two places at once, often a few bytes at a time. Each place has a
 * buffered window, which saves a system call for most such reads. Set `descriptor`, and zero the
 * rest. */
typedef struct fstep_file {
    int descriptor;
    bool busy, latest;
    struct fstep_file_window {
        size_t offset, size;
        unsigned char bytes[8192];
    } windows[2];
} fstep_file;

/* `size` is the file's, or for a save the most that it may reach. After a failure errno has the
 * cause. A save syncs the file. Renaming it, and syncing its folder, are the caller's part. */
fstep_medium fstep_file_medium(fstep_file *file, size_t size);
/* To either medium the caller adds a buffer; 512 KiB is quickest. */
fstep_medium fstep_memory_medium(void *memory, size_t size);

/* fstep_load from records, as fstep_save_records takes them: checks them all, then copies once.
 * Their tensors have no strides, and must not share memory with anything that the load writes. */
fstep_status fstep_restore(fstep_optimizer *optimizer, const fstep_contents *contents,
                           const fstep_summary *summary, const fstep_record *records, size_t count,
                           fstep_error *error);

/* cdef: end */

#ifdef __cplusplus
}
#endif

#endif
