/* Builds a program of one instruction, in regions as small as the verifier allows, and runs it.
 * Unlike damage to a whole program, this soon finds what a kernel assumes and nobody checks. */
#include "programs.h"

#include "../../runtime/src/engine/kernels/shortcuts.inc"

enum {
    CODE_WORDS = 512,
    MOST_FLOATS = 1 << 18,
    MOST_POINTS = 1 << 17
};

/* The state and the constants follow it, behind a poisoned gap. */
typedef struct file {
    fstep_program header;
    fstep_program_tensor input, output;
    char text[4];
    fstep_stage stage;
    uint32_t code[CODE_WORDS];
} file;

typedef struct dice {
    const uint8_t *next, *end;
} dice;

static uint8_t roll(dice *d, unsigned sides) { return d->next == d->end ? 0 : *d->next++ % sides; }

/* Mostly small, and sometimes just past the length of a vector, a list or a tile. */
static uint32_t roll_size(dice *d) {
    static const uint32_t edges[] = {15, 16, 17, 31, 32, 33, 48, 64, 65, 128, 257, 289, 700, 8200};
    const unsigned face = roll(d, 50);
    return face < 36 ? 1 + face / 6 * (face % 6) % 10 : edges[face - 36];
}

/* `dense` is the stride at which this loop would continue the loops after it. */
static int32_t roll_stride(dice *d, uint32_t size, uint32_t dense) {
    const unsigned face = roll(d, 10);
    const int32_t any = (int32_t)roll_size(d), unused = size == 1 ? INT32_MIN + any - 1 : any;
    const int32_t strides[] = {
        (int32_t)dense, (int32_t)dense, (int32_t)dense, 0, 0, 0, 1, -any, unused, any};
    return strides[face];
}

/* Over all slices together. */
static uint32_t whole_size(const file *f, size_t loop) {
    const fstep_instruction *instruction = (const void *)f->code;
    const bool is_split = loop == instruction->split;
    const bool per_row = is_split ? f->stage.per_row : instruction->per_row >> loop & 1;
    return fstep_loop_sizes(instruction)[loop] * (is_split ? f->stage.extent : 1) *
           (per_row ? f->header.most_rows : 1);
}

/* The offset is the least that its negative strides allow. If there is a `model`, the operand
 * mostly has the layout that it takes. Returns what follows the operand. */
static void *write_operand(dice *d, file *f, const shortcut *model, size_t index,
                           fstep_operand *operand) {
    static const uint16_t dtypes[] = {FSTEP_FLOAT32, FSTEP_BFLOAT16, FSTEP_INT8, FSTEP_INT32,
                                      FSTEP_INT64,   FSTEP_UINT8,    FSTEP_BOOL};
    const fstep_instruction *instruction = (const void *)f->code;
    const bool conforms = model && roll(d, 8) != 7;
    const unsigned region = conforms && roll(d, 4) != 3
                                ? FSTEP_REGION_WORK
                                : roll(d, index < instruction->outputs ? 3 : FSTEP_REGIONS);
    *operand = (fstep_operand){(uint16_t)region, FSTEP_FLOAT32, 0, 0};
    if (region >= FSTEP_REGION_STATE && region <= FSTEP_REGION_INPUT && roll(d, 2)) {
        operand->dtype = dtypes[roll(d, sizeof dtypes / sizeof *dtypes)];
    }
    if (region == FSTEP_REGION_INPUT) {
        f->input.dtype = (uint8_t)operand->dtype;
    } else {
        operand->number = roll(d, 4);
    }
    int32_t *strides = (int32_t *)(operand + 1);
    uint32_t dense = 1;
    for (size_t loop = instruction->loops; loop--;) {
        const uint32_t size = whole_size(f, loop);
        strides[loop] = roll_stride(d, size, dense);
        if (conforms && loop + 1 == instruction->loops) {
            strides[loop] = 1;
        } else if (conforms && loop + 2 == instruction->loops && model->per_channel >> index & 1) {
            strides[loop] = 0;
        }
        dense *= strides[loop] ? size : 1;
        operand->offset -= strides[loop] < 0 ? (size - 1) * (uint32_t)strides[loop] : 0;
    }
    return strides + instruction->loops;
}

/* Temporaries first, and then each output. Most arguments are inputs or earlier results. */
static void write_operations(dice *d, const fstep_instruction *map, fstep_operation *operation) {
    const unsigned inputs = map->operands - map->outputs,
                   temporaries = map->operations - map->outputs;
    for (unsigned done = 0; done < map->operations; ++done, ++operation) {
        const bool is_output = done >= temporaries;
        operation->function = is_output && roll(d, 2) ? roll(d, 2) : roll(d, FSTEP_FUNCTIONS);
        operation->result = (uint8_t)(is_output ? done - temporaries : map->operands + done);
        for (size_t k = 0; k < sizeof operation->arguments; ++k) {
            const uint8_t sound = map->outputs + roll(d, inputs + fstep_min(done, temporaries));
            operation->arguments[k] = roll(d, 32) == 31 ? roll(d, FSTEP_MAX_SLOTS) : sound;
        }
    }
}

