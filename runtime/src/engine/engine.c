/* Lays an engine out in its arena. */
#include "engine.h"

#include "../base/arena.h"

/* The arena charges these sizes under any ABI, so that a desktop can plan for a device. */
enum {
    WORD = SIZE_MAX > UINT32_MAX ? 8 : 4,
    HANDLE_BYTES = 16 * WORD,
    TENSOR_BYTES = 6 * WORD,
    AXIS_BYTES = 2 * WORD
};
_Static_assert(sizeof(fstep_engine) <= HANDLE_BYTES && sizeof(fstep_tensor) <= TENSOR_BYTES,
               "the arena must charge more");

typedef struct layout {
    size_t weights;
    size_t work, handle, total; /* the first two are offsets from the aligned start */
} layout;

static layout lay_out(const fstep_program *program) {
    size_t weights = 0, work_size = 0, tables = 0;
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = fstep_get_program_tensor(program, index)); ++index) {
        if (tensor->role == FSTEP_ROLE_WEIGHT) {
            ++weights;
            tables = fstep_add(tables, TENSOR_BYTES + (size_t)tensor->rank * AXIS_BYTES);
        }
    }
    for (size_t kind = 0; kind < FSTEP_ROUTINES; ++kind) { /* they take turns */
        work_size = fstep_max(work_size, program->routines[kind].work_size);
    }
    const size_t work = fstep_round_up(program->state.size, FSTEP_LINE);
    const size_t handle = fstep_round_up(fstep_add(work, work_size * sizeof(float)), 8);
    const size_t total = fstep_add(fstep_add(handle, tables), HANDLE_BYTES + FSTEP_LINE - 1);
    return (layout){weights, work, handle, total};
}

size_t fstep_engine_bytes(const fstep_program *program) { return lay_out(program).total; }

void *fstep_get_engine_values(const fstep_engine *engine, const fstep_program_tensor *tensor) {
    return engine->state + tensor->offset;
}

float *fstep_get_engine_gradient(const fstep_engine *engine, const fstep_program_tensor *weight) {
    return engine->work + weight->update;
}

fstep_bad_index fstep_get_bad_index(const fstep_engine *engine) { return engine->fault.detail; }

static void describe_gradients(fstep_engine *engine) {
    fstep_tensor *gradient = engine->gradients;
    size_t *sizes = (size_t *)(gradient + engine->weight_count);
    const fstep_program_tensor *weight;
    for (size_t index = 0; (weight = fstep_get_program_tensor(engine->program, index)); ++index) {
        if (weight->role != FSTEP_ROLE_WEIGHT) {
            continue;
        }
        ptrdiff_t *strides = (ptrdiff_t *)(sizes + weight->rank);
        size_t stride = sizeof(float);
        for (size_t i = weight->rank; i--;) {
            const size_t axis = weight->order[i];
            sizes[axis] = weight->sizes[axis];
            strides[axis] = (ptrdiff_t)stride;
            stride *= sizes[axis];
        }
        *gradient++ = (fstep_tensor){
            .name = fstep_get_program_text(engine->program, weight->name),
            .data = fstep_get_engine_gradient(engine, weight),
            .rank = weight->rank,
            .sizes = sizes,
            .strides = strides,
        };
        sizes += 2 * weight->rank;
    }
}

fstep_status fstep_create_engine(const fstep_program *program, fstep_backend backend, void *arena,
                                 size_t size, fstep_engine **created, fstep_error *error) {
    static fstep_kernel *const *const kernels[] = FSTEP_KERNEL_TABLE(engine_kernels);
    if (!program || !arena || !created) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "fstep_create_engine");
    }
    if (!fstep_backend_usable(backend)) {
        return fstep_fail(error, FSTEP_BAD_BACKEND, "backend");
    }
    const layout parts = lay_out(program);
    FSTEP_TRY(fstep_check_room(parts.total, size, error));

    unsigned char *start = (unsigned char *)arena + (-(uintptr_t)arena & (FSTEP_LINE - 1));
    fstep_engine *engine = (void *)(start + parts.handle);
    *engine = (fstep_engine){
        .program = program,
        .kernels = kernels[fstep_choose_backend(backend)],
        .state = start,
        .work = (void *)(start + parts.work),
        .gradients = (void *)((unsigned char *)engine + HANDLE_BYTES),
        .weight_count = parts.weights,
    };
    __builtin_memcpy(start, fstep_section_start(program, program->state), program->state.size);
    describe_gradients(engine);
    *created = engine;
    return FSTEP_OK;
}
