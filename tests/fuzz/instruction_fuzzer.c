/* Builds a program of one instruction, in regions as small as the verifier allows, and runs it.
 * Unlike damage to a whole program, this soon finds what a kernel assumes and nobody checks. */
#include "../../runtime/src/base/crc.h"
#include "../core/programs/exercise.h"

enum {
    CODE_WORDS = 256,
    MOST_FLOATS = 1 << 16,
    MOST_POINTS = 1 << 15
};

typedef struct file {
    fstep_program header;
    fstep_program_tensor input, output;
    char text[4];
    fstep_stage stage;
    uint32_t code[CODE_WORDS];
    int64_t state;
} file;

typedef struct dice {
    const uint8_t *next, *end;
} dice;

static uint8_t roll(dice *d, unsigned sides) { return d->next == d->end ? 0 : *d->next++ % sides; }

/* Mostly small, and sometimes just past the length of a vector, a list or a tile. */
static uint32_t roll_size(dice *d) {
    static const uint32_t edges[] = {15, 16, 17, 31, 33, 48, 64, 65, 257, 289, 700, 8200};
    const unsigned face = roll(d, 48);
    return face < 36 ? 1 + face / 6 * (face % 6) % 10 : edges[face - 36];
}

static int32_t roll_stride(dice *d, uint32_t size) {
    const unsigned face = roll(d, 8);
    const int32_t any = (int32_t)roll_size(d), unused = size == 1 ? INT32_MIN + any - 1 : any;
    return face < 2 ? 0 : face < 4 ? 1 : face == 4 ? -any : face == 5 ? unused : any;
}

/* The offset is the least that its negative strides allow. Returns what follows the operand. */
static void *write_operand(dice *d, const file *f, size_t index, fstep_operand *operand) {
    static const uint16_t dtypes[] = {FSTEP_FLOAT32, FSTEP_FLOAT32, FSTEP_BFLOAT16, FSTEP_INT8,
                                      FSTEP_INT32,   FSTEP_INT64,   FSTEP_BOOL};
    const fstep_instruction *instruction = (const void *)f->code;
    const unsigned region = roll(d, index < instruction->outputs ? 3 : FSTEP_REGIONS);
    *operand = (fstep_operand){(uint16_t)region, FSTEP_FLOAT32, 0, 0};
    if (region == FSTEP_REGION_INPUT || region == FSTEP_REGION_CONSTANT) {
        operand->dtype = dtypes[roll(d, region == FSTEP_REGION_INPUT ? 7 : 4)];
    }
    int32_t *strides = (int32_t *)(operand + 1);
    for (size_t loop = 0; loop < instruction->loops; ++loop) {
        uint32_t size = fstep_loop_sizes(instruction)[loop];
        size *= loop == instruction->split ? f->stage.extent : 1;
        size *= instruction->per_row >> loop & 1 ? f->header.most_rows : 1;
        strides[loop] = roll_stride(d, size);
        operand->offset -= strides[loop] < 0 ? (size - 1) * (uint32_t)strides[loop] : 0;
    }
    return strides + instruction->loops;
}

/* Returns how many points its loops have, or more. */
static double write_instruction(dice *d, file *f) {
    fstep_instruction *i = (void *)f->code;
    i->kernel = roll(d, FSTEP_KERNELS);
    const bool is_map = i->kernel == FSTEP_KERNEL_MAP;
    i->loops = 1 + roll(d, 5);
    i->outputs = is_map ? 1 + roll(d, 5) : 1 + (i->kernel == FSTEP_KERNEL_PICK);
    i->operands = is_map ? i->outputs + 1 + roll(d, 4) : 3 + (i->kernel == FSTEP_KERNEL_PRODUCT);
    i->temporaries = roll(d, 20);
    i->operations = is_map ? i->outputs + roll(d, 3) : 0;
    i->split = roll(d, i->loops + 1u);
    i->ordered = f->stage.ordered;
    i->per_row = roll(d, 4);
    double points = f->stage.extent * f->header.most_rows * f->header.most_rows;
    uint32_t *sizes = (uint32_t *)(i + 1);
    for (size_t loop = 0; loop < i->loops; ++loop) {
        points *= sizes[loop] = roll_size(d);
    }
    void *next = sizes + i->loops;
    for (size_t index = 0; index < i->operands; ++index) {
        const fstep_operand *operand = next;
        next = write_operand(d, f, index, next);
        f->input.dtype = operand->region == FSTEP_REGION_INPUT ? operand->dtype : f->input.dtype;
    }
    fstep_operation *operation = next;
    for (size_t left = i->operations; left--; ++operation) {
        operation->function = roll(d, 2) ? roll(d, FSTEP_FUNCTIONS) : roll(d, 2);
        operation->result = left < i->outputs ? (uint8_t)left : i->operands + roll(d, 20);
        for (size_t k = 0; k < sizeof operation->arguments; ++k) {
            operation->arguments[k] = (i->outputs + roll(d, 32)) % (i->operands + i->temporaries);
        }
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

static void run(const file *f, const setup *how) {
    const size_t size = sizeof *f + f->header.constants.size;
    fstep_program *copy = memcpy(memset(filled(size), 0, size), f, sizeof *f);
    const size_t unchecked = offsetof(fstep_program, size);
    copy->size = (uint32_t)size;
    copy->checksum = fstep_crc(fstep_fastest_crc(), 0, (char *)copy + unchecked, size - unchecked);
    const fstep_program *program;
    if (!fstep_open_program(copy, size, &program, NULL)) {
        exercise(program, how);
    }
    free(copy);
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
                   .state = {offsetof(file, state), sizeof f.state},
                   .constants = {sizeof f, MOST_FLOATS},
                   .routines = {empty, empty, empty}},
        .input = {.role = FSTEP_ROLE_INPUT, .rank = 1, .sizes = {MOST_FLOATS}},
        .output = {.role = FSTEP_ROLE_OUTPUT, .rank = 1, .sizes = {MOST_FLOATS}},
        .stage = {.instruction_count = 1, .threaded = 1, .local_size = MOST_FLOATS / 4},
    };
    dice d = {data, data + size};
    setup how = {.parallel_for = last_task_first, .regions_apart = true};
    how.backend = roll(&d, FSTEP_AVX512 + 1);
    how.threads = roll(&d, 4);
    how.rows = f.header.most_rows = 1u + roll(&d, 3);
    f.stage.extent = 1u + roll(&d, 5);
    f.stage.slice = 1u + roll(&d, 4);
    f.stage.capacity = 1u + roll(&d, 4);
    f.stage.ordered = roll(&d, 2);
    fstep_routine *routine = &f.header.routines[FSTEP_PREDICTION];
    routine->inputs = 1;
    routine->work_size = MOST_FLOATS;
    if (write_instruction(&d, &f) < MOST_POINTS && is_sound(&f) &&
        fstep_backend_usable(how.backend)) {
        shrink(&f, &f.stage.local_size);
        shrink(&f, &routine->work_size);
        shrink(&f, &f.header.constants.size);
        shrink(&f, f.input.sizes);
        shrink(&f, f.output.sizes);
        run(&f, &how);
    }
    return 0;
}
