/* A device that trains, saves to its flash, and restarts. */
#ifndef DEVICE_H
#define DEVICE_H

#include "flash.h"

#define OK(call) CHECK((call) == FSTEP_OK)

enum {
    WEIGHTS = 40,
    GENERATIONS = 5
};

typedef struct device {
    _Alignas(64) uint8_t arena[1280];
    float weights[WEIGHTS];
    int64_t generation;
} device;

static device live, generations[GENERATIONS]; /* the device after each step */
static fstep_optimizer *optimizer;
static float gradient[WEIGHTS];
static const size_t shape[] = {WEIGHTS};
static const fstep_tensor gradients[] = {{"w", gradient, FSTEP_FLOAT32, 1, shape, NULL}};
static const fstep_property property = {"generation", FSTEP_INT64, &live.generation, 0};
static const fstep_contents contents = {.properties = &property, .property_count = 1};

static flash chip;
static fstep_medium store;
static fstep_error error;

static void train(void) {
    const fstep_tensor parameter = {"w", live.weights, FSTEP_FLOAT32, 1, shape, NULL};
    const fstep_group_spec group = {fstep_default_hyper(fstep_adamw()), &parameter, 1, NULL};
    const fstep_config config = {.algorithm = fstep_adamw()};
    OK(fstep_create(&config, &group, 1, live.arena, sizeof live.arena, &optimizer, NULL));
    for (; live.generation < GENERATIONS; ++live.generation) {
        generations[live.generation] = live;
        for (int i = 0; i < WEIGHTS; ++i) {
            gradient[i] = (float)((i * 7 + live.generation * 5) % 11 - 5);
        }
        OK(fstep_step(optimizer, gradients, 1, NULL, NULL));
    }
}

static bool is(int64_t generation) { return !memcmp(&live, &generations[generation], sizeof live); }

static fstep_status save(int generation) {
    live = generations[generation];
    const fstep_status status = fstep_store_save(optimizer, &contents, &store, &error);
    CHECK(is(generation));
    return status;
}

/* The generation that a restart finds, every byte of it; 0 for an empty store. */
static int restart(outcome pending) {
    power_cycle(&chip, pending);
    live = generations[0];
    error.reason = 0;
    const fstep_status status = fstep_store_load(optimizer, &contents, &store, &error);
    CHECK(status == (live.generation ? FSTEP_OK : FSTEP_NOT_FOUND) && is(live.generation));
    return (int)live.generation;
}

#endif
