/* Shares the slices of a stage among threads. No sum is ever shared, so the bits stay the same. */
#include "engine.h"

enum {
    MAX_WORKERS = 64,
    PATIENCE = 20000 /* tries, which take some microseconds */
};

typedef struct team {
    const fstep_job *job;
    size_t workers;
    fstep_fault faults[MAX_WORKERS];
    /* For a stage with ordered instructions: the slices handed out, and how far the latest are. */
    size_t claimed;
    size_t progress[MAX_WORKERS];
} team;

/* A worker gets the same rows in every stage, so they stay in its own cache. */
static void run_stretch(void *argument, size_t worker) {
    team *all = argument;
    const size_t extent = all->job->extent;
    fstep_slice slice = {.worker = worker, .begin = extent * worker / all->workers};
    fstep_run_slices(all->job, &slice, extent * (worker + 1) / all->workers);
    all->faults[worker] = slice.fault;
}

/* Only where the CPU has atomic instructions of its own. Elsewhere one worker does it all. */
#if __GCC_ATOMIC_POINTER_LOCK_FREE == 2
#define CAN_TAKE_TURNS true

static void wait_past(const fstep_engine *engine, const size_t *progress, size_t point) {
    for (size_t tries = 0; __atomic_load_n(progress, __ATOMIC_ACQUIRE) <= point; ++tries) {
        if (tries > PATIENCE && engine->yield) {
            engine->yield();
        }
    }
}

/* Slices are claimed in order, and each follows the one before it through the ordered
 * instructions. That one is already running, so the wait ends even if no other thread starts. */
static void run_in_turn(void *argument, size_t worker) {
    team *all = argument;
    const fstep_job *job = all->job;
    const size_t count = job->stage->instruction_count;
    fstep_slice slice = {.worker = worker};
    for (;;) {
        const size_t number = __atomic_fetch_add(&all->claimed, 1, __ATOMIC_RELAXED);
        if ((slice.begin = number * job->slice) >= job->extent) {
            break;
        }
        slice.count = fstep_min(job->slice, job->extent - slice.begin);
        const size_t *ahead = &all->progress[(number - 1) % MAX_WORKERS];
        const fstep_instruction *instruction = (const void *)(job->stage + 1);
        for (size_t i = 0; i < count; ++i, instruction = fstep_after(instruction)) {
            if (instruction->ordered && number) {
                wait_past(job->engine, ahead, (number - 1) * count + i);
            }
            fstep_run_instruction(job, instruction, &slice);
            if (instruction->ordered) {
                __atomic_store_n(&all->progress[number % MAX_WORKERS], number * count + i + 1,
                                 __ATOMIC_RELEASE);
            }
        }
    }
    all->faults[worker] = slice.fault;
}
#else
#define CAN_TAKE_TURNS false
#define run_in_turn run_stretch
#endif

static void share_stage(fstep_job *job) {
    fstep_engine *engine = job->engine;
    const fstep_stage *stage = job->stage;
    team all;
    all.job = job;
    all.workers = fstep_min(engine->thread_count, fstep_min(stage->capacity, job->extent));
    if (stage->ordered) {
        all.workers = CAN_TAKE_TURNS ? all.workers : 1;
        all.claimed = 0;
        __builtin_memset(all.progress, 0, sizeof all.progress);
    }
    const size_t even = fstep_parts(job->extent, all.workers);
    job->slice = fstep_min(fstep_min(stage->slice, even), stage->capacity / all.workers);
    fstep_run_tasks(&engine->threads, stage->ordered ? run_in_turn : run_stretch, &all,
                    all.workers);

    engine->fault.layer = NULL;
    for (size_t worker = all.workers; worker--;) {
        if (all.faults[worker].layer) {
            engine->fault = all.faults[worker];
        }
    }
}

void fstep_set_engine_threads(fstep_engine *engine, fstep_parallel_for parallel_for, void *context,
                              size_t threads) {
    engine->threads = (fstep_threads){parallel_for, context};
    engine->thread_count = fstep_min(threads, MAX_WORKERS);
    engine->share_stage = parallel_for && threads > 1 ? share_stage : NULL;
}

void fstep_set_engine_yield(fstep_engine *engine, void (*yield)(void)) { engine->yield = yield; }
