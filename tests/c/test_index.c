/* The indexes by name and address, against a plain list. */
#include "check.h"

enum {
    TENSORS = 200,
    CELLS = 600
};

static float cells[CELLS];
static uint8_t owners[CELLS]; /* 0 if free, or else the tensor's number */
static size_t lengths[TENSORS + 1];

static bool is_free(size_t at, size_t length, size_t ignoring) {
    while (length && (!owners[at] || owners[at] == ignoring)) {
        ++at, --length;
    }
    return length == 0;
}

void test_index(void) {
    const fstep_config config = {.algorithm = fstep_sgd()};
    fstep_group_spec spec = {0};
    fstep_optimizer *optimizer;
    OK(fstep_create(&config, &spec, 1, large_arena, sizeof large_arena, &optimizer, NULL));
    spec.join = fstep_next_group(optimizer, NULL);
    uint32_t seed = 1;
    for (int round = 0; round < 3000; ++round) {
        const size_t number = 1 + next_random(&seed) % TENSORS;
        const char name[] = {(char)(1 + number % 15 * 17), (char)(number / 15), 0};
        const bool known = lengths[number];
        const size_t length = known ? lengths[number] : 1 + next_random(&seed) % 3;
        const size_t at = next_random(&seed) % (CELLS - length + 1);
        const fstep_tensor twice[] = {vector(name, cells + at, &length),
                                      vector(name, cells + at, &length)};
        spec.tensors = twice;
        spec.count = 2;
        CHECK(fstep_add_groups(optimizer, &spec, 1, NULL) == FSTEP_INVALID_ARGUMENT);
        CHECK((fstep_find_slot(optimizer, name) != NULL) == known);
        spec.count = 1;
        const fstep_status status = known ? fstep_move_parameter(optimizer, twice, NULL)
                                          : fstep_add_groups(optimizer, &spec, 1, NULL);
        CHECK((status == FSTEP_OK) == is_free(at, length, number));
        for (size_t i = 0; status == FSTEP_OK && i < CELLS; ++i) {
            const uint8_t others = owners[i] == number ? 0 : owners[i];
            owners[i] = i - at < length ? (uint8_t)number : others;
            lengths[number] = length;
        }
    }
}
