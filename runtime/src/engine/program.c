/* Reads a program's table of tensors. */
#include "program.h"

size_t fstep_element_bytes(unsigned dtype) {
    static const uint8_t bytes[] = {
        [FSTEP_FLOAT32] = 4, [FSTEP_BFLOAT16] = 2, [FSTEP_INT8] = 1, [FSTEP_INT32] = 4,
        [FSTEP_INT64] = 8,   [FSTEP_UINT8] = 1,    [FSTEP_BOOL] = 1,
    };
    return dtype < sizeof bytes ? bytes[dtype] : 0;
}

size_t fstep_tensor_elements(const fstep_program_tensor *tensor, size_t rows) {
    size_t count = tensor->per_row ? rows : 1;
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        count = fstep_mul(count, tensor->sizes[axis]);
    }
    return count;
}

const fstep_program_tensor *fstep_get_program_tensor(const fstep_program *program, size_t index) {
    const fstep_program_tensor *tensors = fstep_section_start(program, program->tensors);
    return index < program->tensors.size / sizeof *tensors ? tensors + index : NULL;
}

const char *fstep_get_program_text(const fstep_program *program, uint32_t offset) {
    return (const char *)fstep_section_start(program, program->text) + offset;
}
