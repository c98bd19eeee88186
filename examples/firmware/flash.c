/* The cells are the file flash.bin. Only whole blocks erase, and only whole erased pages take a
 * write. If power.bin exists, its 32-bit number says after how many written bytes the power fails.
 */
#include "flash.h"

#include "board.h"

#include <string.h>

#define CELLS "flash.bin"

enum {
    SIZE = 96 * 1024,
    BLOCK = 4096,
    PAGE = 256,
    ERASED = 0xFF,
    POWER_FAILED = 75 /* the exit status */
};

static bool read_cells(void *context, size_t offset, void *data, size_t size) {
    (void)context;
    return offset + size <= SIZE && board_read_file(CELLS, offset, data, size);
}

static bool erase_block(void *context, size_t offset) {
    (void)context;
    unsigned char page[PAGE];
    memset(page, ERASED, PAGE);
    bool done = offset % BLOCK == 0 && offset < SIZE;
    for (size_t at = offset; done && at < offset + BLOCK; at += PAGE) {
        done = board_write_file(CELLS, at, page, PAGE);
    }
    return done;
}

static bool is_erased(size_t offset) {
    unsigned char page[PAGE];
    bool erased = read_cells(NULL, offset, page, PAGE);
    for (size_t i = 0; erased && i < PAGE; ++i) {
        erased = page[i] == ERASED;
    }
    return erased;
}

static bool write_page(size_t offset, const void *data) {
    static uint32_t written;
    uint32_t limit;
    if (board_read_file("power.bin", 0, &limit, sizeof limit) && written + PAGE > limit) {
        board_write_file(CELLS, offset, data, limit - written);
        board_print("power lost in the middle of a save\n");
        board_exit(POWER_FAILED);
    }
    written += PAGE;
    return board_write_file(CELLS, offset, data, PAGE);
}

static bool write_pages(void *context, size_t offset, const void *data, size_t size) {
    (void)context;
    bool done = offset % PAGE == 0 && size % PAGE == 0;
    for (size_t at = 0; done && at < size; at += PAGE) {
        done = is_erased(offset + at) && write_page(offset + at, (const char *)data + at);
    }
    return done;
}

static unsigned char buffer[PAGE];

const fstep_medium flash = {
    .read = read_cells,
    .write = write_pages,
    .erase = erase_block,
    .size = SIZE,
    .write_size = PAGE,
    .erase_size = BLOCK,
    .buffer = buffer,
    .buffer_size = sizeof buffer,
};
