/* A parallel-for on the threads of an OpenMP runtime that the program has already loaded. */
#include "firmstep_threads.h"
#include "stretch.h"

#include <fenv.h>

enum {
    MAX_STRETCHES = 64
};

typedef struct region {
    const fstep_openmp *openmp;
    fstep_task task;
    void *argument;
    size_t stretches;
    fenv_t float_mode;
    stretch tasks[MAX_STRETCHES];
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
        stretch *from = &job->tasks[(self + turn) % job->stretches];
        for (size_t index; claim_task(from, &index);) {
            job->task(job->argument, index);
        }
    }
    fesetenv(&own_mode);
}

void fstep_openmp_for(void *context, fstep_task task, void *argument, size_t count) {
    const fstep_openmp *openmp = context;
    const unsigned threads = openmp->threads ? openmp->threads : 1;
    region job = {.openmp = openmp, .task = task, .argument = argument};
    job.stretches = threads < MAX_STRETCHES ? threads : MAX_STRETCHES;
    for (size_t i = 0; i < job.stretches; ++i) {
        deal_tasks(&job.tasks[i], i, job.stretches, count);
    }
    fegetenv(&job.float_mode);
    openmp->parallel(join_in, &job, threads, 0);
}
