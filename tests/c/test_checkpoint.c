/* Checkpoint calls that only C can get wrong. Power cuts and damaged files are in tests/core. */
#include "check.h"

static unsigned char *const disk = large_arena;
static unsigned char buffer[FSTEP_MIN_BUFFER];
static size_t lost_from, lost_to; /* writes that start here claim success, and do nothing */
static const size_t LENGTH = B;

static bool read_disk(void *context, size_t offset, void *data, size_t size) {
    (void)context;
    return memcpy(data, disk + offset, size);
}

static bool write_disk(void *context, size_t offset, const void *data, size_t size) {
    (void)context;
    return (offset >= lost_from && offset < lost_to) || memcpy(disk + offset, data, size);
}

static const fstep_medium MEDIUM = {.read = read_disk,
                                    .write = write_disk,
                                    .size = 8192,
                                    .buffer = buffer,
                                    .buffer_size = sizeof buffer};

static void bad_media(void) {
    fstep_optimizer *optimizer = create_adamw();
    fstep_medium medium = MEDIUM;
    REFUSED(fstep_load(optimizer, NULL, NULL, error), FSTEP_NULL_ARGUMENT);
    medium.buffer = NULL;
    REFUSED(fstep_save(optimizer, NULL, &medium, NULL, error), FSTEP_NULL_ARGUMENT);
    medium = MEDIUM;
    medium.origin = SIZE_MAX - 100;
    REFUSED(fstep_save(optimizer, NULL, &medium, NULL, error), FSTEP_BAD_MEDIUM);
    medium = MEDIUM;
    medium.write_size = 8, medium.erase_size = 12;
    REFUSED(fstep_store_save(optimizer, NULL, &medium, error), FSTEP_BAD_MEDIUM);
    medium = MEDIUM;
    OK(fstep_save(optimizer, NULL, NULL, &medium.size, NULL));
    OK(fstep_save(optimizer, NULL, &medium, NULL, NULL));
    --medium.size;
    REFUSED(fstep_save(optimizer, NULL, &medium, NULL, error), FSTEP_MEDIUM_FULL);
}

static void a_store_notices_writes_that_are_lost(void) {
    const size_t half = MEDIUM.size / 2,
                 losses[][2] = {{half, half + 200}, {2 * half - 16, 2 * half}};
    for (size_t i = 0; i < COUNT(losses); ++i) {
        fstep_optimizer *optimizer = create_adamw();
        memset(disk, 0, MEDIUM.size);
        OK(fstep_store_save(optimizer, NULL, &MEDIUM, NULL));
        OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
        lost_from = losses[i][0], lost_to = losses[i][1];
        REFUSED(fstep_store_save(optimizer, NULL, &MEDIUM, error), FSTEP_WRITE_FAILED);
        lost_to = 0;
        OK(fstep_store_load(optimizer, NULL, &MEDIUM, NULL));
        CHECK(all_near(world.b, B, 1));
    }
}

static void refuse_record(fstep_record record, fstep_reason reason) {
    const fstep_record thrice[] = {record, record, record};
    REFUSED(fstep_save_records(&(fstep_summary){0}, thrice, 3, &MEDIUM, NULL, error), reason);
}

static void bad_records(void) {
    const fstep_summary unknown = {.state_dtype = FSTEP_INT64};
    REFUSED(fstep_save_records(&unknown, NULL, 0, &MEDIUM, NULL, error), FSTEP_BAD_CHOICE);
    REFUSED(fstep_save_records(&unknown, NULL, 1, &MEDIUM, NULL, error), FSTEP_NULL_ARGUMENT);
    const size_t huge = PTRDIFF_MAX / sizeof(float);
    refuse_record((fstep_record){.kind = FSTEP_FROZEN, .tensor = vector("x", world.b, &huge)},
                  FSTEP_SIZE_OVERFLOW);
    refuse_record((fstep_record){.kind = FSTEP_FROZEN}, FSTEP_BAD_NAME);
    refuse_record((fstep_record){.kind = FSTEP_FROZEN, .tensor.name = ""}, FSTEP_BAD_NAME);
    refuse_record((fstep_record){.kind = FSTEP_FROZEN, .tensor.name = "\xF5"}, FSTEP_BAD_TEXT);
    const fstep_record unstorable[] = {
        {.kind = FSTEP_FROZEN, .tensor = vector("x", world.b, NULL)},
        {.kind = FSTEP_FROZEN, .tensor = parameters[0], .moment_count = 1},
        {.kind = FSTEP_FROZEN, .tensor = {.name = "x", .dtype = FSTEP_OTHER_DTYPE}},
        {.kind = FSTEP_PROPERTY, .tensor = parameters[0]},
        {.kind = FSTEP_PROPERTY, .tensor.name = "float32"},
        {.kind = FSTEP_GROUP, .tensor = parameters[0]},
        {.kind = FSTEP_END, .tensor = parameters[0]}};
    for (size_t i = 0; i < COUNT(unstorable); ++i) {
        refuse_record(unstorable[i], FSTEP_NOT_STORABLE);
    }
}

