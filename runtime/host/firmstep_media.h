/* Checkpoint media for a POSIX host. Firmware leaves this folder out. */
#ifndef FIRMSTEP_MEDIA_H
#define FIRMSTEP_MEDIA_H

#include "firmstep.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef: begin */

/* The caller adds a buffer; 512 KiB is quickest. */

/* `size` is the file's, or for a save the most that it may reach. After a failure errno has the
 * cause. Nothing is synced: that and a rename are the caller's part. */
fstep_medium fstep_file_medium(int descriptor, size_t size);
fstep_medium fstep_memory_medium(void *memory, size_t size);

/* cdef: end */

#ifdef __cplusplus
}
#endif

#endif
