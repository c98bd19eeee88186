/* Lays an engine out in its arena. */
#include "engine.h"

#include "../base/arena.h"

/* The arena charges these sizes under any ABI, so that the header's macro is exact. */
enum {
    HANDLE_BYTES = FSTEP_ENGINE_RECORD_BYTES(0, 0),
    TENSOR_BYTES = FSTEP_ENGINE_RECORD_BYTES(1, 0) - HANDLE_BYTES,
    AXIS_BYTES = FSTEP_ENGINE_RECORD_BYTES(0, 1) - HANDLE_BYTES
};
_Static_assert(sizeof(fstep_engine) <= HANDLE_BYTES && sizeof(fstep_tensor) <= TENSOR_BYTES,
               "update firmstep_engine.h");

typedef struct layout {
    size_t weights, tensors;
    size_t work, handle, total; /* the first two are offsets from the aligned start */
} layout;

/* A weight, buffer or counter. These follow the inputs and the output. NULL past the last. */
static const fstep_program_tensor *state_tensor(const fstep_program *program, size_t index) {
    return fstep_get_program_tensor(program, program->input_count + 1 + index);
}

static layout lay_out(const fstep_program *program, bool predicts_only) {
    size_t weights = 0, tensors = 0, work_size = 0, tables = 0;
    const fstep_program_tensor *tensor;
    while ((tensor = state_tensor(program, tensors))) {
        ++tensors;
        weights += tensor->role == FSTEP_ROLE_WEIGHT;
        tables = fstep_add(tables, TENSOR_BYTES + (size_t)tensor->rank * AXIS_BYTES);
    }
    for (size_t kind = predicts_only ? FSTEP_PREDICTION : 0; kind < FSTEP_ROUTINES; ++kind) {
        work_size = fstep_max(work_size, program->routines[kind].work_size); /* they take turns */
    }
    const size_t work = fstep_round_up(program->state.size, FSTEP_LINE);
    const size_t handle = fstep_round_up(fstep_add(work, work_size * sizeof(float)), 8);
    const size_t total = fstep_add(fstep_add(handle, tables), HANDLE_BYTES + FSTEP_LINE - 1);
    return (layout){weights, tensors, work, handle, total};
}

size_t fstep_engine_bytes(const fstep_program *program) { return lay_out(program, false).total; }

size_t fstep_predictor_bytes(const fstep_program *program) { return lay_out(program, true).total; }

void *fstep_get_engine_values(const fstep_engine *engine, const fstep_program_tensor *tensor) {
    return engine->state + tensor->offset;
}

float *fstep_get_engine_gradient(const fstep_engine *engine, const fstep_program_tensor *weight) {
    return engine->work + weight->update;
}

fstep_bad_index fstep_get_bad_index(const fstep_engine *engine) { return engine->fault.detail; }

/* Fills in all of `described` but its data. `axes` is room for its sizes and its strides. */
static void describe(const fstep_program *program, const fstep_program_tensor *tensor, size_t *axes,
                     fstep_tensor *described) {
    ptrdiff_t *strides = (ptrdiff_t *)(axes + tensor->rank);
    size_t stride = fstep_element_bytes(tensor->dtype);
    for (size_t i = tensor->rank; i--;) {
        const size_t axis = tensor->order[i];
        axes[axis] = tensor->sizes[axis];
        strides[axis] = (ptrdiff_t)stride;
        stride *= axes[axis];
    }
    const char *name = fstep_get_program_text(program, tensor->name);
    *described = (fstep_tensor){name, NULL, tensor->dtype, tensor->rank, axes, strides};
}

void fstep_describe_tensors(fstep_engine *engine, bool gradients) {
    const fstep_program *program = engine->program;
    fstep_tensor *weight = engine->tensors, *other = weight + engine->weight_count;
    size_t *axes = (size_t *)(engine->tensors + engine->tensor_count);
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = state_tensor(program, index)); ++index) {
        const bool is_weight = tensor->role == FSTEP_ROLE_WEIGHT;
        fstep_tensor *described = is_weight ? weight++ : other++;
        describe(program, tensor, axes, described);
        described->data = is_weight && gradients ? fstep_get_engine_gradient(engine, tensor)
                                                 : fstep_get_engine_values(engine, tensor);
        axes += 2 * tensor->rank;
    }
}

