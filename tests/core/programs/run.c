/* Trains each program that is named, on every backend and with several teams of threads, and
 * prints a digest of the bits, which all of those must share. -DWITH_POOL adds real threads. */
#include "exercise.h"

#ifdef WITH_POOL
#include <firmstep_threads.h>
#endif

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    REQUIRE(file && !fseek(file, 0, SEEK_END));
    void *data = filled(*size = (size_t)ftell(file));
    rewind(file);
    REQUIRE(fread(data, 1, *size, file) == *size && !fclose(file));
    return data;
}

static void agree(const fstep_program *program, const setup *how, outcome expected) {
    const outcome found = exercise(program, how);
    REQUIRE(found.digest == expected.digest && found.refusals == expected.refusals);
}

static uint32_t digest_with(const fstep_program *program, size_t rows, bool wild_indices) {
    setup how = {.backend = FSTEP_FASTEST, .rows = rows, .wild_indices = wild_indices};
    const outcome expected = exercise(program, &how);
    REQUIRE(wild_indices ? expected.refusals > 0 : !expected.refusals);
    for (how.backend = FSTEP_SCALAR; how.backend <= FSTEP_AVX512; ++how.backend) {
        how.misalignment += 13;
        if (fstep_backend_usable(how.backend)) {
            agree(program, &how, expected);
        }
    }
    how.backend = FSTEP_FASTEST;
    for (how.threads = 2; how.threads < 200; how.threads *= 7) {
        how.parallel_for = last_task_first;
        agree(program, &how, expected);
    }
#ifdef WITH_POOL
    for (how.threads = 2; how.threads <= 3; ++how.threads) {
        how.parallel_for = fstep_pool_for;
        how.context = fstep_pool_create(how.threads);
        agree(program, &how, expected);
        fstep_pool_destroy(how.context);
    }
#endif
    return expected.digest;
}

int main(int count, char **paths) {
    for (int i = 1; i < count; ++i) {
        size_t size;
        void *data = read_file(paths[i], &size);
        const fstep_program *program;
        REQUIRE(!fstep_open_program(data, size, &program, NULL));
        const uint32_t fewest = digest_with(program, program->routines[0].fewest_rows, false);
        const uint32_t most = digest_with(program, program->most_rows, false);
        digest_with(program, program->most_rows, true);
        printf("%08lx %08lx\n", (unsigned long)fewest, (unsigned long)most);
        free(data);
    }
    return 0;
}
