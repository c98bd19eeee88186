/* The machine's limit: the memory traffic of an unchecked AdamW step, and next to nothing else. */
#include <stddef.h>

typedef float line __attribute__((vector_size(64), aligned(4)));

void no_arithmetic(line *w, const line *g, line *m, line *v, size_t lines, int threads) {
#pragma omp parallel for num_threads(threads) if (lines > 8192)
    for (size_t i = 0; i < lines; ++i) {
        __builtin_prefetch(w + i + 16);
        __builtin_prefetch(g + i + 16);
        __builtin_prefetch(m + i + 16);
        __builtin_prefetch(v + i + 16);
        w[i] += g[i];
        m[i] += g[i];
        v[i] += g[i];
    }
}
