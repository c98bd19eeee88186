/* The layout of a compiled program, which the engine reads in place: from flash, or from a mapped
 * .fprog file. docs/program-format.md explains it. All is little-endian and aligned to 4 bytes. */
#ifndef FIRMSTEP_PROGRAM_H
#define FIRMSTEP_PROGRAM_H

#include "firmstep.h"

/* cdef: begin */

#define FSTEP_PROGRAM_VERSION 1
#define FSTEP_MAX_INPUTS 32
#define FSTEP_MAX_LOOPS 12
#define FSTEP_MAX_SLOTS 24       /* the operands and temporaries of an instruction */
#define FSTEP_MAX_REDUCTIONS 4   /* in one instruction */
#define FSTEP_MAX_WHOLE 16777216 /* float32 holds every whole number up to this */

/* In bytes, from the start of the program. */
typedef struct fstep_section {
    uint32_t offset, size;
} fstep_section;

typedef enum fstep_routine_kind {
    FSTEP_TRAINING, /* the loss, the gradients and the buffers' next values */
    FSTEP_EVALUATION,
    FSTEP_PREDICTION,
    FSTEP_ROUTINES
} fstep_routine_kind;

typedef struct fstep_routine {
    fstep_section code; /* stages; empty if the program lacks this routine */
    uint32_t work_size; /* in floats */
    uint32_t loss;      /* where in the work memory it is left */
    uint32_t inputs;    /* a bit for each one that it reads */
    uint32_t fewest_rows;
} fstep_routine;

typedef struct fstep_program {
    uint8_t magic[8];
    uint32_t version;
    uint32_t checksum; /* the CRC-32 of all that follows it */
    uint32_t size;
    uint32_t most_rows;
    uint32_t input_count; /* the tensors start with the inputs, and then the output */
    uint32_t noise_count; /* the place in the state, in bytes, of the int64 that seeds the noise */
    fstep_section tensors;
    fstep_section text;  /* names, each ending in NUL */
    fstep_section notes; /* JSON, for tools */
    fstep_section state; /* the first values of the weights, buffers and counters */
    fstep_section constants;
    fstep_routine routines[3];
} fstep_program;

typedef enum fstep_role {
    FSTEP_ROLE_INPUT,
    FSTEP_ROLE_OUTPUT,
    FSTEP_ROLE_WEIGHT,
    FSTEP_ROLE_BUFFER,
    FSTEP_ROLE_COUNTER
} fstep_role;

typedef struct fstep_program_tensor {
    uint32_t name; /* in the text */
    uint8_t role, dtype, rank;
    uint8_t per_row; /* sizes[0] is multiplied by the rows of the batch */
    uint32_t offset; /* in the state, in bytes */
    /* Where in the work memory training leaves a weight's gradient or a buffer's next value.
     * For a counter, what each step adds. */
    uint32_t update;
    uint32_t sizes[8];
    uint8_t order[8]; /* its axes in memory, from the slowest */
} fstep_program_tensor;

/* Its instructions follow it. It cuts an axis of length `extent` into slices, and runs all of them
 * on one slice before the next. */
typedef struct fstep_stage {
    uint32_t instruction_count;
    uint32_t extent;
    uint8_t per_row; /* the extent is multiplied by the rows of the batch */
    uint8_t threaded;
    uint8_t ordered;   /* it has an ordered instruction */
    uint8_t heavy;     /* so much work that threads share each instruction, if the extent is 1 */
    uint32_t slice;    /* the most that a thread takes at once... */
    uint32_t capacity; /* ...and that all threads take together */
    /* Local memory is the `capacity` * `local_size` floats at this place in the work memory. */
    uint32_t local_offset, local_size;
} fstep_stage;

typedef enum fstep_kernel_kind {
    FSTEP_KERNEL_MAP,
    FSTEP_KERNEL_PRODUCT,
    FSTEP_KERNEL_TAKE,
    FSTEP_KERNEL_SCATTER,
    FSTEP_KERNEL_PICK,
    FSTEP_KERNEL_UNPICK,
    FSTEP_KERNELS
} fstep_kernel_kind;

/* It is followed by the size of each loop, the operands (outputs first), and the operations. */
typedef struct fstep_instruction {
    uint8_t kernel, loops, outputs, operands;
    uint8_t temporaries, operations; /* of a map */
    uint8_t split;    /* the loop whose size is multiplied by the slice; `loops` if there is none */
    uint8_t ordered;  /* it adds to what earlier slices left, and so waits for them */
    uint32_t per_row; /* a bit for each other loop whose size is multiplied by the rows */
    uint32_t layer;   /* in the text */
} fstep_instruction;

typedef enum fstep_region {
    FSTEP_REGION_WORK,
    FSTEP_REGION_LOCAL, /* `number` times the length of a slice is added to the offset */
    FSTEP_REGION_OUTPUT,
    FSTEP_REGION_STATE, /* this one and those below cannot be written */
    FSTEP_REGION_CONSTANT,
    FSTEP_REGION_INPUT, /* `number` says which */
    FSTEP_REGION_NOISE, /* no memory, but a hash of `number` and the offset */
    FSTEP_REGIONS
} fstep_region;

/* It is followed by an int32 stride for each loop. Offsets and strides count elements. */
typedef struct fstep_operand {
    uint16_t region, dtype;
    uint32_t number, offset;
} fstep_operand;

typedef enum fstep_function {
    FSTEP_FUNCTION_SUM, /* these two reduce into an output */
    FSTEP_FUNCTION_MAX,
    FSTEP_FUNCTION_COPY,
    FSTEP_FUNCTION_RELU,
    FSTEP_FUNCTION_ABSOLUTE,
    FSTEP_FUNCTION_FLOOR,
    FSTEP_FUNCTION_ROUND,
    FSTEP_FUNCTION_SQRT,
    FSTEP_FUNCTION_EXP,
    FSTEP_FUNCTION_EXPM1,
    FSTEP_FUNCTION_LOG,
    FSTEP_FUNCTION_LOG1P,
    FSTEP_FUNCTION_TANH,
    FSTEP_FUNCTION_SIGMOID,
    FSTEP_FUNCTION_ERF,
    FSTEP_FUNCTION_SIN,
    FSTEP_FUNCTION_COS,
    FSTEP_FUNCTION_ADD,
    FSTEP_FUNCTION_SUBTRACT,
    FSTEP_FUNCTION_MULTIPLY,
    FSTEP_FUNCTION_DIVIDE,
    FSTEP_FUNCTION_MAXIMUM,
    FSTEP_FUNCTION_LESS,
    FSTEP_FUNCTION_AT_MOST,
    FSTEP_FUNCTION_EQUAL,
    FSTEP_FUNCTION_GATE,
    FSTEP_FUNCTION_FUSED,
    FSTEP_FUNCTION_WHERE,
    FSTEP_FUNCTIONS
} fstep_function;

/* Slots number the operands, and then the temporaries. A spare argument repeats the first. */
typedef struct fstep_operation {
    uint8_t function, result, arguments[3];
} fstep_operation;

/* cdef: end */

#endif