static void bad_places_to_load_into(void) {
    fstep_optimizer *optimizer = create_adamw();
    fstep_tensor frozen = vector("x", world.spare, &LENGTH);
    const fstep_contents contents = {.frozen = &frozen, .frozen_count = 1};
    OK(fstep_save(optimizer, &contents, &MEDIUM, NULL, NULL));
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    frozen = vector("x", NULL, &LENGTH);
    REFUSED(fstep_load(optimizer, &contents, &MEDIUM, error), FSTEP_NULL_ARGUMENT);
    frozen = vector("x", world.spare, NULL);
    REFUSED(fstep_load(optimizer, &contents, &MEDIUM, error), FSTEP_OTHER_SHAPE);
    frozen.rank = 0;
    REFUSED(fstep_load(optimizer, &contents, &MEDIUM, error), FSTEP_OTHER_SHAPE);
    frozen = (fstep_tensor){"x", world.spare, FSTEP_INT32, 1, &LENGTH, NULL};
    REFUSED(fstep_load(optimizer, &contents, &MEDIUM, error), FSTEP_OTHER_SHAPE);
    frozen.name = "a";
    REFUSED(fstep_load(optimizer, &contents, &MEDIUM, error), FSTEP_DUPLICATE_NAME);
}

static void tensors_that_joined_an_earlier_group_come_back(void) {
    const fstep_config config = {.algorithm = fstep_adamw()};
    fstep_group_spec spec = usual_group(config.algorithm);
    spec.count = 0;
    fstep_optimizer *optimizer = create_sized(config, spec, sizeof world.arena);
    spec.count = 1;
    OK(fstep_add_groups(optimizer, &spec, 1, NULL));
    spec.tensors = parameters + 1, spec.join = fstep_next_group(optimizer, NULL);
    OK(fstep_add_groups(optimizer, &spec, 1, NULL));
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    OK(fstep_save(optimizer, NULL, &MEDIUM, NULL, NULL));
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    OK(fstep_load(optimizer, NULL, &MEDIUM, NULL));
    CHECK(all_near(world.a, A, 0.9f) && all_near(world.b, B, 0.9f));
    optimizer = create_sized(
        config, (fstep_group_spec){.hyper = spec.hyper, .tensors = parameters + 1, .count = 1},
        sizeof world.arena);
    REFUSED(fstep_load(optimizer, NULL, &MEDIUM, error), FSTEP_OTHER_IN_CHECKPOINT);
}

/* Reads the first moment of "b" into `spare`, and passes over all else. */
static fstep_status read_one_moment(void) {
    fstep_reader reader;
    fstep_status status = fstep_open_checkpoint(&reader, &MEDIUM, NULL);
    do {
        OK(status);
        OK(fstep_next_record(&reader, NULL));
        if (reader.record.kind == FSTEP_PARAMETER && strcmp(reader.record.tensor.name, "b") == 0) {
            reader.record.moments[0] = world.spare;
        }
        status = fstep_read_record(&reader, &last_error);
    } while (reader.record.kind != FSTEP_END);
    return status;
}

static void a_tool_reads_what_it_wants_and_still_sees_damage_to_the_rest(void) {
    fstep_optimizer *optimizer = create_adamw();
    size_t size;
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    OK(fstep_save(optimizer, NULL, &MEDIUM, &size, NULL));
    OK(read_one_moment());
    CHECK(all_near(world.spare, B, 0.1f));
    disk[size - 12] ^= 1;
    CHECK(read_one_moment() != FSTEP_OK && last_error.reason == FSTEP_BAD_CHECKSUM);
}

#if SIZE_MAX > UINT32_MAX
static void too_many_records(void) {
    static fstep_property properties[FSTEP_MAX_RECORDS];
    static char names[FSTEP_MAX_RECORDS][4];
    for (size_t i = 0; i < COUNT(properties); ++i) {
        const char ascending[] = {(char)(1 + i / 10000), (char)(1 + i / 100 % 100),
                                  (char)(1 + i % 100)};
        properties[i] = (fstep_property){memcpy(names[i], ascending, 3), FSTEP_UINT8, NULL, 0};
    }
    const fstep_contents contents = {.properties = properties, .property_count = COUNT(properties)};
    CHECK(fstep_save(create_adamw(), &contents, &MEDIUM, NULL, &last_error) != FSTEP_OK);
    CHECK(last_error.reason == FSTEP_CHECKPOINT_TOO_LARGE);
}
#endif

void test_checkpoint(void) {
    bad_media();
    a_store_notices_writes_that_are_lost();
    bad_records();
    bad_places_to_load_into();
    tensors_that_joined_an_earlier_group_come_back();
    a_tool_reads_what_it_wants_and_still_sees_damage_to_the_rest();
#if SIZE_MAX > UINT32_MAX
    too_many_records();
#endif
}
