/* Loads each input as it is, and again with its checksums made valid. A refusal must change
 * nothing, and what is accepted must step, save and load again. The seeds fit `create`. */
#include "../../runtime/src/checkpoint/format.h"

#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

static struct world {
    _Alignas(64) uint8_t arena[2048];
    float w[6], b[37], other;
    int16_t table[4];
    char note[8];
} world, before;

static const size_t matrix[] = {2, 3}, vector[] = {37}, square[] = {2, 2};
static const fstep_tensor parameters[] = {
    {"w", world.w, FSTEP_FLOAT32, 2, matrix, (const ptrdiff_t[]){4, 8}},
    {"b", world.b, FSTEP_FLOAT32, 1, vector, NULL},
    {"other", &world.other, FSTEP_FLOAT32, 0, NULL, NULL},
};
static const fstep_tensor table = {"table", world.table, FSTEP_INT16,
                                   2,       square,      (const ptrdiff_t[]){2, 4}};
static const fstep_property note = {"note", FSTEP_UINT8, world.note, sizeof world.note};

typedef struct file {
    uint8_t *bytes;
    size_t reads_until_change; /* 0: the medium stays as it is */
} file;

static bool read_file(void *context, size_t offset, void *data, size_t size) {
    file *from = context;
    memcpy(data, from->bytes + offset, size);
    if (from->reads_until_change && --from->reads_until_change == 0) {
        *(uint8_t *)data ^= (uint8_t)(offset | 1);
    }
    return true;
}

static bool write_file(void *context, size_t offset, const void *data, size_t size) {
    memcpy(((file *)context)->bytes + offset, data, size);
    return true;
}

static fstep_medium medium_of(file *context, size_t size) {
    static uint8_t buffer[FSTEP_MIN_BUFFER];
    return (fstep_medium){.context = context,
                          .read = read_file,
                          .write = write_file,
                          .size = size,
                          .buffer = buffer,
                          .buffer_size = sizeof buffer};
}

/* An optimizer of the kind that the file is for, if it says. */
static fstep_optimizer *create(fstep_summary summary, bool defer_state) {
    const fstep_config config = {
        .algorithm = summary.algorithm == FSTEP_SGD    ? fstep_sgd()
                     : summary.algorithm == FSTEP_ADAM ? fstep_adam()
                                                       : fstep_adamw(),
        .state = summary.state_dtype == FSTEP_INT8       ? fstep_int8_state()
                 : summary.state_dtype == FSTEP_BFLOAT16 ? fstep_bfloat16_state()
                                                         : NULL,
        .defer_state = defer_state,
        .backend = FSTEP_SCALAR,
    };
    const fstep_hyper hyper = fstep_default_hyper(config.algorithm);
    const fstep_group_spec groups[] = {{hyper, parameters, 2, NULL},
                                       {hyper, parameters + 2, 1, NULL}};
    fstep_optimizer *optimizer;
    memset(&world, 0, sizeof world);
    REQUIRE(!fstep_create(&config, groups, 2, world.arena, sizeof world.arena, &optimizer, NULL));
    return optimizer;
}

static void check_usable(fstep_optimizer *optimizer, const fstep_contents *contents) {
    static uint8_t bytes[4096];
    static float gradient[37] = {1, -2};
    const fstep_medium medium = medium_of(&(file){bytes, 0}, sizeof bytes);
    fstep_error error;
    if (fstep_save(optimizer, contents, &medium, NULL, &error) == FSTEP_OK) {
        REQUIRE(!fstep_load(optimizer, contents, &medium, NULL));
    } else {
        REQUIRE(error.reason == FSTEP_BAD_WEIGHT); /* which loads, so that it can be mended */
    }
    const fstep_tensor gradients = {"b", gradient, FSTEP_FLOAT32, 1, vector, NULL};
    REQUIRE(!fstep_step(optimizer, &gradients, 1, NULL, NULL));
}

static void try_to_load(uint8_t *bytes, size_t size) {
    file input = {bytes, 0};
    const fstep_medium medium = medium_of(&input, size);
    fstep_reader reader = {0};
    const bool opens = fstep_open_checkpoint(&reader, &medium, NULL) == FSTEP_OK;
    const bool verifies = fstep_verify_checkpoint(&medium, NULL) == FSTEP_OK;
    for (int mode = 0; mode < (opens ? 3 : 1); ++mode) {
        fstep_optimizer *optimizer = create(reader.summary, mode == 1);
        const fstep_contents contents = {&table, mode != 1, &note, mode != 1, mode == 2, false};
        fstep_error error;
        before = world;
        if (fstep_load(optimizer, &contents, &medium, &error) != FSTEP_OK) {
            REQUIRE(!memcmp(&before, &world, sizeof world) && strlen(error.subject) > 0);
            continue;
        }
        REQUIRE(verifies || reader.in_store || contents.weights_only);
        check_usable(optimizer, &contents);

        /* The same file on a medium that answers wrongly once. */
        input.reads_until_change = 1 + fstep_crc(0, 0, bytes, size) % 128;
        const fstep_status status = fstep_load(optimizer, &contents, &medium, NULL);
        REQUIRE(status != FSTEP_OK || input.reads_until_change);
        input.reads_until_change = 0;
        REQUIRE(!fstep_load(optimizer, &contents, &medium, NULL));
    }
}

/* Also makes the data end where the file does. */
static bool make_checksums_valid(uint8_t *bytes, size_t size) {
    uint64_t json;
    fstep_stored_preamble preamble;
    const size_t least = sizeof json + sizeof preamble + sizeof(fstep_stored_checksums);
    if (size < least || (memcpy(&json, bytes, sizeof json), json > size - least)) {
        return false;
    }
    const size_t start = sizeof json + json, end = size - sizeof(fstep_stored_checksums);
    memcpy(&preamble, bytes + start, sizeof preamble);
    if (preamble.manifest_bytes > end - start) {
        return false;
    }
    const size_t middle = start + preamble.manifest_bytes;
    preamble.data_bytes = end - middle;
    memcpy(bytes + start, &preamble, sizeof preamble);
    const fstep_stored_checksums checksums = {fstep_crc(0, 0, bytes, middle),
                                              fstep_crc(0, 0, bytes + middle, end - middle)};
    memcpy(bytes + end, &checksums, sizeof checksums);
    return true;
}

static void try_as_a_store(uint8_t *bytes, size_t size) {
    const fstep_medium store = medium_of(&(file){bytes, 0}, size);
    fstep_optimizer *optimizer = create((fstep_summary){0}, false);
    before = world;
    if (fstep_store_load(optimizer, NULL, &store, NULL) != FSTEP_OK) {
        REQUIRE(!memcmp(&before, &world, sizeof world));
    }
    /* Whatever was there, what has just been saved is what loads. */
    world.other = 7;
    if (fstep_store_save(optimizer, NULL, &store, NULL) == FSTEP_OK) {
        world.other = 0;
        REQUIRE(!fstep_store_load(optimizer, NULL, &store, NULL) && world.other == 7);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t *bytes = memcpy(malloc(size), data, size);
    try_to_load(bytes, size);
    if (make_checksums_valid(bytes, size)) {
        try_to_load(bytes, size);
    }
    try_as_a_store(memcpy(bytes, data, size), size);
    free(bytes);
    return 0;
}
