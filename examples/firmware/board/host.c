/* The desktop as a board. */
#include "board.h"

#include <stdio.h>
#include <stdlib.h>

void board_print(const char *text) { fputs(text, stdout); }

void board_exit(int status) { exit(status); }

bool board_read_file(const char *name, size_t offset, void *data, size_t size) {
    FILE *file = fopen(name, "rb");
    const bool done = file && !fseek(file, (long)offset, SEEK_SET) && fread(data, size, 1, file);
    return file && !fclose(file) && done;
}

bool board_write_file(const char *name, size_t offset, const void *data, size_t size) {
    FILE *file = fopen(name, "r+b");
    const bool done = file && !fseek(file, (long)offset, SEEK_SET) && fwrite(data, size, 1, file);
    return file && !fclose(file) && done;
}
