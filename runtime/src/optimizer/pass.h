/* A pass visits every weight that has a gradient. It is cut into shares, each a task for one
 * thread.
 *
 * Shares depend on the tensors' sizes alone, and their tallies are merged in order, so the result
 * is the same however many threads take part. */
#ifndef FSTEP_PASS_H
#define FSTEP_PASS_H

#include "optimizer.h"

/* Shares are cut at multiples of this many elements from the start of a tensor. */
#define FSTEP_CHUNK 4096

/* The elements of `slot` from `begin` up to, but without, `end`. */
struct fstep_run {
    const fstep_slot *slot;
    size_t begin, end;
};

struct fstep_share {
    fstep_run run;
    size_t quota; /* weights still to visit */
    fstep_tally tally;
};

/* Moves `share->run` on by at most `most` elements, until the share is used up. */
bool fstep_next_run(fstep_share *share, size_t most);
void fstep_merge(fstep_tally *total, const fstep_tally *part);
void fstep_run_pass(const fstep_optimizer *optimizer, fstep_pass *pass, fstep_tally *total);

/* How many of the run's gradients from `at` on can be read at once. */
static inline size_t fstep_readable(const fstep_run *run, size_t at) {
    return run->slot->gather_gradient ? fstep_min(run->end - at, FSTEP_TILE) : run->end - at;
}

/* Points at `count` gradients from `begin` on: in place if they are dense, or else in `tile`. */
const float *fstep_read_gradient(const fstep_slot *slot, size_t begin, size_t count, float *tile);

#endif
