/* The machine's limit: the memory traffic of an all-or-nothing AdamW step, and little else. */
#include <stddef.h>

typedef float line __attribute__((vector_size(64), aligned(4)));
typedef unsigned bits __attribute__((vector_size(64), aligned(4), may_alias));

volatile unsigned sink;

void no_arithmetic(line *w, const line *g, line *m, line *v, size_t lines, int threads) {
#pragma omp parallel num_threads(threads) if (lines > 8192)
    {
        bits seen = {0};
#pragma omp for schedule(static)
        for (size_t i = 0; i < lines; ++i) {
            __builtin_prefetch(g + i + 256);
            seen |= (bits)g[i];
        }
        sink = seen[0] | seen[15];
#pragma omp for schedule(static) nowait
        for (size_t i = 0; i < lines; ++i) {
            __builtin_prefetch(w + i + 32);
            __builtin_prefetch(g + i + 32);
            __builtin_prefetch(m + i + 32);
            __builtin_prefetch(v + i + 32);
            w[i] += g[i];
            m[i] += g[i];
            v[i] += g[i];
        }
    }
}
