/* Runs every routine of a program, with each piece of memory allocated to the byte, so that
 * AddressSanitizer sees any stray access. The tests and the fuzzers share it. */
#include "../../../runtime/src/engine/engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

#ifndef ALLOCATE /* the fuzzers bring their own */
#define ALLOCATE(size, alignment) ((void)(alignment), malloc(size))
#define RELEASE free
#endif

enum {
    GUARD = 0xFF /* four of these are a NaN */
};

typedef struct setup {
    fstep_backend backend;
    size_t misalignment, rows;
    fstep_parallel_for parallel_for;
    void *context;
    size_t threads;
    bool wild_indices;  /* some whole numbers in the batch are out of range */
    bool regions_apart; /* so that an access from one into the next shows too */
} setup;

typedef struct outcome {
    uint32_t digest;
    unsigned refusals;
} outcome;

static void absorb(uint32_t *digest, const void *data, size_t size) {
    for (size_t i = 0; i < size; ++i) {
        *digest = (*digest ^ ((const uint8_t *)data)[i]) * 16777619u;
    }
}

static void *filled(size_t size, size_t alignment) {
    void *memory = ALLOCATE(size, alignment);
    REQUIRE(memory);
    return memset(memory, GUARD, size);
}

static size_t bytes_of(const fstep_program_tensor *tensor, size_t rows) {
    return fstep_tensor_elements(tensor, rows) * fstep_element_bytes(tensor->dtype);
}

static void *make_input(const fstep_program_tensor *input, const setup *how, uint32_t *seed) {
    void *data = filled(bytes_of(input, how->rows), fstep_element_bytes(input->dtype));
    for (size_t i = 0; i < fstep_tensor_elements(input, how->rows); ++i) {
        const int32_t random = (int32_t)((*seed = *seed * 1664525u + 1013904223u) >> 20);
        const int32_t whole = how->wild_indices ? random % 40 - 3 : random % 4;
        if (input->dtype == FSTEP_FLOAT32) {
            ((float *)data)[i] = (float)(random - 2048) / 1024;
        } else if (input->dtype == FSTEP_INT64) {
            ((int64_t *)data)[i] = whole;
        } else if (input->dtype == FSTEP_INT32) {
            ((int32_t *)data)[i] = whole;
        } else {
            ((uint8_t *)data)[i] = (uint8_t)(input->dtype == FSTEP_BOOL ? random & 1 : random);
        }
    }
    return data;
}

static uint32_t digest_of_state(const fstep_program *program, const fstep_engine *engine) {
    uint32_t digest = 0;
    const fstep_program_tensor *tensor;
    for (size_t i = program->input_count + 1; (tensor = fstep_get_program_tensor(program, i));
         ++i) {
        absorb(&digest, fstep_get_engine_values(engine, tensor), bytes_of(tensor, 1));
    }
    return digest;
}

typedef enum call_kind {
    TRAIN,
    ACCUMULATE,
    FLUSH,
    FIND_GRADIENTS,
    EVALUATE,
    PREDICT,
    CALL_KINDS
} call_kind;

/* `works` has the work memory of each routine. */
static outcome run_routines(fstep_engine *engine, fstep_optimizer *optimizer, float *const *works,
                            const void *const *inputs, size_t rows) {
    const fstep_program *program = engine->program;
    const size_t output_size =
        bytes_of(fstep_get_program_tensor(program, program->input_count), rows);
    float *output = filled(output_size, sizeof(float));
    outcome result = {0};
    for (call_kind call = TRAIN; call < CALL_KINDS; ++call) {
        const uint32_t before = digest_of_state(program, engine);
        engine->work = works[call == PREDICT    ? FSTEP_PREDICTION
                             : call == EVALUATE ? FSTEP_EVALUATION
                                                : FSTEP_TRAINING];
        float loss = 0;
        const fstep_status status =
            call == TRAIN        ? fstep_train(engine, optimizer, inputs, rows, &loss, NULL, NULL)
            : call == ACCUMULATE ? fstep_accumulate(engine, optimizer, inputs, rows, &loss, NULL)
            : call == FLUSH      ? fstep_flush(engine, optimizer, NULL, NULL)
            : call == FIND_GRADIENTS ? fstep_find_gradients(engine, inputs, rows, &loss, NULL)
            : call == EVALUATE       ? fstep_evaluate(engine, inputs, rows, &loss, NULL)
                                     : fstep_predict(engine, inputs, rows, output, NULL);
        const uint32_t after = digest_of_state(program, engine);
        REQUIRE(after == before || call == FLUSH || (!status && call < EVALUATE));
        result.refusals += status != FSTEP_OK || loss != loss;
        absorb(&result.digest, &after, sizeof after);
        absorb(&result.digest, &loss, sizeof loss);
    }
    absorb(&result.digest, output, output_size);
    RELEASE(output);
    return result;
}

