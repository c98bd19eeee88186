/* The engine's handle, and one run of a routine. */
#ifndef FSTEP_ENGINE_H
#define FSTEP_ENGINE_H

#include "../base/parallel.h"
#include "kernels/kernels.h"

typedef struct fstep_job fstep_job;

/* An index that was out of range. `layer` is NULL until there is one. */
typedef struct fstep_fault {
    const char *layer;
    fstep_bad_index detail;
} fstep_fault;

/* The arena holds the state, the work memory, and then this with its tables. */
struct fstep_engine {
    const fstep_program *program;
    fstep_kernel *const *kernels;
    unsigned char *state;
    float *work;
    fstep_tensor *tensors; /* the gradients, and then the buffers and counters */
    size_t weight_count, tensor_count;
    fstep_sum sum; /* followed by a copy of the buffers and counters from before its first batch */
    bool predicts_only, half_loaded;
    fstep_fault fault;
    fstep_threads threads;
    size_t thread_count;
    void (*yield)(void);
    /* A pointer, so that a program without threads links no code for them. */
    void (*share_stage)(fstep_job *job);
};

struct fstep_job {
    fstep_engine *engine;
    const void *const *inputs;
    size_t rows;
    void *regions[FSTEP_REGIONS];
    uint64_t noise_count;
    /* The stage under way. */
    const fstep_stage *stage;
    size_t extent, slice;
};

/* The part of a stage that a thread is working on. */
typedef struct fstep_slice {
    size_t worker; /* whose local memory it uses */
    size_t begin, count;
    fstep_fault fault;
    /* If threads share the slice: cuts a call down to this thread's part. False if it has none. */
    bool (*narrow)(const struct fstep_slice *slice, fstep_call *call);
} fstep_slice;

/* Divides, rounding up. */
static inline size_t fstep_parts(size_t whole, size_t part) { return (whole - 1) / part + 1; }

/* engine.c: fills in `tensors`, with the weights themselves unless `gradients`. */
void fstep_describe_tensors(fstep_engine *engine, bool gradients);

/* run.c */
void fstep_run_instruction(const fstep_job *job, const fstep_instruction *instruction,
                           fstep_slice *slice);
/* Runs the stage from `slice->begin` up to `end`. */
void fstep_run_slices(const fstep_job *job, fstep_slice *slice, size_t end);
fstep_status fstep_run_routine(fstep_engine *engine, fstep_routine_kind kind,
                               const void *const *inputs, size_t rows, float *output,
                               fstep_error *error);

#endif
