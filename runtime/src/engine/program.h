/* Finds the parts of a program. These trust it, so the verifier checks each size first. */
#ifndef FSTEP_PROGRAM_H
#define FSTEP_PROGRAM_H

#include "../base/base.h"
#include "firmstep_engine.h"
#include "linked.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the engine reads programs in place, and they are little-endian"
#endif

/* Whether this build has something, as in FSTEP_LINKS(DTYPES, FSTEP_INT8). It is a constant, so
 * the compiler drops the code for what is absent. */
#define FSTEP_LINKS(kind, number) (FSTEP_LINKED_##kind >> (number) & 1)

#define FSTEP_DEPTHWISE FSTEP_KERNELS /* in fstep_needs, a depthwise product has its own bit */

static inline const void *fstep_section_start(const fstep_program *program, fstep_section section) {
    return (const char *)program + section.offset;
}

static inline const uint32_t *fstep_loop_sizes(const fstep_instruction *instruction) {
    return (const uint32_t *)(instruction + 1);
}

static inline const fstep_operand *fstep_operand_at(const fstep_instruction *instruction,
                                                    size_t index) {
    const size_t words = sizeof(fstep_operand) / sizeof(uint32_t) + instruction->loops;
    return (const void *)(fstep_loop_sizes(instruction) + instruction->loops + index * words);
}

static inline const int32_t *fstep_strides(const fstep_operand *operand) {
    return (const int32_t *)(operand + 1);
}

static inline const fstep_operation *fstep_operations(const fstep_instruction *instruction) {
    return (const void *)fstep_operand_at(instruction, instruction->operands);
}

static inline size_t fstep_instruction_bytes(const fstep_instruction *instruction) {
    const size_t strides = instruction->loops * sizeof(int32_t);
    return sizeof *instruction + strides +
           instruction->operands * (sizeof(fstep_operand) + strides) +
           fstep_round_up(instruction->operations * sizeof(fstep_operation), sizeof(uint32_t));
}

/* What follows an instruction: another, or the next stage. */
static inline const void *fstep_after(const fstep_instruction *instruction) {
    return (const char *)instruction + fstep_instruction_bytes(instruction);
}

static inline size_t fstep_magnitude(ptrdiff_t stride) {
    return stride < 0 ? -(size_t)stride : (size_t)stride;
}

/* It has the same value at every point of the loops. */
static inline bool fstep_is_scalar(const fstep_operand *operand, size_t loops) {
    int32_t any = 0;
    for (size_t loop = 0; loop < loops; ++loop) {
        any |= fstep_strides(operand)[loop];
    }
    return !any;
}

/* 0 for a type that programs do not use. */
size_t fstep_element_bytes(unsigned dtype);
/* With this many rows, if it has any. SIZE_MAX means overflow. */
size_t fstep_tensor_elements(const fstep_program_tensor *tensor, size_t rows);
/* verify_code.c */
bool fstep_routine_is_sound(const fstep_program *program, fstep_routine_kind kind);

#endif