/* Returns how many points its loops have. */
static double write_instruction(dice *d, file *f) {
    fstep_instruction *i = (void *)f->code;
    i->kernel = roll(d, FSTEP_KERNELS);
    const bool is_map = i->kernel == FSTEP_KERNEL_MAP;
    i->loops = 1 + roll(d, roll(d, 8) == 7 ? FSTEP_MAX_LOOPS : 5);
    i->outputs = is_map ? 1 + roll(d, 5) : 1 + (i->kernel == FSTEP_KERNEL_PICK);
    i->operands = is_map ? i->outputs + 1 + roll(d, 7) : 3 + (i->kernel == FSTEP_KERNEL_PRODUCT);
    i->operations = is_map ? i->outputs + roll(d, 5) : 0;
    const shortcut *model = is_map && roll(d, 2) ? &shortcuts[roll(d, SHORTCUTS)] : NULL;
    if (model) {
        i->outputs = model->outputs, i->operands = model->operands, i->operations = model->count;
    }
    i->temporaries = roll(d, FSTEP_MAX_SLOTS + 2u - i->operands);
    i->split = roll(d, i->loops + 1u);
    i->ordered = f->stage.ordered;
    i->per_row = roll(d, 4);
    double points = 1;
    uint32_t *sizes = (uint32_t *)(i + 1);
    for (size_t loop = 0; loop < i->loops; ++loop) {
        sizes[loop] = roll_size(d);
        points *= whole_size(f, loop);
    }
    void *next = sizes + i->loops;
    for (size_t index = 0; index < i->operands; ++index) {
        next = write_operand(d, f, model, index, next);
    }
    if (model) {
        memcpy(next, model->operations, model->count * sizeof *model->operations);
    } else if (is_map) {
        write_operations(d, i, next);
    }
    f->header.routines[FSTEP_PREDICTION].code.size = sizeof f->stage + fstep_instruction_bytes(i);
    return points;
}

static bool is_sound(const file *f) { return fstep_routine_is_sound(&f->header, FSTEP_PREDICTION); }

/* To the least that is sound, from a value that is. */
static void shrink(file *f, uint32_t *size) {
    for (uint32_t step = MOST_FLOATS * 4; step; step /= 2) {
        if (*size > step) {
            *size -= step;
            *size += is_sound(f) ? 0 : step;
        }
    }
}

/* What a take or an unpick finds in the state and the constants: an index at or near an edge. */
static float roll_index(dice *d, const file *f) {
    const float limit = (float)whole_size(f, 0), any = (float)roll_size(d);
    const float indices[] = {limit - 1, limit - 0.5f, limit, any - 1, 0, -0.5f, -1, 0x1p31f};
    return indices[roll(d, sizeof indices / sizeof *indices)];
}

static void run(file *f, float index, const setup *how) {
    enum {
        GAP = 256
    };
    fstep_section *state = &f->header.state, *constants = &f->header.constants;
    state->size = (uint32_t)fstep_max(state->size, sizeof(int64_t)); /* the count for noise */
    constants->offset = (uint32_t)fstep_round_up(state->offset + state->size, 8) + GAP;
    const size_t size = f->header.size = constants->offset + constants->size;
    char *copy = memcpy(filled(size, 4), f, sizeof *f);
    for (size_t at = sizeof *f; at < size; ++at) {
        copy[at] = ((const char *)&index)[at % sizeof index];
    }
    const fstep_program *program = seal_and_open((void *)copy, size);
    if (program) {
        ASAN_POISON_MEMORY_REGION(copy + constants->offset - GAP, GAP);
        exercise(program, how);
    }
    RELEASE(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const fstep_section text = {offsetof(file, text), 4};
    const fstep_routine empty = {{offsetof(file, stage), 0}, .work_size = 1, .fewest_rows = 1};
    file f = {
        .header = {{0x89, 'F', 'P', 'R', 'O', 'G', '\r', '\n'},
                   FSTEP_PROGRAM_VERSION,
                   .input_count = 1,
                   .text = text,
                   .notes = text,
                   .tensors = {offsetof(file, input), 2 * sizeof f.input},
                   .state = {sizeof f, MOST_FLOATS},
                   .constants = {0, MOST_FLOATS},
                   .routines = {empty, empty, empty}},
        .input = {.role = FSTEP_ROLE_INPUT, .rank = 1, .sizes = {MOST_FLOATS}},
        .output = {.role = FSTEP_ROLE_OUTPUT, .rank = 1, .sizes = {MOST_FLOATS}},
        .stage = {.instruction_count = 1, .threaded = 1, .local_size = MOST_FLOATS / 4},
    };
    dice d = {data, data + size};
    setup how = {.parallel_for = last_task_first, .regions_apart = true};
    how.backend = roll(&d, FSTEP_AVX512 + 1);
    how.threads = roll(&d, 6);
    how.wild_indices = roll(&d, 2);
    f.header.most_rows = 1u + roll(&d, 3);
    how.rows = f.header.most_rows - roll(&d, f.header.most_rows);
    f.input.per_row = roll(&d, 2);
    f.output.per_row = roll(&d, 2);
    f.stage.extent = 1u + roll(&d, 5);
    f.stage.per_row = roll(&d, 2);
    f.stage.slice = 1u + roll(&d, 4);
    f.stage.capacity = 1u + roll(&d, 4);
    f.stage.ordered = roll(&d, 2);
    f.stage.heavy = roll(&d, 2);
    fstep_routine *routine = &f.header.routines[FSTEP_PREDICTION];
    routine->inputs = 1;
    routine->work_size = MOST_FLOATS;
    if (write_instruction(&d, &f) < MOST_POINTS && is_sound(&f) &&
        fstep_backend_usable(how.backend)) {
        shrink(&f, &f.stage.local_size);
        shrink(&f, &routine->work_size);
        shrink(&f, &f.header.state.size);
        shrink(&f, &f.header.constants.size);
        shrink(&f, f.input.sizes);
        shrink(&f, f.output.sizes);
        run(&f, roll_index(&d, &f), &how);
    }
    return 0;
}
