/* The caller's threads, as a value to keep and pass around. */
#ifndef FSTEP_PARALLEL_H
#define FSTEP_PARALLEL_H

#include "base.h"

/* All zero means the calling thread alone. */
typedef struct fstep_threads {
    fstep_parallel_for parallel_for;
    void *context;
} fstep_threads;

/* Calls task(argument, i) once for each i below `count`. One task alone wakes no thread. */
static inline void fstep_run_tasks(const fstep_threads *threads, fstep_task task, void *argument,
                                   size_t count) {
    if (threads->parallel_for && count > 1) {
        threads->parallel_for(threads->context, task, argument, count);
        return;
    }
    for (size_t index = 0; index < count; ++index) {
        task(argument, index);
    }
}

#endif
