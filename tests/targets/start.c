/* Starts a Cortex-M program that needs printf: newlib's _start does the rest, by semihosting. */
#include <stdint.h>
#include <stdlib.h>

extern char __stack[];
void _start(void);

static void reset(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: switch the FPU on */
    __asm__ volatile("dsb\n isb" ::: "memory");
#endif
    _start();
}

static void fault(void) { _Exit(99); }

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {__stack, reset, fault, fault};
