/* A Cortex-M under QEMU: start-up code, and a console and files through semihosting. */
#include "board.h"

#include <string.h>

/* From cortex_m.ld. */
extern char stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];

int main(void);
void reset(void);

void reset(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: switch the FPU on */
    __asm__ volatile("dsb\n isb" ::: "memory");
#endif
    memcpy(data_start, data_image, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(bss_start, 0, (uintptr_t)bss_end - (uintptr_t)bss_start);
    board_exit(main());
}

static void fault(void) {
    board_print("hard fault\n");
    board_exit(99);
}

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {stack_top, reset, fault, fault};

enum {
    SYS_OPEN = 0x01,
    SYS_CLOSE = 0x02,
    SYS_WRITE0 = 0x04,
    SYS_WRITE = 0x05,
    SYS_READ = 0x06,
    SYS_SEEK = 0x0A,
    SYS_EXIT_EXTENDED = 0x20,
    MODE_UPDATE = 3, /* "r+b" */
    APPLICATION_EXIT = 0x20026
};

static int semihost(int operation, const void *arguments) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

#define SEMIHOST(operation, ...) semihost(operation, (const uintptr_t[]){__VA_ARGS__})

void board_print(const char *text) { semihost(SYS_WRITE0, text); }

void board_exit(int status) {
    for (;;) {
        SEMIHOST(SYS_EXIT_EXTENDED, APPLICATION_EXIT, (uintptr_t)status);
    }
}

static bool transfer(int operation, const char *name, size_t offset, uintptr_t data, size_t size) {
    const int opened = SEMIHOST(SYS_OPEN, (uintptr_t)name, MODE_UPDATE, strlen(name));
    if (opened < 0) {
        return false;
    }
    const uintptr_t file = (uintptr_t)opened;
    const bool done = !SEMIHOST(SYS_SEEK, file, offset) && !SEMIHOST(operation, file, data, size);
    return !SEMIHOST(SYS_CLOSE, file) && done;
}

bool board_read_file(const char *name, size_t offset, void *data, size_t size) {
    return transfer(SYS_READ, name, offset, (uintptr_t)data, size);
}

bool board_write_file(const char *name, size_t offset, const void *data, size_t size) {
    return transfer(SYS_WRITE, name, offset, (uintptr_t)data, size);
}
