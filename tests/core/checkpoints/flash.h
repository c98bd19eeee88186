/* A flash chip that checks how it is used, loses power, and fails on request. */
#ifndef FLASH_H
#define FLASH_H

#include "firmstep.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

enum {
    FLASH_BYTES = 4096,
    BLOCK = 256,
    NEVER = -1
};

/* What a power cut does to the bytes that were changed since the last sync. */
typedef enum outcome {
    KEPT,
    DROPPED,
    ONLY_THE_LAST_CALL, /* as if the writes had been reordered */
    GARBLED,
    OUTCOMES
} outcome;

typedef struct flash {
    uint8_t cells[FLASH_BYTES], synced[FLASH_BYTES];
    size_t page, last_offset, last_size;
    bool needs_erase;
    long power;        /* bytes that may yet be changed */
    long failing_call; /* counted from 0 */
    bool keeps_failing;
    bool lies; /* the failing call flips a bit and reports success */
    long calls, faults;
    bool has_ecc;             /* a page that was cut short cannot be read until it is erased... */
    bool blank_is_unreadable; /* ...and on some parts, not until it is written */
    bool bad[FLASH_BYTES];    /* cells that cannot be read */
} flash;

static bool fails(flash *chip) {
    const long call = chip->calls++;
    const bool hit =
        chip->failing_call != NEVER &&
        (chip->keeps_failing ? call >= chip->failing_call : call == chip->failing_call);
    chip->faults += hit || chip->power == 0;
    return hit || chip->power == 0;
}

static bool read_flash(void *context, size_t offset, void *data, size_t size) {
    flash *chip = context;
    CHECK(size && offset + size <= FLASH_BYTES);
    if (memchr(chip->bad + offset, true, size)) {
        ++chip->faults;
        return false;
    }
    memcpy(data, chip->cells + offset, size);
    const bool failed = fails(chip);
    ((uint8_t *)data)[size / 2] ^= failed;
    return !failed || chip->lies;
}

/* NULL erases. */
static bool change(flash *chip, size_t offset, const uint8_t *data, size_t size) {
    CHECK(size && offset + size <= FLASH_BYTES);
    const bool failed = fails(chip);
    if (chip->power != 0) {
        chip->last_offset = offset, chip->last_size = size;
    }
    for (size_t i = 0; i < (failed && !chip->lies ? size / 2 : size); ++i) {
        if (chip->power == 0) {
            chip->faults++;
            if (chip->has_ecc && i) {
                memset(chip->bad + offset + (i - 1) / chip->page * chip->page, true, chip->page);
            }
            return false;
        }
        const bool erased = (chip->cells[offset + i] & chip->synced[offset + i]) == 0xFF;
        CHECK(!data || !chip->needs_erase || erased);
        chip->cells[offset + i] = data ? data[i] ^ (failed && i == 0) : 0xFF;
        chip->bad[offset + i] = !data && chip->blank_is_unreadable;
        chip->power -= chip->power > 0;
    }
    return !failed || chip->lies;
}

static bool write_flash(void *context, size_t offset, const void *data, size_t size) {
    flash *chip = context;
    CHECK(offset % chip->page == 0 && size % chip->page == 0);
    return change(chip, offset, data, size);
}

static bool erase_flash(void *context, size_t offset) {
    CHECK(offset % BLOCK == 0);
    return change(context, offset, NULL, BLOCK);
}

static bool sync_flash(void *context) {
    flash *chip = context;
    if (fails(chip) && !chip->lies) {
        return false;
    }
    memcpy(chip->synced, chip->cells, FLASH_BYTES);
    return true;
}

static void power_cycle(flash *chip, outcome pending) {
    for (size_t i = 0; i < FLASH_BYTES && pending != KEPT; ++i) {
        const bool kept = pending == ONLY_THE_LAST_CALL && i - chip->last_offset < chip->last_size;
        if (chip->cells[i] != chip->synced[i] && !kept) {
            chip->cells[i] = pending == GARBLED ? (uint8_t)(chip->cells[i] ^ i) : chip->synced[i];
        }
    }
    memcpy(chip->synced, chip->cells, FLASH_BYTES);
    chip->power = chip->failing_call = NEVER;
    chip->calls = chip->faults = 0;
    chip->keeps_failing = chip->lies = false;
}

static fstep_medium blank_flash(flash *chip, size_t page, bool needs_erase) {
    static uint8_t buffer[FSTEP_MIN_BUFFER + 3];
    *chip = (flash){.page = page, .needs_erase = needs_erase};
    memset(chip->cells, 0xFF, FLASH_BYTES);
    power_cycle(chip, KEPT);
    return (fstep_medium){
        .context = chip,
        .read = read_flash,
        .write = write_flash,
        .erase = needs_erase ? erase_flash : NULL,
        .sync = sync_flash,
        .size = FLASH_BYTES,
        .write_size = page,
        .erase_size = needs_erase ? BLOCK : 0,
        .buffer = buffer,
        .buffer_size = sizeof buffer,
    };
}

#endif
