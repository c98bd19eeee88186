/* A whole step. Instructions write only to the work memory, so until the optimizer has accepted
 * the gradients nothing has changed, and after that nothing can fail. */
#include "engine.h"

#include "../optimizer/optimizer.h"

FSTEP_NO_HELIUM static bool all_finite(const float *values, size_t count) {
    bool finite = true;
    for (size_t i = 0; i < count; ++i) {
        finite &= __builtin_isfinite(values[i]);
    }
    return finite;
}

/* The name of the first tensor of this role whose gradient or next value is not finite. */
static const char *find_bad_update(const fstep_engine *engine, fstep_role role) {
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = fstep_get_program_tensor(engine->program, index)); ++index) {
        if (tensor->role == role &&
            !all_finite(engine->work + tensor->update, fstep_tensor_elements(tensor, 1))) {
            return fstep_get_program_text(engine->program, tensor->name);
        }
    }
    return NULL;
}

static const char *find_bad_result(const fstep_engine *engine, float loss) {
    return __builtin_isfinite(loss) ? find_bad_update(engine, FSTEP_ROLE_BUFFER) : "the loss";
}

static void update_buffers(fstep_engine *engine) {
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = fstep_get_program_tensor(engine->program, index)); ++index) {
        if (tensor->role == FSTEP_ROLE_BUFFER) {
            __builtin_memcpy(fstep_get_engine_values(engine, tensor), engine->work + tensor->update,
                             fstep_tensor_elements(tensor, 1) * sizeof(float));
        } else if (tensor->role == FSTEP_ROLE_COUNTER) {
            *(uint64_t *)fstep_get_engine_values(engine, tensor) += tensor->update;
        }
    }
}

static fstep_status find_loss(fstep_engine *engine, fstep_routine_kind kind,
                              const void *const *inputs, size_t rows, float *loss,
                              fstep_error *error) {
    if (!loss) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "loss");
    }
    FSTEP_TRY(fstep_run_routine(engine, kind, inputs, rows, NULL, error));
    *loss = engine->work[engine->program->routines[kind].loss];
    return FSTEP_OK;
}

/* The engine's part of a step. */
static fstep_status find_updates(fstep_engine *engine, const void *const *inputs, size_t rows,
                                 float *loss, fstep_error *error) {
    FSTEP_TRY(find_loss(engine, FSTEP_TRAINING, inputs, rows, loss, error));
    const char *culprit = find_bad_result(engine, *loss);
    return culprit ? fstep_fail(error, FSTEP_NONFINITE_GRADIENT, culprit) : FSTEP_OK;
}

fstep_status fstep_train(fstep_engine *engine, fstep_optimizer *optimizer,
                         const void *const *inputs, size_t rows, float *loss, fstep_report *report,
                         fstep_error *error) {
    if (engine && engine->sum.batches) {
        return fstep_fail(error, FSTEP_BATCHES_PENDING, "the engine");
    }
    FSTEP_TRY(find_updates(engine, inputs, rows, loss, error));
    FSTEP_TRY(fstep_step(optimizer, engine->tensors, engine->weight_count, report, error));
    update_buffers(engine);
    return FSTEP_OK;
}

fstep_status fstep_find_gradients(fstep_engine *engine, const void *const *inputs, size_t rows,
                                  float *loss, fstep_error *error) {
    FSTEP_TRY(find_loss(engine, FSTEP_TRAINING, inputs, rows, loss, error));
    if (!find_bad_result(engine, *loss) && !find_bad_update(engine, FSTEP_ROLE_WEIGHT)) {
        update_buffers(engine);
    }
    return FSTEP_OK;
}

fstep_status fstep_evaluate(fstep_engine *engine, const void *const *inputs, size_t rows,
                            float *loss, fstep_error *error) {
    return find_loss(engine, FSTEP_EVALUATION, inputs, rows, loss, error);
}

fstep_status fstep_predict(fstep_engine *engine, const void *const *inputs, size_t rows,
                           float *output, fstep_error *error) {
    if (!output || (uintptr_t)output % sizeof(float)) {
        return fstep_fail(error, FSTEP_BAD_POINTER, "the output");
    }
    return fstep_run_routine(engine, FSTEP_PREDICTION, inputs, rows, output, error);
}

