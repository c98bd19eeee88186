/* Loads the weights alone from host.fstep, and saves them to target.fstep. */
#include "board.h"
#include "firmstep.h"

static bool read_host(void *context, size_t offset, void *data, size_t size) {
    (void)context;
    return board_read_file("host.fstep", offset, data, size);
}

static bool write_target(void *context, size_t offset, const void *data, size_t size) {
    (void)context;
    return board_write_file("target.fstep", offset, data, size);
}

int main(void) {
    static float w[5 * 7], b[37];
    static unsigned char arena[1024], buffer[FSTEP_MIN_BUFFER];
    const fstep_tensor tensors[] = {
        {"w", w, FSTEP_FLOAT32, 2, (const size_t[]){5, 7}, NULL},
        {"b", b, FSTEP_FLOAT32, 1, (const size_t[]){37}, NULL},
    };
    const fstep_config config = {.algorithm = fstep_sgd(), .state = fstep_float32_state()};
    const fstep_group_spec group = {fstep_default_hyper(config.algorithm), tensors, 2, NULL};
    const fstep_contents contents = {.weights_only = true};
    const fstep_medium files = {.read = read_host,
                                .write = write_target,
                                .size = 1 << 16,
                                .buffer = buffer,
                                .buffer_size = sizeof buffer};
    fstep_optimizer *optimizer;
    board_print_number(" ", 8 * sizeof(size_t));
    board_print_number(" ",
                       fstep_create(&config, &group, 1, arena, sizeof arena, &optimizer, NULL));
    board_print_number(" ", fstep_load(optimizer, &contents, &files, NULL));
    board_print_number(" ", fstep_save(optimizer, &contents, &files, NULL, NULL));
    return 0;
}
