/* Proves that no instruction reaches outside its regions, so that kernels need check nothing.
 *
 * An address is a sum of indices times strides. Its extremes, and the size of an input, are linear
 * in the number of rows, so the fewest and the most rows stand for all between. */
#include "program.h"

/* Limits on the points of the loops. The first lets kernels count them in a size_t. */
#define MAX_INSTRUCTION_POINTS (SIZE_MAX > UINT32_MAX ? 1ULL << 44 : UINT32_MAX)
#define MAX_ROUTINE_POINTS (1ULL << 48)

/* What is being checked, and for how many rows. */
typedef struct place {
    const fstep_program *program;
    fstep_routine_kind kind;
    const fstep_stage *stage;
    const fstep_instruction *instruction;
    size_t rows;
    uint64_t routine_points; /* up to here */
} place;

/* In this file, as in fstep_add and fstep_mul, a size of SIZE_MAX stands for overflow. */
static size_t stage_extent(const fstep_stage *stage, size_t rows) {
    return fstep_mul(stage->extent, stage->per_row ? rows : 1);
}

/* Over all slices together. */
static size_t loop_size(const place *at, size_t loop) {
    size_t times = at->instruction->per_row >> loop & 1 ? at->rows : 1;
    if (loop == at->instruction->split) {
        times = stage_extent(at->stage, at->rows);
    }
    return fstep_mul(fstep_loop_sizes(at->instruction)[loop], times);
}

/* The floats that a local operand may use for a slice of length one. Both its share and its reach
 * grow in step with the slice, so if it keeps within this it keeps within any. */
static size_t local_limit(const place *at, const fstep_operand *operand) {
    const size_t split = at->instruction->split;
    if (split == at->instruction->loops || fstep_strides(operand)[split] < 0) {
        return 0;
    }
    const size_t share =
        fstep_mul(fstep_loop_sizes(at->instruction)[split], (size_t)fstep_strides(operand)[split]);
    return fstep_add(operand->number, share) <= at->stage->local_size ? share : 0;
}

/* How many elements the operand's region has, or 0 if the operand may not use it. */
static size_t region_size(const place *at, const fstep_operand *operand) {
    const fstep_program *program = at->program;
    const fstep_routine *routine = &program->routines[at->kind];
    const size_t width = fstep_element_bytes(operand->dtype);
    if (operand->region == FSTEP_REGION_INPUT) {
        if (operand->number >= program->input_count || !(routine->inputs >> operand->number & 1)) {
            return 0;
        }
        const fstep_program_tensor *input = fstep_get_program_tensor(program, operand->number);
        return input->dtype == operand->dtype ? fstep_tensor_elements(input, at->rows) : 0;
    }
    if (operand->region == FSTEP_REGION_STATE) {
        return width ? program->state.size / width : 0;
    }
    if (operand->region == FSTEP_REGION_CONSTANT) {
        return width && width <= 4 ? program->constants.size / width : 0;
    }
    if (operand->dtype != FSTEP_FLOAT32) {
        return 0;
    }
    if (operand->region == FSTEP_REGION_OUTPUT && at->kind == FSTEP_PREDICTION) {
        return fstep_tensor_elements(fstep_get_program_tensor(program, program->input_count),
                                     at->rows);
    }
    return operand->region == FSTEP_REGION_WORK    ? routine->work_size
           : operand->region == FSTEP_REGION_LOCAL ? local_limit(at, operand)
           : operand->region == FSTEP_REGION_NOISE ? INT32_MAX
                                                   : 0;
}

static bool operand_is_inside(const place *at, const fstep_operand *operand) {
    size_t below = 0, above = 0;
    for (size_t loop = 0; loop < at->instruction->loops; ++loop) {
        const bool sliced = operand->region == FSTEP_REGION_LOCAL && loop == at->instruction->split;
        const size_t size = sliced ? fstep_loop_sizes(at->instruction)[loop] : loop_size(at, loop);
        const int32_t stride = fstep_strides(operand)[loop];
        size_t *reach = stride < 0 ? &below : &above;
        *reach = fstep_add(*reach, fstep_mul(size - 1, fstep_magnitude(stride)));
    }
    return below <= operand->offset &&
           fstep_add(operand->offset, above) < fstep_min(region_size(at, operand), INT32_MAX);
}

