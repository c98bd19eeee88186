/* Prints the GFLOP/s of one core that does nothing but multiply-adds, on vectors of LANES floats.
 */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <time.h>

typedef float vector __attribute__((vector_size(4 * LANES)));

/* Enough independent chains to hide an instruction's latency, and few enough for the registers. */
enum {
    CHAINS = 12,
    REPEATS = 2000000,
    TRIES = 40
};

static volatile vector unknown_to_the_compiler;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double seconds_for_one_try(void) {
    vector chains[CHAINS], x = unknown_to_the_compiler, y = unknown_to_the_compiler;
    for (int i = 0; i < CHAINS; i++) {
        chains[i] = unknown_to_the_compiler;
    }
    double start = now();
    for (int repeat = 0; repeat < REPEATS; repeat++) {
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) {
            chains[i] = chains[i] * x + y;
        }
    }
    for (int i = 0; i < CHAINS; i++) {
        unknown_to_the_compiler = chains[i];
    }
    return now() - start;
}

int main(void) {
    double least = seconds_for_one_try();
    for (int i = 1; i < TRIES; i++) {
        double seconds = seconds_for_one_try();
        if (seconds < least) {
            least = seconds;
        }
    }
    printf("%f\n", 2e-9 * LANES * CHAINS * REPEATS / least);
    return 0;
}
