/* firmstep's engine: runs a compiled model forward and backward inside a fixed arena.
 *
 * The rules of firmstep.h hold here too. Nothing is allocated, a call that fails has changed no
 * weight, buffer or counter, and calls on one engine must not overlap. */
#ifndef FIRMSTEP_ENGINE_H
#define FIRMSTEP_ENGINE_H

#include "firmstep_program.h"

#ifdef __cplusplus
extern "C" {
#endif

/* cdef: begin */

/* ---- Programs ------------------------------------------------------------------------------ */

/* Verifies `data`, which must be aligned to 4 bytes and must not change while it is in use.
 * A program that passes touches only its own bytes, its arena, the batch and the output. */
fstep_status fstep_open_program(const void *data, size_t size, const fstep_program **program,
                                fstep_error *error);

/* The inputs, the output, and then the weights, buffers and counters. NULL past the last. */
const fstep_program_tensor *fstep_get_program_tensor(const fstep_program *program, size_t index);
const char *fstep_get_program_text(const fstep_program *program, uint32_t offset);

/* What a program asks of the runtime: a bit for each kernel, function, dtype and region in it.
 * A build has only what src/engine/linked.h lists, and refuses a program that needs more. */
typedef struct fstep_needs {
    uint32_t kernels, functions, dtypes, regions;
    uint32_t slots; /* a count: the most in one instruction. It decides the size of the stack */
} fstep_needs;

fstep_needs fstep_get_needs(const fstep_program *program);

/* ---- Engines ------------------------------------------------------------------------------- */

typedef struct fstep_engine fstep_engine;

/* Exact for an arena of any alignment: one byte less fails. The optimizer's arena is extra. */
size_t fstep_engine_bytes(const fstep_program *program);

/* The engine lives in `arena`, and starts from the weights in the program. */
fstep_status fstep_create_engine(const fstep_program *program, fstep_backend backend, void *arena,
                                 size_t size, fstep_engine **engine, fstep_error *error);

/* An engine, and in the rest of the same arena an optimizer for all of its weights. */
fstep_status fstep_create_trainer(const fstep_program *program, const fstep_config *config,
                                  const fstep_hyper *hyper, void *arena, size_t size,
                                  fstep_engine **engine, fstep_optimizer **optimizer,
                                  fstep_error *error);

/* An engine that can only load weights and predict, in a smaller arena. */
size_t fstep_predictor_bytes(const fstep_program *program);
fstep_status fstep_create_predictor(const fstep_program *program, fstep_backend backend,
                                    void *arena, size_t size, fstep_engine **engine,
                                    fstep_error *error);

/* `threads` is how many tasks `parallel_for` runs at once. No result depends on it. */
void fstep_set_engine_threads(fstep_engine *engine, fstep_parallel_for parallel_for, void *context,
                              size_t threads);
/* Optional. A thread that waits for another calls `yield`, which should give up the CPU. */
void fstep_set_engine_yield(fstep_engine *engine, void (*yield)(void));

/* The memory of a weight, buffer or counter, and that of a weight's gradient. Gradients last until
 * the next call that runs the model. */
void *fstep_get_engine_values(const fstep_engine *engine, const fstep_program_tensor *tensor);
float *fstep_get_engine_gradient(const fstep_engine *engine, const fstep_program_tensor *weight);

/* ---- Running ------------------------------------------------------------------------------- */

/* `inputs` points to each of the program's inputs: row-major, of its dtype, and with `rows` rows.
 * One that the call does not read, such as the labels in a prediction, may be NULL. */

/* A whole step, or none of it. The optimizer must hold all of the engine's weights. `report` may be
 * NULL. `loss` is also filled in when the step is refused for its numbers. */
fstep_status fstep_train(fstep_engine *engine, fstep_optimizer *optimizer,
                         const void *const *inputs, size_t rows, float *loss, fstep_report *report,
                         fstep_error *error);

/* Leaves the gradients for the caller. Buffers and counters move on only if all is finite. */
fstep_status fstep_find_gradients(fstep_engine *engine, const void *const *inputs, size_t rows,
                                  float *loss, fstep_error *error);

/* These two run the model in evaluation mode. */
fstep_status fstep_evaluate(fstep_engine *engine, const void *const *inputs, size_t rows,
                            float *loss, fstep_error *error);
fstep_status fstep_predict(fstep_engine *engine, const void *const *inputs, size_t rows,
                           float *output, fstep_error *error);

/* After FSTEP_BAD_INDEX, whose subject is the layer: the index, and what it had to be below. */
typedef struct fstep_bad_index {
    float index;
    uint32_t limit;
} fstep_bad_index;

fstep_bad_index fstep_get_bad_index(const fstep_engine *engine);

/* ---- Several batches to a step ------------------------------------------------------------- */

/* Adds a batch's gradients to a sum in the optimizer's arena, and moves the buffers and counters
 * on. A batch that is refused changes nothing, and those before it stay pending. The optimizer must
 * hold the engine's weights first and in their order, as one from fstep_create_trainer does. */
fstep_status fstep_accumulate(fstep_engine *engine, fstep_optimizer *optimizer,
                              const void *const *inputs, size_t rows, float *loss,
                              fstep_error *error);

/* Steps with the mean of the pending batches, if there are any. A refusal discards them. */
fstep_status fstep_flush(fstep_engine *engine, fstep_optimizer *optimizer, fstep_report *report,
                         fstep_error *error);

/* Drops the pending batches, and puts the buffers and counters back as they were before them. */
void fstep_discard(fstep_engine *engine);

/* The sum of the gradients. Its `batches` says how many are pending. */
fstep_sum *fstep_get_engine_sum(fstep_engine *engine);

/* ---- Checkpoints --------------------------------------------------------------------------- */

/* fstep_store_save and fstep_store_load, with the buffers and counters. `properties` are your own,
 * if any. A save is refused while batches are pending, and a load drops them. */
fstep_status fstep_save_engine(fstep_engine *engine, const fstep_optimizer *optimizer,
                               const fstep_property *properties, size_t count,
                               const fstep_medium *store, fstep_error *error);

/* The optimizer keeps its own hyperparameters and clipping. It may be NULL, as for a predictor. */
fstep_status fstep_load_engine(fstep_engine *engine, fstep_optimizer *optimizer,
                               const fstep_property *properties, size_t count,
                               const fstep_medium *store, fstep_error *error);

/* cdef: end */

/* What fstep_engine_bytes and fstep_predictor_bytes give, as a constant. `tensors` and `axes` count
 * those of the weights, buffers and counters. Only generated headers should use it: it may change.
 */
#define FSTEP_ENGINE_BYTES(state_bytes, work_floats, tensors, axes)                                \
    (FSTEP_LINE - 1 + FSTEP_ROUND_UP(state_bytes, FSTEP_LINE) +                                    \
     FSTEP_ROUND_UP(4ULL * (work_floats), 8) + FSTEP_ENGINE_RECORD_BYTES(tensors, axes))
#define FSTEP_ENGINE_RECORD_BYTES(tensors, axes)                                                   \
    (sizeof(size_t) * (20 + 6 * (tensors) + 2 * (axes)))

#ifdef __cplusplus
}
#endif

#endif
