/* The interpreter: checks a batch, then calls a kernel for each instruction of each stage. */
#include "engine.h"

/* With eight channels or fewer, AVX-512's vectors would be half empty, and AVX2's are quicker.
 * A map packs rows of fewer than eight side by side, and so fills any vector. */
static fstep_kernel *kernel_for(const fstep_engine *engine, const fstep_call *call) {
    const size_t kind = call->instruction->kernel;
#if FSTEP_HAS_AVX
    const size_t channels = call->sizes[call->loops - 1];
    if (engine->kernels == fstep_engine_kernels_avx512 &&
        (channels == 8 || (channels < 8 && kind != FSTEP_KERNEL_MAP))) {
        return fstep_engine_kernels_avx2[kind];
    }
#endif
    return engine->kernels[kind];
}

void fstep_run_instruction(const fstep_job *job, const fstep_instruction *instruction,
                           fstep_slice *slice) {
    const size_t split = instruction->split;
    const uint32_t *sizes = fstep_loop_sizes(instruction);
    fstep_call call;
    call.instruction = instruction;
    call.loops = instruction->loops;
    call.continues = instruction->ordered && slice->begin;
    call.noise_count = job->noise_count;
    for (size_t loop = 0; loop < call.loops; ++loop) {
        const size_t rows = instruction->per_row >> loop & 1 ? job->rows : 1;
        call.sizes[loop] = sizes[loop] * (loop == split ? slice->count : rows);
    }
    for (size_t index = 0; index < instruction->operands; ++index) {
        const fstep_operand *operand = fstep_operand_at(instruction, index);
        fstep_array *array = &call.arrays[index];
        array->operand = operand;
        array->region = operand->region == FSTEP_REGION_INPUT ? (void *)job->inputs[operand->number]
                                                              : job->regions[operand->region];
        array->first = (ptrdiff_t)operand->offset;
        if (operand->region == FSTEP_REGION_LOCAL) {
            const size_t share = slice->worker * job->stage->local_size + operand->number;
            array->first += (ptrdiff_t)(job->stage->local_offset + share * job->slice);
        } else if (split < call.loops) {
            array->first +=
                (ptrdiff_t)(slice->begin * sizes[split]) * fstep_strides(operand)[split];
        }
    }
    if (slice->narrow && !slice->narrow(slice, &call)) {
        return;
    }
    if (!kernel_for(job->engine, &call)(&call) && !slice->fault.layer) {
        slice->fault.layer = fstep_get_program_text(job->engine->program, instruction->layer);
        slice->fault.detail = (fstep_bad_index){call.bad_index, (uint32_t)call.sizes[0]};
    }
}

void fstep_run_slices(const fstep_job *job, fstep_slice *slice, size_t end) {
    for (size_t slices = fstep_parts(end - slice->begin, job->slice); slices; --slices) {
        slice->count = fstep_parts(end - slice->begin, slices); /* as even as can be */
        const fstep_instruction *instruction = (const void *)(job->stage + 1);
        for (size_t left = job->stage->instruction_count; left; --left) {
            fstep_run_instruction(job, instruction, slice);
            instruction = fstep_after(instruction);
        }
        slice->begin += slice->count;
    }
}

static void run_stage(fstep_job *job) {
    const fstep_stage *stage = job->stage;
    job->extent = stage->extent * (stage->per_row ? job->rows : 1);
    if (stage->threaded && job->engine->share_stage) {
        job->engine->share_stage(job);
        return;
    }
    fstep_slice slice = {0};
    job->slice = fstep_min(stage->slice, stage->capacity);
    fstep_run_slices(job, &slice, job->extent);
    job->engine->fault = slice.fault;
}

static const void *end_of(const fstep_stage *stage) {
    const void *next = stage + 1;
    for (size_t left = stage->instruction_count; left; --left) {
        next = fstep_after(next);
    }
    return next;
}

/* Kernels compute in float32, so a larger whole number would silently lose its last digits. */
static bool is_exact(const fstep_program_tensor *input, const void *data, size_t rows) {
    if (input->dtype != FSTEP_INT64 && input->dtype != FSTEP_INT32) {
        return true;
    }
    bool exact = true;
    for (size_t i = fstep_tensor_elements(input, rows); i--;) {
        const int64_t value =
            input->dtype == FSTEP_INT64 ? ((const int64_t *)data)[i] : ((const int32_t *)data)[i];
        exact &= value >= -FSTEP_MAX_WHOLE && value <= FSTEP_MAX_WHOLE;
    }
    return exact;
}

static fstep_status check_batch(const fstep_program *program, const fstep_routine *routine,
                                const void *const *inputs, size_t rows, fstep_error *error) {
    if (!routine->code.size) {
        return fstep_fail(error, FSTEP_NO_ROUTINE, "the program");
    }
    if (rows < routine->fewest_rows || rows > program->most_rows) {
        return fstep_fail(error, FSTEP_BAD_ROWS, "the batch");
    }
    for (size_t index = 0; index < program->input_count; ++index) {
        if (!(routine->inputs >> index & 1)) {
            continue;
        }
        const fstep_program_tensor *input = fstep_get_program_tensor(program, index);
        const char *name = fstep_get_program_text(program, input->name);
        if (!inputs[index] || (uintptr_t)inputs[index] % fstep_element_bytes(input->dtype)) {
            return fstep_fail(error, FSTEP_BAD_POINTER, name);
        }
        if (!is_exact(input, inputs[index], rows)) {
            return fstep_fail(error, FSTEP_INEXACT_INPUT, name);
        }
    }
    return FSTEP_OK;
}

fstep_status fstep_run_routine(fstep_engine *engine, fstep_routine_kind kind,
                               const void *const *inputs, size_t rows, float *output,
                               fstep_error *error) {
    if (!engine || !inputs) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, engine ? "inputs" : "engine");
    }
    if (engine->half_loaded || (engine->predicts_only && kind != FSTEP_PREDICTION)) {
        return engine->half_loaded ? fstep_fail(error, FSTEP_HALF_LOADED, NULL)
                                   : fstep_fail(error, FSTEP_PREDICTS_ONLY, "the engine");
    }
    const fstep_program *program = engine->program;
    const fstep_routine *routine = &program->routines[kind];
    FSTEP_TRY(check_batch(program, routine, inputs, rows, error));

    fstep_job job = {.engine = engine, .inputs = inputs, .rows = rows};
    job.regions[FSTEP_REGION_WORK] = job.regions[FSTEP_REGION_LOCAL] = engine->work;
    job.regions[FSTEP_REGION_OUTPUT] = output;
    job.regions[FSTEP_REGION_STATE] = engine->state;
    job.regions[FSTEP_REGION_CONSTANT] = (void *)fstep_section_start(program, program->constants);
    __builtin_memcpy(&job.noise_count, engine->state + program->noise_count, sizeof(uint64_t));

    const char *code = fstep_section_start(program, routine->code);
    for (const void *next = code; next != code + routine->code.size; next = end_of(job.stage)) {
        job.stage = next;
        run_stage(&job);
        if (engine->fault.layer) {
            return fstep_fail(error, FSTEP_BAD_INDEX, engine->fault.layer);
        }
    }
    return FSTEP_OK;
}
