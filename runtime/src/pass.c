#include "pass.h"

enum {
    MAX_SHARES = 64,
    MIN_SHARE = 4 * FSTEP_CHUNK,
    MIN_PARALLEL = 1 << 17 /* a smaller step is over before a sleeping thread wakes */
};

static const fstep_tally NOTHING = {.safe_factor = 1};

bool fstep_next_run(fstep_share *share) {
    fstep_run *run = &share->run;
    while (run->slot && (!run->slot->gradient || run->end == run->slot->count)) {
        *run = (fstep_run){.slot = run->slot->next};
    }
    if (!run->slot || !share->quota) {
        return false;
    }
    run->begin = run->end;
    run->end = fstep_min(run->slot->count, run->begin + fstep_round_up(share->quota, FSTEP_CHUNK));
    share->quota -= fstep_min(share->quota, run->end - run->begin);
    return true;
}

void fstep_merge(fstep_tally *total, fstep_tally part) {
    total->sum_of_squares += part.sum_of_squares;
    if (part.safe_factor < total->safe_factor) {
        total->safe_factor = part.safe_factor;
        total->culprit = part.culprit;
    }
}

static fstep_share share_after(const fstep_optimizer *optimizer, fstep_run run) {
    const size_t even = optimizer->pending.weights / MAX_SHARES + 1;
    return (fstep_share){run, even > MIN_SHARE ? even : MIN_SHARE, NOTHING};
}

fstep_tally fstep_run_pass(const fstep_optimizer *optimizer, fstep_pass *pass) {
    if (optimizer->parallel_for && optimizer->pending.weights >= MIN_PARALLEL) {
        return optimizer->run_in_parallel(optimizer, pass);
    }
    fstep_tally total = NOTHING;
    for (fstep_share share = {.run.slot = optimizer->slots}; share.run.slot;) {
        share = share_after(optimizer, share.run);
        pass(optimizer, &share);
        fstep_merge(&total, share.tally);
    }
    return total;
}

typedef struct job {
    const fstep_optimizer *optimizer;
    fstep_pass *pass;
    fstep_share shares[MAX_SHARES];
} job;

static void visit_share(void *argument, size_t index) {
    job *work = argument;
    fstep_share share =
        work->shares[index]; /* its neighbours' cache lines belong to other threads */
    work->pass(work->optimizer, &share);
    work->shares[index].tally = share.tally;
}

static fstep_tally run_in_parallel(const fstep_optimizer *optimizer, fstep_pass *pass) {
    job work;
    work.optimizer = optimizer;
    work.pass = pass;
    size_t count = 0;
    for (fstep_share share = {.run.slot = optimizer->slots}; share.run.slot;) {
        share = work.shares[count++] = share_after(optimizer, share.run);
        while (fstep_next_run(&share)) {
        }
    }
    optimizer->parallel_for(optimizer->parallel_context, visit_share, &work, count);
    fstep_tally total = NOTHING;
    for (size_t i = 0; i < count; ++i) {
        fstep_merge(&total, work.shares[i].tally);
    }
    return total;
}

void fstep_set_parallel_for(fstep_optimizer *optimizer, fstep_parallel_for parallel_for,
                            void *context) {
    optimizer->run_in_parallel = run_in_parallel;
    optimizer->parallel_for = parallel_for;
    optimizer->parallel_context = context;
}
