/* Lists what a program asks of the runtime, so that firmware can leave out the rest. */
#include "program.h"

static void add_needs(fstep_needs *needs, const fstep_instruction *instruction) {
    needs->kernels |= 1u << instruction->kernel;
    if (instruction->kernel == FSTEP_KERNEL_PRODUCT &&
        fstep_strides(fstep_operand_at(instruction, 1))[instruction->loops - 1]) {
        needs->kernels |= 1u << FSTEP_DEPTHWISE;
    }
    needs->slots =
        (uint32_t)fstep_max(needs->slots, (size_t)instruction->operands + instruction->temporaries);
    for (size_t i = 0; i < instruction->operands; ++i) {
        needs->dtypes |= 1u << fstep_operand_at(instruction, i)->dtype;
        needs->regions |= 1u << fstep_operand_at(instruction, i)->region;
    }
    for (size_t i = 0; instruction->kernel == FSTEP_KERNEL_MAP && i < instruction->operations;
         ++i) {
        needs->functions |= 1u << fstep_operations(instruction)[i].function;
    }
}

fstep_needs fstep_get_needs(const fstep_program *program) {
    /* The product kernel is compiled even where it is not linked, and it uses four slots. */
    fstep_needs needs = {.slots = 4};
    for (size_t kind = 0; kind < FSTEP_ROUTINES; ++kind) {
        const fstep_section code = program->routines[kind].code;
        const char *next = fstep_section_start(program, code), *end = next + code.size;
        while (next != end) {
            const fstep_stage *stage = (const void *)next;
            next += sizeof *stage;
            for (size_t left = stage->instruction_count; left; --left) {
                add_needs(&needs, (const void *)next);
                next = fstep_after((const void *)next);
            }
        }
    }
    return needs;
}
