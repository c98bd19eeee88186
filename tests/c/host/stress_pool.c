/* The pool runs each task once, rounds as its caller does, and is done when it returns. */
#include "firmstep_threads.h"

#include <fenv.h>
#include <stdlib.h>

enum {
    MOST = 70
};

static void mark(void *marks, size_t index) {
    for (volatile int wait = 0; wait < 300; ++wait) {
    }
    ((int *)marks)[index] += 1 + fegetround();
}

static bool runs_each_task_once(fstep_pool *pool, size_t count, int rounding) {
    int marks[MOST] = {0};
    fesetround(rounding);
    fstep_pool_for(pool, mark, marks, count);
    bool right = fegetround() == rounding;
    for (size_t i = 0; i < MOST; ++i) {
        right &= marks[i] == (i < count ? 1 + rounding : 0);
    }
    return right;
}

int main(void) {
    const size_t threads[] = {0, 1, 2, 3, 8, 1000};
    bool right = true;
    fstep_pool_destroy(NULL);
    fstep_pool_destroy(fstep_pool_create(2));
    for (size_t i = 0; i < sizeof threads / sizeof *threads; ++i) {
        fstep_pool *pool = fstep_pool_create(threads[i]);
        for (size_t job = 0; job < 150; ++job) {
            right &= runs_each_task_once(pool, job % MOST, job % 2 ? FE_UPWARD : FE_TONEAREST);
        }
        fstep_pool_destroy(pool);
    }
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
