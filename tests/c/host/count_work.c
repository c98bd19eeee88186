/* Prints how many basic blocks the core runs to set up N tensors and step them in reverse order.
 * The core must be built with -fsanitize-coverage=trace-pc, and this file without. */
#include "firmstep.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MOST = 10000
};

static unsigned long long blocks;

void __sanitizer_cov_trace_pc(void);
void __sanitizer_cov_trace_pc(void) { ++blocks; }

int main(int argc, char **argv) {
    static char names[MOST][32], arena[MOST * 320];
    static float weights[MOST], slope;
    static fstep_tensor parameters[MOST], gradients[MOST];
    const size_t count = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    if (count > MOST) {
        return EXIT_FAILURE;
    }
    for (size_t i = 0; i < count; ++i) { /* sorted names and addresses ruin a plain search tree */
        snprintf(names[i], sizeof *names, "%06zu", i);
        parameters[i] = (fstep_tensor){.name = names[i], .data = &weights[i]};
        gradients[count - 1 - i] = (fstep_tensor){.name = names[i], .data = &slope};
    }
    const fstep_config config = {.algorithm = fstep_adamw()};
    const fstep_group_spec group = {fstep_default_hyper(fstep_adamw()), parameters, count, NULL};
    fstep_optimizer *optimizer;
    if (fstep_create(&config, &group, 1, arena, sizeof arena, &optimizer, NULL) != FSTEP_OK ||
        fstep_step(optimizer, gradients, count, NULL, NULL) != FSTEP_OK) {
        return EXIT_FAILURE;
    }
    printf("%llu\n", blocks);
    return EXIT_SUCCESS;
}
