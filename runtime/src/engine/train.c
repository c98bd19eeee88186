/* A whole step. Instructions write only to the work memory, so until the optimizer has accepted
 * the gradients nothing has changed, and after that nothing can fail. */
#include "engine.h"

static bool all_finite(const float *values, size_t count) {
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

fstep_status fstep_train(fstep_engine *engine, fstep_optimizer *optimizer,
                         const void *const *inputs, size_t rows, float *loss, fstep_report *report,
                         fstep_error *error) {
    FSTEP_TRY(find_loss(engine, FSTEP_TRAINING, inputs, rows, loss, error));
    const char *culprit = find_bad_result(engine, *loss);
    if (culprit) {
        return fstep_fail(error, FSTEP_NONFINITE_GRADIENT, culprit);
    }
    FSTEP_TRY(fstep_step(optimizer, engine->gradients, engine->weight_count, report, error));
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
