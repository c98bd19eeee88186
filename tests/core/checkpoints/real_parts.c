/* The store on flash that behaves as real parts do. The argument names the case to run. */
#include "device.h"

enum {
    HALF = FLASH_BYTES / 2,
    PAGE = 32,
    SEAL = HALF - PAGE /* from the start of its half */
};

/* Saves generations 1 to `count`. The odd ones go to the first half. */
static void start_with(int count) {
    store = blank_flash(&chip, PAGE, true);
    for (int generation = 1; generation <= count; ++generation) {
        OK(save(generation));
    }
}

static size_t half_of(int generation) { return generation % 2 ? 0 : HALF; }

static void saves_go_on(void) {
    for (int generation = 4; generation > 1; --generation) {
        OK(save(generation));
        CHECK(restart(KEPT) == generation && !error.reason);
    }
}

/* Cuts a save of generation 3 at every seventh byte, and then calls `meanwhile` if it is given. */
static void cut_everywhere(int old, void (*meanwhile)(void)) {
    const flash before = chip;
    fstep_status status = FSTEP_ACCESS_FAILED;
    for (long power = 0; status != FSTEP_OK; power += 7) {
        chip = before;
        chip.power = power;
        status = save(3);
        CHECK(status == FSTEP_OK || chip.power == 0);
        if (meanwhile) {
            meanwhile();
        }
        power_cycle(&chip, KEPT);
        const bool unreadable =
            !old && chip.blank_is_unreadable &&
            fstep_store_load(optimizer, NULL, &store, NULL) == FSTEP_ACCESS_FAILED;
        const int found = unreadable ? 0 : restart(KEPT);
        CHECK(found == 3 || (found == old && status != FSTEP_OK));
        saves_go_on();
    }
}

/* ---- An RP2040 cannot read its flash while it writes to it --------------------------------- */

static bool write_from_the_buffer(void *context, size_t offset, const void *data, size_t size) {
    CHECK(data == store.buffer);
    return write_flash(context, offset, data, size);
}

static void constant_tensor(void) {
    static const uint8_t table[500] = {1, 2, 3};
    const fstep_tensor frozen = {"table", (void *)table, FSTEP_UINT8, 1, &(size_t){500}, NULL};
    start_with(0);
    store.write = write_from_the_buffer;
    OK(fstep_store_save(optimizer, &(fstep_contents){.frozen = &frozen, .frozen_count = 1}, &store,
                        NULL));
}

/* ---- Cells that cannot be read ------------------------------------------------------------- */

static void cut_with_ecc(bool blank_is_unreadable) {
    for (int old = 0; old < 3; ++old) {
        start_with(0);
        chip.has_ecc = true;
        memset(chip.bad, chip.blank_is_unreadable = blank_is_unreadable, FLASH_BYTES);
        for (int generation = 1; generation <= old; ++generation) {
            OK(save(generation));
            CHECK(restart(KEPT) == generation && !error.reason);
        }
        cut_everywhere(old, NULL);
    }
}

static void half_written_cells(void) { cut_with_ecc(false); }

static void erased_cells(void) { cut_with_ecc(true); }

static long outage_start, outage_length;

static bool read_with_an_outage(void *context, size_t offset, void *data, size_t size) {
    const bool out = outage_start-- <= 0 && outage_length-- > 0;
    return !out && read_flash(context, offset, data, size);
}

/* However long reads fail for, a good checkpoint is not taken for a bad one. */
static void passing_read_faults(void) {
    start_with(2);
    store.read = read_with_an_outage;
    const flash before = chip;
    for (long start = 0; start < 100; ++start) {
        for (long length = 1; length < (start ? 12 : 8); ++length) {
            chip = before;
            outage_start = start, outage_length = length;
            const fstep_status status = fstep_store_load(optimizer, &contents, &store, &error);
            CHECK(status == FSTEP_ACCESS_FAILED || (status == FSTEP_OK && is(2)));
            outage_start = start, outage_length = length;
            chip.power = BLOCK;
            CHECK(save(3) == FSTEP_ACCESS_FAILED);
            outage_length = 0;
            CHECK(restart(KEPT) == 2);
        }
    }
    outage_start = 0, outage_length = 1000;
    CHECK(fstep_store_load(optimizer, &contents, &store, &error) == FSTEP_ACCESS_FAILED);
}

/* ---- A seal that reads now one way and now another ----------------------------------------- */

static size_t weak;

static void flip_a_bit(void) { chip.cells[weak + 9] ^= 1; }

static void fade_to_blank(void) { memset(chip.cells + weak, 0xFF, PAGE); }

static void become_unreadable(void) { chip.bad[weak] = true; }

static void (*const FADINGS[])(void) = {flip_a_bit, fade_to_blank, become_unreadable};
static void (*fading)(void);

