/* What the sample in docs/firmware.md takes for granted. It finds no checkpoint, then saves. */
#include "firmstep_model.h"

#include <string.h>

static unsigned char cells[0x60000], arena[FIRMSTEP_MODEL_ARENA_BYTES];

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
    const fstep_program *program = (const fstep_program *)firmstep_model_program;
    const fstep_config config = firmstep_model_config();
    const fstep_hyper hyper = firmstep_model_hyper();
    fstep_engine *engine;
    fstep_optimizer *optimizer;
    fstep_error error;
    fstep_status status = fstep_create_trainer(program, &config, &hyper, arena, sizeof arena,
                                               &engine, &optimizer, &error);
    /* The first weight comes after the two inputs and the output. */
    float *weight = fstep_get_engine_values(engine, fstep_get_program_tensor(program, 3));
    *weight = 3;
#include "sample.inc"
    *weight = 0;
    return status || fstep_load_engine(engine, optimizer, NULL, 0, &flash, &error) || *weight != 3;
}