/* ---- Several batches to a step ------------------------------------------------------------- */

/* Each batch must see the buffers and counters that the one before it left, so they change before
 * the step is accepted. A copy of them, which lies after the sum, undoes that if it is refused. */
typedef enum copy_action {
    MEASURE,
    KEEP,
    RESTORE
} copy_action;

/* Gives the size of the copy, in floats. */
static size_t copy_buffers(const fstep_engine *engine, copy_action action) {
    size_t floats = 0;
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = fstep_get_program_tensor(engine->program, index)); ++index) {
        if (tensor->role != FSTEP_ROLE_BUFFER && tensor->role != FSTEP_ROLE_COUNTER) {
            continue;
        }
        const size_t bytes = fstep_tensor_elements(tensor, 1) * fstep_element_bytes(tensor->dtype);
        if (action != MEASURE) {
            void *live = fstep_get_engine_values(engine, tensor);
            void *copy = engine->sum.values + engine->sum.count + floats;
            __builtin_memcpy(action == KEEP ? copy : live, action == KEEP ? live : copy, bytes);
        }
        floats = fstep_add(floats, bytes / sizeof(float));
    }
    return floats;
}

static fstep_status reserve_sum(fstep_engine *engine, fstep_optimizer *optimizer,
                                fstep_error *error) {
    FSTEP_TRY(fstep_check_idle(optimizer, error));
    size_t count = 0;
    const fstep_slot *slot = optimizer->slots;
    for (size_t i = 0; i < engine->weight_count; ++i, slot = slot->next) {
        const fstep_tensor *gradient = &engine->tensors[i];
        if (!slot || slot != fstep_find_slot(optimizer, gradient->name)) {
            return fstep_fail(error, FSTEP_OUTSIDE_SUM, gradient->name);
        }
        count += fstep_element_count(gradient);
    }
    engine->sum.count = count;
    count = fstep_add(count, copy_buffers(engine, MEASURE));
    return fstep_reserve_sums(optimizer, count, &engine->sum.values, error);
}

fstep_status fstep_accumulate(fstep_engine *engine, fstep_optimizer *optimizer,
                              const void *const *inputs, size_t rows, float *loss,
                              fstep_error *error) {
    FSTEP_TRY(find_updates(engine, inputs, rows, loss, error));
    const char *culprit = find_bad_update(engine, FSTEP_ROLE_WEIGHT);
    if (culprit) {
        return fstep_fail(error, FSTEP_NONFINITE_GRADIENT, culprit);
    }
    if (!engine->sum.batches) {
        FSTEP_TRY(reserve_sum(engine, optimizer, error));
        copy_buffers(engine, KEEP);
    }
    FSTEP_TRY(
        fstep_add_to_sum(optimizer, &engine->sum, engine->tensors, engine->weight_count, error));
    update_buffers(engine);
    return FSTEP_OK;
}

fstep_status fstep_flush(fstep_engine *engine, fstep_optimizer *optimizer, fstep_report *report,
                         fstep_error *error) {
    if (!engine || !engine->sum.batches) {
        return engine ? FSTEP_OK : fstep_fail(error, FSTEP_NULL_ARGUMENT, "engine");
    }
    fstep_take_mean(&engine->sum);
    float *mean = engine->sum.values;
    for (size_t i = 0; i < engine->weight_count; ++i) {
        const size_t count = fstep_element_count(&engine->tensors[i]);
        __builtin_memcpy(engine->tensors[i].data, mean, count * sizeof *mean);
        mean += count;
    }
    const fstep_status status =
        fstep_step(optimizer, engine->tensors, engine->weight_count, report, error);
    if (status != FSTEP_OK) {
        copy_buffers(engine, RESTORE);
    }
    return status;
}

void fstep_discard(fstep_engine *engine) {
    if (engine->sum.batches) {
        copy_buffers(engine, RESTORE);
        engine->sum.batches = 0;
    }
}

fstep_sum *fstep_get_engine_sum(fstep_engine *engine) { return &engine->sum; }