/* Until the save has harmed the older half, that one is as good an answer as the weak one. */
static void fade_and_spoil_the_older(void) {
    fading();
    chip.cells[HALF - (weak - SEAL)] ^= restart(KEPT) == 1;
}

static void weak_seal(void) {
    for (size_t way = 0; way < 3; ++way) {
        for (int old = 1; old < 3; ++old) {
            start_with(old);
            weak = half_of(old) + SEAL, fading = FADINGS[way];
            cut_everywhere(old, old == 1 ? fading : fade_and_spoil_the_older);
        }
    }
}

static void returning_seal(void) {
    for (size_t way = 0; way < 3; ++way) {
        start_with(4);
        const flash before = chip;
        weak = half_of(4) + SEAL;
        FADINGS[way]();
        chip.cells[half_of(3)] ^= 1;
        CHECK(restart(KEPT) == 4);
        OK(save(1));
        memcpy(chip.cells + weak, before.cells + weak, PAGE);
        chip.bad[weak] = false;
        CHECK(restart(KEPT) == 1);
    }
}

/* ---- Reading a store ----------------------------------------------------------------------- */

static int generation_that_a_tool_reads(const fstep_medium *medium) {
    fstep_reader reader;
    int64_t read = 0, at_its_offset = 0;
    OK(fstep_verify_checkpoint(medium, NULL));
    error.reason = 0;
    OK(fstep_open_checkpoint(&reader, medium, &error));
    do {
        OK(fstep_next_record(&reader, NULL));
        if (reader.record.kind == FSTEP_PROPERTY) {
            reader.record.tensor.data = &read;
            memcpy(&at_its_offset, chip.cells + medium->origin + reader.offsets[0], sizeof read);
        }
        OK(fstep_read_record(&reader, NULL));
    } while (reader.record.kind != FSTEP_END);
    CHECK(read == at_its_offset);
    return (int)read;
}

static fstep_medium without_sizes(void) {
    fstep_medium dump = store;
    dump.write_size = dump.erase_size = 0, dump.erase = NULL;
    return dump;
}

static void tools_agree_with_the_device(void) {
    const int found = restart(KEPT);
    const fstep_medium dump = without_sizes();
    CHECK(generation_that_a_tool_reads(&store) == found);
    CHECK(generation_that_a_tool_reads(&dump) == found);
}

static void tools(void) {
    for (int old = 1; old < 3; ++old) {
        start_with(old);
        cut_everywhere(old, tools_agree_with_the_device);
    }
    start_with(2);
    store.erase_size = 0, store.erase = NULL, store.write_size = 0;
    chip.failing_call = 40, chip.calls = 0;
    CHECK(fstep_verify_checkpoint(&store, NULL) == FSTEP_ACCESS_FAILED);
}

static void damage(void) {
    const size_t places[] = {0, 100, 900, SEAL, SEAL + 8, SEAL + 15};
    for (size_t i = 0; i < 2 * sizeof places / sizeof *places; ++i) {
        for (int newest = 2; newest < 4; ++newest) {
            start_with(newest);
            const size_t at = half_of(newest) + places[i / 2];
            chip.cells[at] ^= i % 2, chip.bad[at] = !(i % 2);
            CHECK(restart(KEPT) == newest - 1 && error.reason);
            CHECK(generation_that_a_tool_reads(&store) == newest - 1 && error.reason);
            const fstep_medium dump = without_sizes();
            CHECK(chip.bad[at] ||
                  (generation_that_a_tool_reads(&dump) == newest - 1 && error.reason));
            saves_go_on();
        }
    }
    error.reason = FSTEP_READ_FAILED; /* left from an earlier call */
    CHECK(fstep_store_load(optimizer, NULL, &store, &error) == FSTEP_OK && !error.reason);
}

static void ruined_weights(void) {
    const float ruins[] = {__builtin_nanf(""), __builtin_inff(), -__builtin_inff()};
    start_with(2);
    const flash before = chip;
    for (size_t i = 0; i < WEIGHTS; ++i) {
        live = generations[3];
        live.weights[i] = ruins[i % 3];
        CHECK(fstep_store_save(optimizer, &contents, &store, &error) ==
              FSTEP_INVALID_EXTERNAL_DATA);
        CHECK(strcmp(error.subject, "w") == 0);
        CHECK(fstep_save(optimizer, &contents, &store, NULL, NULL) == FSTEP_INVALID_EXTERNAL_DATA);
        CHECK(memcmp(chip.cells, before.cells, FLASH_BYTES) == 0);
    }
}

#define CASE(name) {#name, name}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(constant_tensor), CASE(half_written_cells),
                 CASE(erased_cells),    CASE(passing_read_faults),
                 CASE(weak_seal),       CASE(returning_seal),
                 CASE(tools),           CASE(damage),
                 CASE(ruined_weights)};
    train();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
        if (count == 1 || strcmp(arguments[1], cases[i].name) == 0) {
            cases[i].run();
            puts(cases[i].name);
        }
    }
    return 0;
}
