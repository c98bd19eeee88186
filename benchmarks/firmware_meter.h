/* Counts instructions and stack on QEMU's MPS2 boards. On any other machine both are zero. */
#ifndef FIRMWARE_METER_H
#define FIRMWARE_METER_H

#include <stdint.h>

typedef struct meter {
    uint64_t instructions;
    uint32_t stack; /* the most so far, in bytes */
} meter;

#ifdef __thumb__
extern uint32_t stack_bottom[];

#define SYSTICK ((volatile uint32_t *)0xE000E010) /* control, reload and value */
#define PAINT 0xC5A3E1B7u
#define INSTRUCTIONS_PER_TICK 40 /* a 25 MHz SysTick, at one instruction a nanosecond */

/* A macro, so that the stack is measured from the caller's own frame. */
#define MEASURE(total, statement)                                                                  \
    do {                                                                                           \
        uint32_t *top;                                                                             \
        __asm__ volatile("mov %0, sp" : "=r"(top));                                                \
        volatile uint32_t *word = top;                                                             \
        while (word > stack_bottom) {                                                              \
            *--word = PAINT;                                                                       \
        }                                                                                          \
        SYSTICK[1] = 0xFFFFFF;                                                                     \
        SYSTICK[0] = 5; /* run, from the processor's clock */                                      \
        const uint32_t before = SYSTICK[2];                                                        \
        statement;                                                                                 \
        (total).instructions +=                                                                    \
            (uint64_t)((before - SYSTICK[2]) & 0xFFFFFF) * INSTRUCTIONS_PER_TICK;                  \
        while (*word == PAINT) {                                                                   \
            ++word;                                                                                \
        }                                                                                          \
        const uint32_t used = (uint32_t)((uintptr_t)top - (uintptr_t)word);                        \
        (total).stack = used > (total).stack ? used : (total).stack;                               \
    } while (0)
#else
#define MEASURE(total, statement) statement
#endif

#endif
