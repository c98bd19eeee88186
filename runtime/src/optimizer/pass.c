#include "pass.h"

enum {
    MAX_SHARES = 64,
    MIN_SHARE = 4 * FSTEP_CHUNK,
    MIN_PARALLEL = 1 << 17 /* a smaller step is over before a sleeping thread wakes */
};

bool fstep_next_run(fstep_share *share, size_t most) {
    fstep_run *run = &share->run;
    while (run->slot && (!run->slot->gradient || run->end == run->slot->count)) {
        run->slot = run->slot->next;
        run->end = 0;
    }
    if (!run->slot || !share->quota) {
        return false;
    }
    run->begin = run->end;
    const size_t length = fstep_round_up(fstep_min(share->quota, most), FSTEP_CHUNK);
    run->end = fstep_min(run->slot->count, run->begin + length);
    share->quota -= fstep_min(share->quota, run->end - run->begin);
    return true;
}

const float *fstep_read_gradient(const fstep_slot *slot, size_t begin, size_t count, float *tile) {
    if (!slot->gather_gradient) {
        return (const float *)slot->gradient->data + begin;
    }
    fstep_copy(FSTEP_GATHER, slot->gradient, fstep_walk_order(slot), sizeof(float), begin, count,
               tile);
    return tile;
}

void fstep_merge(fstep_tally *total, const fstep_tally *part) {
    total->sum_of_squares += part->sum_of_squares;
    if (part->safe_factor < total->safe_factor) {
        total->safe_factor = part->safe_factor;
        total->culprit = part->culprit;
    }
}

static void clear(fstep_tally *tally) {
    tally->sum_of_squares = 0;
    tally->safe_factor = 1;
    tally->culprit = NULL;
}

/* Turns a share that is used up into the next one. */
static void renew(const fstep_optimizer *optimizer, fstep_share *share) {
    const size_t even = optimizer->pending.weights / MAX_SHARES + 1;
    share->quota = even > MIN_SHARE ? even : MIN_SHARE;
    clear(&share->tally);
}

void fstep_run_pass(const fstep_optimizer *optimizer, fstep_pass *pass, fstep_tally *total) {
    clear(total);
    if (optimizer->threads.parallel_for && optimizer->pending.weights >= MIN_PARALLEL) {
        optimizer->run_in_parallel(optimizer, pass, total);
        return;
    }
    fstep_share share;
    for (share.run = (fstep_run){.slot = optimizer->slots}; share.run.slot;) {
        renew(optimizer, &share);
        pass(optimizer, &share);
        fstep_merge(total, &share.tally);
    }
}

typedef struct job {
    const fstep_optimizer *optimizer;
    fstep_pass *pass;
    fstep_share shares[MAX_SHARES];
} job;

static void visit_share(void *argument, size_t index) {
    job *work = argument;
    /* A copy, because other threads write to the same cache lines. */
    fstep_share share = work->shares[index];
    work->pass(work->optimizer, &share);
    work->shares[index].tally = share.tally;
}

static void run_in_parallel(const fstep_optimizer *optimizer, fstep_pass *pass,
                            fstep_tally *total) {
    job work;
    work.optimizer = optimizer;
    work.pass = pass;
    size_t count = 0;
    for (fstep_share share = {.run.slot = optimizer->slots}; share.run.slot;) {
        renew(optimizer, &share);
        work.shares[count++] = share;
        while (fstep_next_run(&share, SIZE_MAX)) {
        }
    }
    optimizer->threads.parallel_for(optimizer->threads.context, visit_share, &work, count);
    for (size_t i = 0; i < count; ++i) {
        fstep_merge(total, &work.shares[i].tally);
    }
}

void fstep_set_parallel_for(fstep_optimizer *optimizer, fstep_parallel_for parallel_for,
                            void *context) {
    optimizer->run_in_parallel = run_in_parallel;
    optimizer->threads = (fstep_threads){parallel_for, context};
}
