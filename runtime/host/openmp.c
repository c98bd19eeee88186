/* A parallel-for on the threads of an OpenMP runtime that the program has already loaded. */
#include "firmstep_threads.h"

#include <fenv.h>
#include <stdatomic.h>

enum {
    MAX_STRETCHES = 64
};

typedef struct region {
    const fstep_openmp *openmp;
    fstep_task task;
    void *argument;
    size_t count, stretches;
    fenv_t float_mode;
    struct {
        _Alignas(64) atomic_size_t claimed;
    } stretch[MAX_STRETCHES];
} region;

/* A thread starts with its own stretch, and goes on to the others: the team may be smaller than
 * was asked for. The threads are borrowed, so each gets its floating-point mode back. */
static void join_in(void *argument) {
    region *job = argument;
    fenv_t own_mode;
    fegetenv(&own_mode);
    fesetenv(&job->float_mode);
    const size_t self = (size_t)job->openmp->thread_number();
    for (size_t turn = 0; turn < job->stretches; ++turn) {
        const size_t owner = (self + turn) % job->stretches;
        const size_t begin = job->count * owner / job->stretches;
        const size_t end = job->count * (owner + 1) / job->stretches;
        for (size_t index; (index = begin + job->stretch[owner].claimed++) < end;) {
            job->task(job->argument, index);
        }
    }
    fesetenv(&own_mode);
}

void fstep_openmp_for(void *context, fstep_task task, void *argument, size_t count) {
    const fstep_openmp *openmp = context;
    const unsigned threads = openmp->threads ? openmp->threads : 1;
    region job = {.openmp = openmp, .task = task, .argument = argument, .count = count};
    job.stretches = threads < MAX_STRETCHES ? threads : MAX_STRETCHES;
    fegetenv(&job.float_mode);
    openmp->parallel(join_in, &job, threads, 0);
}
