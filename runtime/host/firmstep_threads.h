/* A POSIX thread pool for fstep_set_parallel_for. Firmware leaves this folder out. */
#ifndef FIRMSTEP_THREADS_H
#define FIRMSTEP_THREADS_H

#include "firmstep.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef: begin */

/* Serves one caller at a time. Workers start with the first large step, sleep when idle, and
 * start again in a forked child. Where one cannot start, the others do its work. */
typedef struct fstep_pool fstep_pool;

/* `threads` counts the caller. Returns NULL if there is no memory. */
fstep_pool *fstep_pool_create(size_t threads);
void fstep_pool_destroy(fstep_pool *pool);
void fstep_pool_for(void *pool, fstep_task task, void *argument, size_t count);

/* cdef: end */

#ifdef __cplusplus
}
#endif

#endif
