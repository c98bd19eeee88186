/* The least that trains with AdamW: one group of any tensors, with status codes for errors. */
#include "firmstep.h"

fstep_status train(const fstep_tensor *parameters, const fstep_tensor *gradients, size_t count,
                   void *arena, size_t size) {
    const fstep_config config = {.algorithm = fstep_adamw()};
    const fstep_group_spec group = {fstep_default_hyper(config.algorithm), parameters, count, NULL};
    fstep_optimizer *optimizer;
    const fstep_status status = fstep_create(&config, &group, 1, arena, size, &optimizer, NULL);
    return status ? status : fstep_step(optimizer, gradients, count, NULL, NULL);
}
