/* Cuts the power at every byte, and fails every call in turn. Prints how often it did each. */
#include "device.h"

static long cuts, faults;

static int save_and_restart(int old, int next, outcome pending) {
    const fstep_status status = save(next);
    CHECK(status == FSTEP_OK || (status == FSTEP_ACCESS_FAILED && chip.faults));
    const int found = restart(pending);
    CHECK(found == next || (found == old && status != FSTEP_OK));
    return found;
}

static void cut_power_at_every_byte(int old) {
    const flash before = chip;
    for (long power = 0, done = 0; !done; ++power) {
        for (outcome pending = KEPT; pending < OUTCOMES; ++pending, ++cuts) {
            chip = before;
            chip.power = power;
            const int found = save_and_restart(old, 3, pending);
            done = found == 3 && pending == DROPPED ? 1 : done;
            if (power % 16 == pending) { /* and again in the next save */
                chip.power = power * 31 % 3000;
                save_and_restart(found, 4, pending);
            }
        }
    }
    chip = before;
}

static void fail_every_call_of_a_save(int old) {
    chip.calls = 0;
    const flash before = chip;
    for (int mode = 0; mode < 2; ++mode) {
        for (long call = 0;; ++call, ++faults) {
            chip = before;
            chip.failing_call = call, chip.keeps_failing = mode;
            const fstep_status status = save(3);
            CHECK(status == (chip.faults ? FSTEP_ACCESS_FAILED : FSTEP_OK));
            const int found = restart(KEPT);
            CHECK(found == 3 || (found == old && status != FSTEP_OK));
            if (status == FSTEP_OK) {
                break;
            }
            CHECK(save_and_restart(found, 4, DROPPED) == 4);
        }
    }
    /* A worn cell: the write seems to succeed, but only a save that can be loaded may say so. */
    for (long call = 0, hit = 1; hit; ++call, ++faults) {
        chip = before;
        chip.failing_call = call, chip.lies = true;
        const fstep_status status = save(3);
        hit = chip.faults;
        const int found = restart(KEPT);
        CHECK(status == FSTEP_OK ? found == 3 : found <= 3);
    }
    chip = before;
}

static void fail_every_call_of_a_load(void) {
    const fstep_contents weights = {.weights_only = true};
    store = blank_flash(&chip, 8, true);
    live = generations[2];
    OK(fstep_save(optimizer, &contents, &store, NULL, NULL));
    long untouched = 0, torn = 0;
    for (int mode = 0; mode < 3; ++mode) {
        for (long call = 0;; ++call, ++faults) {
            live = generations[1];
            power_cycle(&chip, DROPPED);
            chip.failing_call = call, chip.keeps_failing = mode == 1, chip.lies = mode == 2;
            const fstep_status status = fstep_load(optimizer, &contents, &store, &error);
            if (!chip.faults) {
                CHECK(status == FSTEP_OK && is(2));
                break;
            }
            CHECK(status == (chip.lies ? FSTEP_INVALID_EXTERNAL_DATA : FSTEP_ACCESS_FAILED));
            power_cycle(&chip, KEPT);
            if (is(1)) {
                ++untouched;
                continue;
            }
            ++torn;
            CHECK(fstep_store_save(optimizer, NULL, &store, NULL) == FSTEP_INVALID_STATE);
            OK(fstep_load(optimizer, &weights, &store, NULL)); /* not enough */
            CHECK(fstep_step(optimizer, gradients, 1, NULL, &error) == FSTEP_INVALID_STATE);
            CHECK(error.reason == FSTEP_HALF_LOADED);
            OK(fstep_load(optimizer, &contents, &store, NULL));
            CHECK(is(2));
        }
    }
    CHECK(untouched > torn && torn > 0);
}

static void lose_the_newest_to_rot(void) {
    store = blank_flash(&chip, 8, true);
    OK(save(1));
    OK(save(2));
    chip.cells[FLASH_BYTES / 2 + 900] ^= 4;
    CHECK(restart(KEPT) == 1);
    cut_power_at_every_byte(1); /* the good slot must not be the one that is overwritten */
    chip.cells[900] ^= 4;
    CHECK(fstep_store_load(optimizer, NULL, &store, NULL) == FSTEP_INVALID_EXTERNAL_DATA);
    CHECK(save_and_restart(0, 3, DROPPED) == 3);
}

static void wrap_the_sequence(void) {
    store = blank_flash(&chip, 8, true);
    OK(save(1));
    memcpy(chip.cells + FLASH_BYTES / 2 - 8, (uint32_t[]){UINT32_MAX - 1, 1}, 8);
    for (int next = 2; next < GENERATIONS; ++next) {
        CHECK(save_and_restart(next - 1, next, KEPT) == next);
    }
}

#define REFUSED(change, call, why)                                                                 \
    do {                                                                                           \
        fstep_medium medium = store;                                                               \
        fstep_tensor tensors[2] = {gradients[0], gradients[0]};                                    \
        tensors[0].name = "b", tensors[1].name = "a";                                              \
        fstep_contents given = {tensors, 2, &property, 1, false, false};                           \
        change;                                                                                    \
        CHECK(call(optimizer, &given, &medium, NULL) == (fstep_status)((why) >> 8));               \
        CHECK(call(optimizer, &given, &medium, &error) && error.reason == (why));                  \
        CHECK(is(1) && !memcmp(chip.cells, chip.synced, FLASH_BYTES));                             \
    } while (0)

