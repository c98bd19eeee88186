/* All that the programs here ask of a board. cortex_m.c is QEMU's, and host.c is the desktop's. */
#ifndef BOARD_H
#define BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void board_print(const char *text);
_Noreturn void board_exit(int status);

/* A file in the working directory, which outlasts the program. It must exist. */
bool board_read_file(const char *name, size_t offset, void *data, size_t size);
bool board_write_file(const char *name, size_t offset, const void *data, size_t size);

/* Prints `label`, then `number` in decimal. */
static inline void board_print_number(const char *label, uint64_t number) {
    char text[21] = {0}, *digit = &text[20];
    do {
        *--digit = (char)('0' + number % 10);
    } while (number /= 10);
    board_print(label);
    board_print(digit);
}

#endif
