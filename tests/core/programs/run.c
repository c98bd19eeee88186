/* Trains each program that is named in several ways, and prints a digest of the bits, which all of
 * them must share: on every backend or, with -DREAL_THREADS, on pools of threads. */
#include "exercise.h"

#include <firmstep_threads.h>

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    REQUIRE(file && !fseek(file, 0, SEEK_END));
    void *data = filled(*size = (size_t)ftell(file), 4);
    rewind(file);
    REQUIRE(fread(data, 1, *size, file) == *size && !fclose(file));
    return data;
}

static void agree(const fstep_program *program, const setup *how, outcome expected) {
    const outcome found = exercise(program, how);
    REQUIRE(found.digest == expected.digest && found.refusals == expected.refusals);
}

#ifdef REAL_THREADS
static uint32_t digest_on_pools(const fstep_program *program, size_t rows) {
    setup how = {.rows = rows};
    const outcome expected = exercise(program, &how);
    for (how.threads = 2; how.threads <= 3; ++how.threads) {
        how.parallel_for = fstep_pool_for;
        how.context = fstep_pool_create(how.threads);
        agree(program, &how, expected);
        fstep_pool_destroy(how.context);
    }
    return expected.digest;
}

static uint32_t digest_of_runs(const fstep_program *program) {
    return digest_on_pools(program, program->most_rows) ^
           digest_on_pools(program, program->routines[FSTEP_TRAINING].fewest_rows);
}
#else
static uint32_t digest_of_runs(const fstep_program *program) {
    setup how = {.rows = program->most_rows};
    const outcome full = exercise(program, &how);
    how.parallel_for = last_task_first;
    how.threads = 100;
    agree(program, &how, full);
    how.threads = 3;
    how.wild_indices = true;
    REQUIRE(exercise(program, &how).refusals);

    how = (setup){.rows = program->routines[FSTEP_TRAINING].fewest_rows};
    const outcome shortest = exercise(program, &how);
    REQUIRE(!full.refusals && !shortest.refusals);
    how.parallel_for = last_task_first;
    how.threads = 3;
    for (how.backend = FSTEP_SCALAR; how.backend <= FSTEP_AVX512; ++how.backend) {
        how.misalignment += 13;
        how.regions_apart = true;
        if (fstep_backend_usable(how.backend)) {
            agree(program, &how, shortest);
        }
    }
    return full.digest ^ shortest.digest;
}
#endif

int main(int count, char **paths) {
    for (int i = 1; i < count; ++i) {
        size_t size;
        void *data = read_file(paths[i], &size);
        const fstep_program *program;
        REQUIRE(!fstep_open_program(data, size, &program, NULL));
        printf("%08lx\n", (unsigned long)digest_of_runs(program));
        free(data);
    }
    return 0;
}