static void refuse_bad_arguments(void) {
    store = blank_flash(&chip, 8, true);
    OK(save(1));
    REFUSED(medium.write = NULL, fstep_store_save, FSTEP_NULL_ARGUMENT);
    REFUSED(medium.read = NULL, fstep_store_load, FSTEP_NULL_ARGUMENT);
    REFUSED(medium.buffer_size = FSTEP_MIN_BUFFER - 1, fstep_store_save, FSTEP_BAD_MEDIUM);
    REFUSED(medium.write_size = 256, fstep_store_save, FSTEP_BAD_MEDIUM);
    REFUSED(medium.origin = 4, fstep_load, FSTEP_BAD_MEDIUM);
    REFUSED(medium.origin = 8, fstep_store_save, FSTEP_BAD_MEDIUM);
    REFUSED(medium.erase_size = 0, fstep_store_save, FSTEP_BAD_MEDIUM);
    REFUSED(medium.size = BLOCK, fstep_store_save, FSTEP_BAD_MEDIUM);
    REFUSED(medium.size = 4 * BLOCK, fstep_store_save, FSTEP_MEDIUM_FULL);
    REFUSED(tensors[1].name = "b", fstep_store_save, FSTEP_DUPLICATE_NAME);
    REFUSED(tensors[1].name = "w", fstep_store_save, FSTEP_DUPLICATE_NAME);
    REFUSED(tensors[1].name = "", fstep_store_save, FSTEP_BAD_NAME);
    REFUSED(given.frozen = NULL, fstep_store_save, FSTEP_BAD_NAME);
    REFUSED(tensors[1].rank = 9, fstep_store_save, FSTEP_BAD_RANK);
    REFUSED(tensors[1].data = NULL, fstep_store_save, FSTEP_NULL_ARGUMENT);
    REFUSED(tensors[1].dtype = FSTEP_OTHER_DTYPE, fstep_store_save, FSTEP_NOT_STORABLE);
    REFUSED(tensors[1].sizes = &(size_t){SIZE_MAX / 4}, fstep_store_save, FSTEP_NOT_STORABLE);
    REFUSED((void)0, fstep_store_load, FSTEP_NOT_IN_CHECKPOINT);
    const char *not_utf8[] = {"\x80",    "\xC0\x80",         "\xE0\x9F\x80",    "\xED\xA0\x80",
                              "caf\xE9", "\xF0\x8F\x80\x80", "\xF4\x90\x80\x80"};
    for (size_t i = 0; i < sizeof not_utf8 / sizeof *not_utf8; ++i) {
        REFUSED(tensors[1].name = not_utf8[i], fstep_store_save, FSTEP_BAD_TEXT);
    }
    CHECK(fstep_load(NULL, NULL, &store, NULL) == FSTEP_INVALID_ARGUMENT);
    CHECK(fstep_save(optimizer, NULL, NULL, NULL, NULL) == FSTEP_INVALID_ARGUMENT);
    CHECK(fstep_save_records(NULL, NULL, 0, &store, NULL, NULL) == FSTEP_INVALID_ARGUMENT);
    CHECK(fstep_open_checkpoint(NULL, &store, NULL) == FSTEP_INVALID_ARGUMENT);
    OK(fstep_prepare(optimizer, gradients, 1, NULL, NULL));
    CHECK(fstep_store_load(optimizer, NULL, &store, NULL) == FSTEP_INVALID_STATE);
    CHECK(fstep_store_save(optimizer, NULL, &store, NULL) == FSTEP_INVALID_STATE);
    fstep_abort(optimizer);
}

static void load_text_into_the_room_there_is(void) {
    char name[200] = "note", text[8] = "abc";
    fstep_property note = {name, FSTEP_UINT8, text, 3};
    const fstep_contents given = {.properties = &note, .property_count = 1};
    store = blank_flash(&chip, 8, true);
    OK(fstep_store_save(optimizer, &given, &store, NULL));
    note.size = 2;
    CHECK(fstep_store_load(optimizer, &given, &store, &error) && error.reason == FSTEP_OTHER_SHAPE);
    memset(text, 'x', note.size = sizeof text);
    OK(fstep_store_load(optimizer, &given, &store, NULL));
    CHECK(!memcmp(text, "abc\0\0\0\0", sizeof text));
    memset(name, 'n', store.buffer_size); /* which could be written, but never loaded */
    CHECK(fstep_store_save(optimizer, &given, &store, &error) && error.reason == FSTEP_BAD_MEDIUM);
}

int main(void) {
    train();
    for (int kind = 0; kind < 2; ++kind) {
        store = kind ? blank_flash(&chip, 1, false) : blank_flash(&chip, 32, true);
        for (int old = 0; old < 3; ++old) { /* with no slot, one and both in use */
            CHECK(restart(DROPPED) == old);
            cut_power_at_every_byte(old);
            fail_every_call_of_a_save(old);
            OK(save(old + 1));
        }
    }
    fail_every_call_of_a_load();
    lose_the_newest_to_rot();
    wrap_the_sequence();
    refuse_bad_arguments();
    load_text_into_the_room_there_is();
    printf("%ld %ld\n", cuts, faults);
    return 0;
}
