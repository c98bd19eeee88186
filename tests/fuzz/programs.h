/* What the two fuzzers of the engine share. */
#include "fenced.h"

#include "../../runtime/src/base/crc.h"
#include "../core/programs/exercise.h"

/* Makes the checksum valid, so that the bytes reach the verifier. Gives NULL if that refuses. */
static const fstep_program *seal_and_open(fstep_program *data, size_t size) {
    const size_t unchecked = offsetof(fstep_program, size);
    if (size >= sizeof *data && data->size >= unchecked && data->size <= size) {
        data->checksum =
            fstep_crc(fstep_fastest_crc(), 0, (char *)data + unchecked, data->size - unchecked);
    }
    const fstep_program *program;
    return fstep_open_program(data, size, &program, NULL) ? NULL : program;
}
