/* Opens any bytes as a program, with the checksum made valid, and runs those that pass. */
#include "programs.h"

enum {
    MOST_BYTES = 4 << 20,
    MOST_POINTS = 1 << 24
};

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

/* A sound program may take hours, or more memory than there is. */
static bool is_small(const fstep_program *program) {
    double points = 0;
    for (size_t kind = 0; kind < FSTEP_ROUTINES; ++kind) {
        const char *next = fstep_section_start(program, program->routines[kind].code);
        for (const char *end = next + program->routines[kind].code.size; next != end;) {
            const fstep_stage *stage = (const void *)next;
            const double extent = (double)stage->extent * (stage->per_row ? program->most_rows : 1);
            next += sizeof *stage;
            points += extent;
            for (size_t left = stage->instruction_count; left; --left) {
                const fstep_instruction *instruction = (const void *)next;
                double own = 1;
                for (size_t loop = 0; loop < instruction->loops; ++loop) {
                    own *= fstep_loop_sizes(instruction)[loop];
                    own *= instruction->per_row >> loop & 1 ? program->most_rows : 1;
                }
                points += extent * (own + 100);
                next = fstep_after(instruction);
            }
        }
    }
    size_t bytes = fstep_engine_bytes(program);
    const fstep_program_tensor *tensor;
    for (size_t index = 0; (tensor = fstep_get_program_tensor(program, index)); ++index) {
        bytes += bytes_of(tensor, program->most_rows);
    }
    return points < MOST_POINTS && bytes < MOST_BYTES;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) {
        return 0;
    }
    fstep_program *copy = memcpy(filled(size, 4), data, size);
    const fstep_program *program = seal_and_open(copy, size);
    if (program && is_small(program)) {
        const uint32_t dice = program->checksum;
        const fstep_backend backend = (fstep_backend)(dice % (FSTEP_AVX512 + 1));
        const setup how = {
            .backend = fstep_backend_usable(backend) ? backend : FSTEP_FASTEST,
            .misalignment = dice >> 4 & 63,
            .rows = program->most_rows - (dice >> 10 & 1 ? 0 : (dice >> 20) % program->most_rows),
            .parallel_for = last_task_first,
            .threads = dice >> 11 & 3,
            .wild_indices = (dice >> 13 & 7) == 0,
            .regions_apart = true,
        };
        exercise(program, &how);
    }
    RELEASE(copy);
    return 0;
}

/* Almost any change of length breaks a program, and one to its weights shows nothing new. So most
 * changes are to a few neighbouring numbers ahead of the weights, and are small. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    fstep_program header;
    if (size < sizeof header || seed % 64 == 0) {
        return LLVMFuzzerMutate(data, size, most);
    }
    memcpy(&header, data, sizeof header);
    const size_t end = fstep_max(fstep_min(size, header.state.offset), sizeof header) - 32;
    srand(seed);
    uint8_t *near = data + (size_t)rand() % end / 4 * 4;
    if (seed % 4 == 0) {
        LLVMFuzzerMutate(near, 32, 32);
        return size;
    }
    for (int changes = 1 + rand() % 2; changes; --changes) {
        uint8_t *place = near + rand() % 8 * 4;
        uint32_t word;
        memcpy(&word, place, sizeof word);
        const uint32_t unit = 1u << rand() % 4 * 8;
        const uint32_t choices[] = {word + 1,    word - 1,    word * 2,   word / 2,
                                    -word,       0,           1,          (uint32_t)rand() % 40,
                                    word + unit, word - unit, 0x7FFFFFFF, 0x80000000};
        memcpy(place, &choices[(size_t)rand() % (sizeof choices / sizeof word)], sizeof word);
    }
    return size;
}