/* In an arena of its own, so that the engine's ends where its allocation does. `optimizer` stays
 * NULL if it refuses the weights. */
static void *make_optimizer(const fstep_program *program, fstep_engine *engine,
                            fstep_optimizer **optimizer) {
    const fstep_config config = {.algorithm = fstep_adamw()};
    const fstep_group_spec group = {fstep_default_hyper(config.algorithm), engine->tensors,
                                    engine->weight_count, NULL};
    fstep_layout layout;
    void *arena = NULL;
    fstep_describe_tensors(engine, false);
    if (!fstep_plan(&config, &group, 1, &layout, NULL)) {
        const size_t size = layout.total + fstep_round_up(program->state.size, FSTEP_LINE);
        fstep_create(&config, &group, 1, arena = filled(size, 1), size, optimizer, NULL);
    }
    fstep_describe_tensors(engine, true);
    return arena;
}

static outcome exercise(const fstep_program *program, const setup *how) {
    const size_t size = fstep_engine_bytes(program);
    uint8_t *memory = filled(how->misalignment + size, 1), *arena = memory + how->misalignment;
    fstep_engine *engine;
    REQUIRE(fstep_create_engine(program, how->backend, arena, size - 1, &engine, NULL) ==
            FSTEP_MEMORY_ALLOCATION_FAILED);
    REQUIRE(!fstep_create_engine(program, how->backend, arena, size, &engine, NULL));
    fstep_set_engine_threads(engine, how->parallel_for, how->context, how->threads);
    float *works[FSTEP_ROUTINES] = {engine->work, engine->work, engine->work};
    if (how->regions_apart) {
        for (size_t kind = 0; kind < FSTEP_ROUTINES; ++kind) {
            works[kind] = filled(program->routines[kind].work_size * sizeof(float), sizeof(float));
        }
        engine->work = works[FSTEP_TRAINING];
        engine->state = memcpy(filled(program->state.size, sizeof(int64_t)), engine->state,
                               program->state.size);
    }
    fstep_optimizer *optimizer = NULL;
    void *optimizer_arena = make_optimizer(program, engine, &optimizer);

    void *inputs[FSTEP_MAX_INPUTS];
    uint32_t seed = 1;
    for (size_t i = 0; i < program->input_count; ++i) {
        inputs[i] = make_input(fstep_get_program_tensor(program, i), how, &seed);
    }
    const outcome result =
        run_routines(engine, optimizer, works, (const void *const *)inputs, how->rows);
    for (size_t i = 0; i < program->input_count; ++i) {
        RELEASE(inputs[i]);
    }
    for (size_t i = 0; i < how->misalignment; ++i) {
        REQUIRE(memory[i] == GUARD);
    }
    if (how->regions_apart) {
        for (size_t kind = 0; kind < FSTEP_ROUTINES; ++kind) {
            RELEASE(works[kind]);
        }
        RELEASE(engine->state);
    }
    RELEASE(optimizer_arena);
    RELEASE(memory);
    return result;
}

/* A team of threads in which each happens to finish before the next starts. */
static inline void last_task_first(void *context, fstep_task task, void *argument, size_t count) {
    (void)context;
    while (count--) {
        task(argument, count);
    }
}