/* It also keeps a program from running for ever. */
static bool loops_are_sound(place *at) {
    const fstep_instruction *instruction = at->instruction;
    const bool has_table =
        instruction->kernel == FSTEP_KERNEL_TAKE || instruction->kernel == FSTEP_KERNEL_SCATTER;
    /* An instruction without a split loop is run whole for every slice. */
    uint64_t points =
        instruction->split == instruction->loops ? stage_extent(at->stage, at->rows) : 1;
    for (size_t loop = 0; loop < instruction->loops; ++loop) {
        const size_t size = loop_size(at, loop);
        const size_t turns = has_table && !loop ? 1 : size; /* a table's axis is not walked */
        if (!size || size > INT32_MAX || __builtin_mul_overflow(points, turns, &points)) {
            return false;
        }
    }
    at->routine_points += points;
    return points <= MAX_INSTRUCTION_POINTS && at->routine_points <= MAX_ROUTINE_POINTS;
}

static bool operands_are_inside(const place *at) {
    const fstep_instruction *instruction = at->instruction;
    for (size_t index = 0; index < instruction->operands; ++index) {
        const fstep_operand *operand = fstep_operand_at(instruction, index);
        const bool is_read_only = operand->region >= FSTEP_REGION_STATE;
        if (!operand_is_inside(at, operand) || (is_read_only && index < instruction->outputs)) {
            return false;
        }
    }
    return true;
}

/* ---- What each kernel takes for granted ---------------------------------------------------- */

/* Floats in memory, which lie side by side along the last loop or, if `may_stay`, do not move. */
static bool is_vector(const place *at, size_t index, bool may_stay) {
    const fstep_operand *operand = fstep_operand_at(at->instruction, index);
    const size_t last = at->instruction->loops - 1u;
    const int32_t stride = fstep_strides(operand)[last];
    return operand->dtype == FSTEP_FLOAT32 && operand->region != FSTEP_REGION_NOISE &&
           (stride == 1 || (!stride && (may_stay || loop_size(at, last) == 1)));
}

/* A reduction needs a vector to add to, and a tile of values to read, which a scalar lacks. */
static bool reduction_is_sound(const place *at, size_t result, size_t argument) {
    const fstep_instruction *map = at->instruction;
    const bool reads_input = argument >= map->outputs && argument < map->operands;
    return result < map->outputs && is_vector(at, result, true) &&
           !(reads_input && fstep_is_scalar(fstep_operand_at(map, argument), map->loops));
}

/* Each output is written once, no slot is read before it is written, and no input is written.
 * The sets have a bit for each slot. */
static bool map_is_sound(const place *at) {
    const fstep_instruction *map = at->instruction;
    const uint32_t outputs = (1u << map->outputs) - 1;
    const uint32_t inputs = (1u << map->operands) - 1 - outputs;
    uint32_t readable = inputs, written = 0;
    size_t reductions = 0;
    for (size_t i = 0; i < map->operations; ++i) {
        const fstep_operation *operation = &fstep_operations(map)[i];
        const size_t result = operation->result;
        if (operation->function >= FSTEP_FUNCTIONS || result >= map->operands + map->temporaries ||
            (inputs | (written & outputs)) >> result & 1) {
            return false;
        }
        for (size_t k = 0; k < sizeof operation->arguments; ++k) {
            const size_t argument = operation->arguments[k];
            if (argument >= FSTEP_MAX_SLOTS || !(readable >> argument & 1)) {
                return false;
            }
        }
        written |= 1u << result;
        if (operation->function > FSTEP_FUNCTION_MAX) {
            readable |= 1u << result;
        } else if (++reductions > FSTEP_MAX_REDUCTIONS ||
                   !reduction_is_sound(at, result, operation->arguments[0])) {
            return false;
        }
    }
    return (written & outputs) == outputs;
}

