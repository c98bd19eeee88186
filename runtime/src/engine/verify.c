/* Opens a program: its header, its checksum and its tensors. verify_code.c checks the rest. */
#include "program.h"

#include "../base/crc.h"

static bool within(size_t offset, size_t size, size_t limit) {
    return offset <= limit && size <= limit - offset;
}

static bool lies_before(fstep_section section, size_t end) {
    return section.offset >= sizeof(fstep_program) && section.offset % 4 == 0 &&
           within(section.offset, section.size, end);
}

/* All that is verified must lie before the state. So a host that maps a large file can keep a
 * private copy of just that part, which no later change to the file reaches. */
static bool header_is_sound(const fstep_program *program) {
    const size_t end = program->state.offset;
    if (!lies_before(program->state, program->constants.offset) ||
        !lies_before(program->constants, program->size) || !lies_before(program->tensors, end) ||
        !lies_before(program->text, end) || !lies_before(program->notes, end)) {
        return false;
    }
    return program->text.size && !*fstep_get_program_text(program, program->text.size - 1) &&
           program->most_rows <= FSTEP_MAX_WHOLE && program->input_count <= FSTEP_MAX_INPUTS &&
           fstep_get_program_tensor(program, program->input_count) &&
           within(program->noise_count, sizeof(int64_t), program->state.size);
}

static bool shape_is_sound(const fstep_program *program, const fstep_program_tensor *tensor) {
    if (tensor->name >= program->text.size || tensor->rank > FSTEP_MAX_RANK) {
        return false;
    }
    unsigned axes = 0; /* a bit for each one that `order` lists, which must be all of them */
    for (size_t i = 0; i < tensor->rank; ++i) {
        axes |= tensor->order[i] < tensor->rank ? 1u << tensor->order[i] : 0;
    }
    const size_t count = fstep_tensor_elements(tensor, program->most_rows);
    const size_t bytes = fstep_mul(count, fstep_element_bytes(tensor->dtype));
    return axes == (1u << tensor->rank) - 1 && bytes && bytes <= INT32_MAX &&
           (tensor->rank || !tensor->per_row);
}

static bool tensor_is_sound(const fstep_program *program, size_t index) {
    const fstep_program_tensor *tensor = fstep_get_program_tensor(program, index);
    if (!shape_is_sound(program, tensor)) {
        return false;
    }
    if (index < program->input_count) {
        return tensor->role == FSTEP_ROLE_INPUT && tensor->dtype != FSTEP_BFLOAT16;
    }
    if (index == program->input_count) {
        return tensor->role == FSTEP_ROLE_OUTPUT && tensor->dtype == FSTEP_FLOAT32;
    }
    const size_t count = fstep_tensor_elements(tensor, 1);
    const size_t width = fstep_element_bytes(tensor->dtype);
    if (tensor->per_row || tensor->offset % width ||
        !within(tensor->offset, count * width, program->state.size)) {
        return false;
    }
    if (tensor->role == FSTEP_ROLE_COUNTER) {
        return tensor->dtype == FSTEP_INT64 && count == 1;
    }
    return (tensor->role == FSTEP_ROLE_WEIGHT || tensor->role == FSTEP_ROLE_BUFFER) &&
           tensor->dtype == FSTEP_FLOAT32 &&
           within(tensor->update, count, program->routines[FSTEP_TRAINING].work_size);
}

static bool is_sound(const fstep_program *program) {
    if (!header_is_sound(program)) {
        return false;
    }
    for (size_t index = 0; fstep_get_program_tensor(program, index); ++index) {
        if (!tensor_is_sound(program, index)) {
            return false;
        }
    }
    for (fstep_routine_kind kind = 0; kind < FSTEP_ROUTINES; ++kind) {
        if (!lies_before(program->routines[kind].code, program->state.offset) ||
            !fstep_routine_is_sound(program, kind)) {
            return false;
        }
    }
    return true;
}

static bool is_linked(const fstep_program *program) {
    const fstep_needs needs = fstep_get_needs(program);
    return needs.slots <= FSTEP_LINKED_SLOTS &&
           !((needs.kernels & ~FSTEP_LINKED_KERNELS) | (needs.functions & ~FSTEP_LINKED_FUNCTIONS) |
             (needs.dtypes & ~FSTEP_LINKED_DTYPES) | (needs.regions & ~FSTEP_LINKED_REGIONS));
}

static fstep_reason program_fault(const fstep_program *program, size_t size) {
    static const uint8_t magic[] = {0x89, 'F', 'P', 'R', 'O', 'G', '\r', '\n'};
    for (size_t i = 0; i < sizeof magic; ++i) {
        if (i == size || ((const uint8_t *)program)[i] != magic[i]) {
            return FSTEP_NOT_A_PROGRAM;
        }
    }
    if (size < sizeof *program) {
        return FSTEP_TRUNCATED;
    }
    if (program->version > FSTEP_PROGRAM_VERSION) {
        return FSTEP_NEWER_VERSION;
    }
    if (size < program->size) {
        return FSTEP_TRUNCATED;
    }
    const size_t unchecked = offsetof(fstep_program, size);
    if (!program->version || program->size < sizeof *program ||
        program->checksum != fstep_crc(fstep_fastest_crc(), 0, (const char *)program + unchecked,
                                       program->size - unchecked)) {
        return FSTEP_BAD_CHECKSUM;
    }
    if (!is_sound(program)) {
        return FSTEP_UNSOUND_PROGRAM;
    }
    return is_linked(program) ? FSTEP_SOUND : FSTEP_NOT_LINKED;
}

fstep_status fstep_open_program(const void *data, size_t size, const fstep_program **program,
                                fstep_error *error) {
    if (!program) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "program");
    }
    if (!data || (uintptr_t)data % 4) {
        return fstep_fail(error, FSTEP_BAD_POINTER, "the program");
    }
    FSTEP_TRY(fstep_refuse_if(error, program_fault(data, size), "the program"));
    *program = data;
    return FSTEP_OK;
}