static fstep_status create(const fstep_program *program, fstep_backend backend, bool predicts_only,
                           void *arena, size_t size, fstep_engine **created, fstep_error *error) {
    static fstep_kernel *const *const kernels[] = FSTEP_KERNEL_TABLE(engine_kernels);
    if (!program || !arena || !created) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "the engine");
    }
    if (!fstep_backend_usable(backend)) {
        return fstep_fail(error, FSTEP_BAD_BACKEND, "backend");
    }
    const layout parts = lay_out(program, predicts_only);
    FSTEP_TRY(fstep_check_room(parts.total, size, error));

    unsigned char *start = (unsigned char *)arena + (-(uintptr_t)arena & (FSTEP_LINE - 1));
    fstep_engine *engine = (void *)(start + parts.handle);
    *engine = (fstep_engine){
        .program = program,
        .kernels = kernels[fstep_choose_backend(backend)],
        .state = start,
        .work = (void *)(start + parts.work),
        .tensors = (void *)((unsigned char *)engine + HANDLE_BYTES),
        .weight_count = parts.weights,
        .tensor_count = parts.tensors,
        .predicts_only = predicts_only,
    };
    __builtin_memcpy(start, fstep_section_start(program, program->state), program->state.size);
    fstep_describe_tensors(engine, !predicts_only);
    *created = engine;
    return FSTEP_OK;
}

fstep_status fstep_create_engine(const fstep_program *program, fstep_backend backend, void *arena,
                                 size_t size, fstep_engine **engine, fstep_error *error) {
    return create(program, backend, false, arena, size, engine, error);
}

fstep_status fstep_create_predictor(const fstep_program *program, fstep_backend backend,
                                    void *arena, size_t size, fstep_engine **engine,
                                    fstep_error *error) {
    return create(program, backend, true, arena, size, engine, error);
}

/* Plans for one weight at a time, since there is no arena yet to hold a table of them all. */
static fstep_status check_room_to_train(const fstep_program *program, const fstep_config *config,
                                        const fstep_hyper *hyper, size_t size, fstep_error *error) {
    size_t required = fstep_add(fstep_engine_bytes(program), FSTEP_FIXED_BYTES(1));
    size_t axes[2 * FSTEP_MAX_RANK];
    fstep_tensor weight;
    const fstep_group_spec alone = {*hyper, &weight, 1, NULL};
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = fstep_get_program_tensor(program, index)); ++index) {
        if (tensor->role == FSTEP_ROLE_WEIGHT) {
            fstep_layout parts;
            describe(program, tensor, axes, &weight);
            FSTEP_TRY(fstep_plan(config, &alone, 1, &parts, error));
            required = fstep_add(required, parts.total - parts.fixed);
        }
    }
    return fstep_check_room(required, size, error);
}

fstep_status fstep_create_trainer(const fstep_program *program, const fstep_config *config,
                                  const fstep_hyper *hyper, void *arena, size_t size,
                                  fstep_engine **created, fstep_optimizer **optimizer,
                                  fstep_error *error) {
    if (!program || !config || !hyper || !created || !optimizer) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "the trainer");
    }
    FSTEP_TRY(check_room_to_train(program, config, hyper, size, error));
    const size_t own = fstep_engine_bytes(program);
    fstep_engine *engine;
    FSTEP_TRY(fstep_create_engine(program, config->backend, arena, own, &engine, error));
    fstep_describe_tensors(engine, false);
    const fstep_group_spec group = {*hyper, engine->tensors, engine->weight_count, NULL};
    FSTEP_TRY(fstep_create(config, &group, 1, (char *)arena + own, size - own, optimizer, error));
    fstep_describe_tensors(engine, true);
    *created = engine;
    return FSTEP_OK;
}
