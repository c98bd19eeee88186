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

/* ---- Engines ------------------------------------------------------------------------------- */

typedef struct fstep_engine fstep_engine;

/* Exact for an arena of any alignment: one byte less fails. The optimizer's arena is extra. */
size_t fstep_engine_bytes(const fstep_program *program);

/* The engine lives in `arena`, and starts from the weights in the program. */
fstep_status fstep_create_engine(const fstep_program *program, fstep_backend backend, void *arena,
                                 size_t size, fstep_engine **engine, fstep_error *error);

/* `threads` is how many tasks `parallel_for` runs at once. No result depends on it. */
void fstep_set_engine_threads(fstep_engine *engine, fstep_parallel_for parallel_for, void *context,
                              size_t threads);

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

/* cdef: end */

#ifdef __cplusplus
}
#endif

#endif
