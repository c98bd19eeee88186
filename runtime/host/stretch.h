/* Each thread has its own stretch of a job's tasks, so that it meets the same data at every step,
 * in its own cache. It helps with the others' only when its own is done. */
#ifndef FSTEP_STRETCH_H
#define FSTEP_STRETCH_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct stretch {
    _Alignas(64) atomic_size_t unclaimed;
    size_t end;
} stretch;

static inline void deal_tasks(stretch *own, size_t thread, size_t threads, size_t count) {
    own->end = count * (thread + 1) / threads;
    own->unclaimed = own->end - count * thread / threads;
}

/* `end` is read only once a task is held, so a thread that is late for a job does no harm. */
static inline bool claim_task(stretch *from, size_t *index) {
    for (size_t left = from->unclaimed; left;) {
        if (atomic_compare_exchange_weak(&from->unclaimed, &left, left - 1)) {
            *index = from->end - left;
            return true;
        }
    }
    return false;
}

#endif
