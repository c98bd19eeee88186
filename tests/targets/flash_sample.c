/* What the sample in docs/checkpoints.md takes for granted. It finds no checkpoint, then saves. */
#include "firmstep.h"

#include <string.h>

static unsigned char cells[0x60000], arena[1024];

static bool flash_read(void *context, size_t offset, void *data, size_t size) {
    (void)context;
    return memcpy(data, cells + offset, size);
}

static bool flash_write(void *context, size_t offset, const void *data, size_t size) {
    (void)context;
    return memcpy(cells + offset, data, size);
}

static bool flash_erase(void *context, size_t offset) {
    (void)context;
    return memset(cells + offset, 0xFF, 4096);
}

int main(void) {
    float w = 3;
    const fstep_tensor parameter = {.name = "w", .data = &w};
    const fstep_config config = {.algorithm = fstep_adamw()};
    const fstep_group_spec group = {fstep_default_hyper(fstep_adamw()), &parameter, 1, NULL};
    fstep_optimizer *optimizer;
    fstep_error error;
    fstep_status status = fstep_create(&config, &group, 1, arena, sizeof arena, &optimizer, &error);
#include "sample.inc"
    w = 0;
    return status || fstep_store_load(optimizer, NULL, &flash, &error) || w != 3;
}
