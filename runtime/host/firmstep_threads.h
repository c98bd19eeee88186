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
/* For fstep_set_engine_yield. */
void fstep_pool_yield(void);

/* For a program that already runs OpenMP, whose idle workers spin and would fight a pool for the
 * CPUs. The caller looks the two functions up, so nothing links to OpenMP. GNU's runtime hangs in
 * a forked child: use a pool there. */
typedef struct fstep_openmp {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned); /* GOMP_parallel */
    int (*thread_number)(void);                                     /* omp_get_thread_num */
    unsigned threads;
} fstep_openmp;

void fstep_openmp_for(void *openmp, fstep_task task, void *argument, size_t count);

/* cdef: end */

#ifdef __cplusplus
}
#endif

#endif
