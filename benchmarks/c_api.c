/* Times the C API, with no Python in the way. Each argument is a shape, such as 10x64.
 * The build defines BACKEND. */
#define _POSIX_C_SOURCE 200809L

#include "firmstep_threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef struct model {
    fstep_config config;
    fstep_group_spec group;
    fstep_tensor *gradients;
    fstep_layout layout;
    void *arena;
    fstep_optimizer *optimizer;
} model;

static fstep_tensor describe(size_t index, char *shape) {
    char *name = malloc(40);
    snprintf(name, 40, "layers.%zu.weight", index);
    size_t *sizes = malloc(FSTEP_MAX_RANK * sizeof *sizes), rank = 0, count = 1;
    do {
        count *= sizes[rank++] = strtoul(shape, &shape, 10);
    } while (*shape++ == 'x' && rank < FSTEP_MAX_RANK);
    float *data = malloc(count * sizeof *data);
    for (size_t i = 0; i < count; ++i) {
        data[i] = (float)(i * 7919 % 1000) / 1000 - 0.4995f;
    }
    return (fstep_tensor){name, data, FSTEP_FLOAT32, rank, sizes, NULL};
}

static fstep_status plan(model *m) {
    return fstep_plan(&m->config, &m->group, 1, &m->layout, NULL);
}

static fstep_status create(model *m) {
    return fstep_create(&m->config, &m->group, 1, m->arena, m->layout.total, &m->optimizer, NULL);
}

static fstep_status step(model *m) {
    return fstep_step(m->optimizer, m->gradients, m->group.count, NULL, NULL);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Prints the mean seconds of a call, over a fiftieth of a second after a first one. */
static void measure(const char *title, fstep_status (*call)(model *), model *m) {
    fstep_status status = call(m);
    const double start = now();
    size_t calls = 0;
    for (size_t batch = 2; !status && now() < start + 0.02; calls += batch, batch = calls) {
        for (size_t i = 0; !status && i < batch; ++i) {
            status = call(m);
        }
    }
    if (status) {
        fprintf(stderr, "%s: %s\n", title, fstep_status_text(status));
        exit(1);
    }
    printf("%s %g\n", title, (now() - start) / (double)calls);
}

int main(int argc, char **argv) {
    const size_t count = (size_t)argc - 1;
    fstep_tensor *tensors = malloc(2 * count * sizeof *tensors);
    for (size_t i = 0; i < 2 * count; ++i) {
        tensors[i] = describe(i % count, argv[1 + i % count]);
    }
    model m = {.config = {.algorithm = fstep_adamw(), .backend = BACKEND},
               .gradients = tensors + count};
    m.group = (fstep_group_spec){fstep_default_hyper(m.config.algorithm), tensors, count, NULL};
    measure("fstep_plan", plan, &m);
    m.arena = malloc(m.layout.total);
    measure("fstep_create", create, &m);
    fstep_pool *pool = fstep_pool_create(2);
    fstep_set_parallel_for(m.optimizer, fstep_pool_for, pool);
    measure("fstep_step", step, &m);
    fstep_pool_destroy(pool);
    return 0;
}