static bool has_operands(const fstep_instruction *instruction, size_t outputs, size_t inputs) {
    return instruction->outputs == outputs && instruction->operands == outputs + inputs;
}

static bool kernel_is_sound(const place *at) {
    const fstep_instruction *instruction = at->instruction;
    switch (instruction->kernel) {
    case FSTEP_KERNEL_MAP:
        return map_is_sound(at);
    case FSTEP_KERNEL_PRODUCT:
        return has_operands(instruction, 1, 3) && is_vector(at, 0, false) && is_vector(at, 1, true);
    case FSTEP_KERNEL_TAKE:
    case FSTEP_KERNEL_SCATTER: /* the first loop is the table's axis, which must not be sliced */
        return has_operands(instruction, 1, 2) && instruction->loops > 1 &&
               instruction->split != 0 && loop_size(at, 0) <= FSTEP_MAX_WHOLE;
    case FSTEP_KERNEL_PICK:
    case FSTEP_KERNEL_UNPICK:
        return (instruction->kernel == FSTEP_KERNEL_PICK ? has_operands(instruction, 2, 1)
                                                         : has_operands(instruction, 1, 2)) &&
               is_vector(at, 0, false) && is_vector(at, 1, false) && is_vector(at, 2, false);
    default:
        return false;
    }
}

/* ---- The list of stages and instructions --------------------------------------------------- */

static bool instruction_is_sound(place *at) {
    const fstep_instruction *instruction = at->instruction;
    if (!instruction->outputs || !instruction->loops || instruction->loops > FSTEP_MAX_LOOPS ||
        instruction->split > instruction->loops || instruction->outputs > instruction->operands ||
        instruction->operands + instruction->temporaries > FSTEP_MAX_SLOTS ||
        instruction->layer >= at->program->text.size) {
        return false;
    }
    at->rows = at->program->most_rows;
    if (!loops_are_sound(at) || !operands_are_inside(at) || !kernel_is_sound(at)) {
        return false;
    }
    at->rows = at->program->routines[at->kind].fewest_rows;
    return operands_are_inside(at);
}

static bool stage_is_sound(const place *at) {
    const fstep_stage *stage = at->stage;
    const size_t local = fstep_mul(stage->capacity, stage->local_size);
    const size_t extent = stage_extent(stage, at->program->most_rows);
    return extent && extent <= FSTEP_MAX_WHOLE && stage->slice && stage->capacity &&
           fstep_add(stage->local_offset, local) <= at->program->routines[at->kind].work_size;
}

bool fstep_routine_is_sound(const fstep_program *program, fstep_routine_kind kind) {
    const fstep_routine *routine = &program->routines[kind];
    if (!routine->fewest_rows || routine->fewest_rows > program->most_rows ||
        routine->work_size > INT32_MAX / sizeof(float) ||
        (kind != FSTEP_PREDICTION && routine->loss >= routine->work_size)) {
        return false;
    }
    place at = {.program = program, .kind = kind};
    const char *next = fstep_section_start(program, routine->code),
               *end = next + routine->code.size;
    while (next != end) {
        at.stage = (const void *)next;
        if ((size_t)(end - next) < sizeof *at.stage || !stage_is_sound(&at)) {
            return false;
        }
        next += sizeof *at.stage;
        for (size_t left = at.stage->instruction_count; left; --left) {
            at.instruction = (const void *)next;
            if ((size_t)(end - next) < sizeof *at.instruction ||
                (size_t)(end - next) < fstep_instruction_bytes(at.instruction) ||
                !instruction_is_sound(&at)) {
                return false;
            }
            next = fstep_after(at.instruction);
        }
    }
    return true;
}
