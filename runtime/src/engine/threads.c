/* Shares a stage among threads. No sum is ever shared, so the bits stay the same. */
#include "engine.h"

enum {
    MAX_WORKERS = 64,
    MAX_PARTS = 4, /* of one instruction; more would spend their time waiting for each other */
    LAST_LOOP_GRAIN = 32, /* a part of the last loop is made of whole vectors */
    PATIENCE = 20000      /* tries, which take some microseconds */
};

typedef struct team {
    const fstep_job *job;
    size_t workers;
    fstep_fault faults[MAX_WORKERS];
    size_t claimed;               /* the slices handed out, if they take turns */
    size_t progress[MAX_WORKERS]; /* of the latest slices, or of the parts of a lone one */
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

/* One of several parts into which each instruction of a lone slice is cut. */
typedef struct slice_part {
    fstep_slice slice;
    size_t number, parts;
} slice_part;

static bool outputs_move(const fstep_call *call, size_t loop) {
    bool move = true;
    for (size_t index = 0; index < call->instruction->outputs; ++index) {
        move &= fstep_strides(call->arrays[index].operand)[loop] != 0;
    }
    return move;
}

/* Cuts the first long loop whose points write to different places. Failing that, part 0 does all.
 */
static bool narrow_to_part(const fstep_slice *slice, fstep_call *call) {
    const slice_part *part = (const slice_part *)slice;
    const size_t kind = call->instruction->kernel;
    const bool can_cut = kind == FSTEP_KERNEL_MAP || kind == FSTEP_KERNEL_PRODUCT;
    for (size_t loop = 0; can_cut && loop < call->loops; ++loop) {
        const size_t grain = loop + 1 < call->loops ? 1 : LAST_LOOP_GRAIN;
        const size_t size = call->sizes[loop], share = size / part->parts / grain * grain;
        if (share > 1 && outputs_move(call, loop)) {
            const size_t begin = part->number * share;
            call->sizes[loop] = part->number + 1 < part->parts ? share : size - begin;
            for (size_t index = 0; index < call->instruction->operands; ++index) {
                fstep_array *array = &call->arrays[index];
                array->first += (ptrdiff_t)begin * fstep_strides(array->operand)[loop];
            }
            return true;
        }
    }
    return !part->number;
}

/* Twice the instructions that a part has done, plus 1 if the next is claimed. Each of these is on a
 * cache line of its own, since one thread writes it while the others watch. */
static size_t *progress_of(team *all, size_t part) {
    return &all->progress[part * (MAX_WORKERS / MAX_PARTS)];
}

static bool claim(size_t *progress, size_t instruction) {
    size_t unclaimed = 2 * instruction;
    return __atomic_load_n(progress, __ATOMIC_RELAXED) == unclaimed &&
           __atomic_compare_exchange_n(progress, &unclaimed, unclaimed + 1, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
}

/* All go through the instructions in step. A worker keeps its own part once it has claimed it, and
 * stands in for any that has not started, so that no wait depends on another thread's starting. */
static void run_together(void *argument, size_t worker) {
    team *all = argument;
    const fstep_job *job = all->job;
    slice_part part = {{.count = 1, .narrow = narrow_to_part}, .parts = all->workers};
    bool holds_own = false;
    const fstep_instruction *instruction = (const void *)(job->stage + 1);
    for (size_t i = 0; i < job->stage->instruction_count; ++i) {
        for (size_t turn = 0; turn < part.parts; ++turn) {
            part.number = (worker + turn) % part.parts;
            size_t *progress = progress_of(all, part.number);
            if ((!turn && holds_own) || claim(progress, i)) {
                fstep_run_instruction(job, instruction, &part.slice);
                __atomic_store_n(progress, 2 * (i + 1) + !turn, __ATOMIC_RELEASE);
                holds_own |= !turn;
            }
        }
        for (size_t other = 0; other < part.parts; ++other) {
            wait_past(job->engine, progress_of(all, other), 2 * i + 1);
        }
        instruction = fstep_after(instruction);
    }
    all->faults[worker] = part.slice.fault;
}
#else
#define CAN_TAKE_TURNS false
#define run_in_turn run_stretch
#define run_together run_stretch
#endif

static void share_stage(fstep_job *job) {
    fstep_engine *engine = job->engine;
    const fstep_stage *stage = job->stage;
    team all;
    all.job = job;
    all.workers = fstep_min(engine->thread_count, fstep_min(stage->capacity, job->extent));
    all.workers = stage->ordered && !CAN_TAKE_TURNS ? 1 : all.workers;
    const size_t even = fstep_parts(job->extent, all.workers);
    job->slice = fstep_min(fstep_min(stage->slice, even), stage->capacity / all.workers);
    fstep_task task = stage->ordered ? run_in_turn : run_stretch;
    if (CAN_TAKE_TURNS && stage->heavy && job->extent == 1) {
        task = run_together;
        all.workers = fstep_min(engine->thread_count, MAX_PARTS);
    }
    all.claimed = 0;
    __builtin_memset(all.progress, 0, sizeof all.progress);
    fstep_run_tasks(&engine->threads, task, &all, all.workers);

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
