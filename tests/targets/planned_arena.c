/* Checks the sizes in firmstep_plan.h against the library on the target. model.h has the rest. */
#include "board.h"
#include "firmstep_plan.h"
#include "model.h"

enum {
    TENSORS = sizeof tensors / sizeof *tensors
};

static unsigned char arena[FIRMSTEP_ARENA_BYTES];
_Static_assert(sizeof arena <=
                   FSTEP_ARENA_BOUND(TENSORS, TENSORS, LONGEST_NAME, WEIGHTS, MOMENTS, DTYPE),
               "the bound is too low");

int main(void) {
    const fstep_config config = {.algorithm = ALGORITHM(), .state = STATE()};
    fstep_group_spec groups[TENSORS];
    for (size_t i = 0; i < TENSORS; ++i) {
        groups[i] = (fstep_group_spec){fstep_default_hyper(config.algorithm), tensors + i, 1, NULL};
        groups[i].hyper.amsgrad = MOMENTS == 3;
        groups[i].hyper.momentum = MOMENTS == 1 ? 0.9 : 0;
    }
    for (size_t size = sizeof arena - 1; size <= sizeof arena; ++size) {
        fstep_optimizer *optimizer;
        board_print_number(" ", size);
        board_print_number(" ",
                           fstep_create(&config, groups, TENSORS, arena, size, &optimizer, NULL));
    }
    return 0;
}
