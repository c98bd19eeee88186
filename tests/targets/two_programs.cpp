// Opens a C folder's own program, and then other.fprog, which that folder was not written for.
#include "firmstep_model.h"

#include <cstdio>

int main() {
    const fstep_program *program;
    fstep_error error;
    if (fstep_open_program(firmstep_model_program, sizeof firmstep_model_program, &program,
                           &error)) {
        return 1;
    }
    const fstep_program_tensor *weight =
        fstep_get_program_tensor(program, FIRMSTEP_MODEL_INPUTS + 1);
    std::puts(fstep_get_program_text(program, weight->name));

    static uint32_t other[1 << 16];
    const size_t size = std::fread(other, 1, sizeof other, std::fopen("other.fprog", "rb"));
    if (fstep_open_program(other, size, &program, &error) != FSTEP_NOT_FOUND) {
        return 2;
    }
    std::puts(fstep_reason_text(error.reason));

    fstep_engine *engine;
    static unsigned char arena[FIRMSTEP_MODEL_PREDICTOR_BYTES];
    return fstep_create_predictor(program, FSTEP_FASTEST, arena, sizeof arena, &engine, &error);
}
