/* What the tests share. */
#include "check.h"

small_world world;
static small_world remembered;
unsigned char large_arena[sizeof large_arena];
fstep_error last_error;

static const size_t A_SIZES[] = {2, 3}, B_SIZES[] = {B};
const fstep_tensor parameters[2] = {{"a", world.a, FSTEP_FLOAT32, 2, A_SIZES, NULL},
                                    {"b", world.b, FSTEP_FLOAT32, 1, B_SIZES, NULL}};
const fstep_tensor gradients[2] = {{"a", world.da, FSTEP_FLOAT32, 2, A_SIZES, NULL},
                                   {"b", world.db, FSTEP_FLOAT32, 1, B_SIZES, NULL}};

void reset_world(void) {
    memset(world.arena, 0, sizeof world.arena);
    for (size_t i = 0; i < B; ++i) {
        world.a[i % A] = world.da[i % A] = world.b[i] = world.db[i] = world.spare[i] = 1;
    }
}

void remember_world(void) { memcpy(&remembered, &world, sizeof world); }

bool world_is_unchanged(void) { return memcmp(&remembered, &world, sizeof world) == 0; }

fstep_group_spec usual_group(const fstep_algorithm *algorithm) {
    fstep_group_spec group = {fstep_default_hyper(algorithm), parameters, 2, NULL};
    group.hyper.lr = 0.1;
    group.hyper.weight_decay = 0;
    return group;
}

fstep_optimizer *create_sized(fstep_config config, fstep_group_spec group, size_t size) {
    fstep_optimizer *optimizer = NULL;
    reset_world();
    OK(fstep_create(&config, &group, 1, world.arena, size, &optimizer, NULL));
    return optimizer;
}

fstep_optimizer *create_adamw(void) {
    const fstep_config config = {.algorithm = fstep_adamw()};
    return create_sized(config, usual_group(config.algorithm), sizeof world.arena);
}

fstep_tensor vector(const char *name, float *data, const size_t *length) {
    return (fstep_tensor){name, data, FSTEP_FLOAT32, 1, length, NULL};
}

bool all_near(const float *values, size_t count, float expected) {
    while (count && __builtin_fabsf(values[count - 1] - expected) <= 1e-6f) {
        --count;
    }
    return count == 0;
}

bool has_subject(const char *subject) {
    return last_error.subject && strcmp(last_error.subject, subject) == 0;
}

/* 24 bits. */
uint32_t next_random(uint32_t *seed) {
    *seed = *seed * 1664525u + 1013904223u;
    return *seed >> 8;
}
