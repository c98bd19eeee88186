/* Trains the model of a C folder on the batches in batches.bin, and saves it to store.bin. Then it
 * loads that into a predictor, writes predictions.bin, and prints what all that cost. */
#include "board.h"
#include "firmstep_model.h"
#include "firmware_meter.h"

enum {
    ROWS = FIRMSTEP_MODEL_MOST_ROWS,
    SEAL_BYTES = 16
};

static unsigned char arena[FIRMSTEP_MODEL_ARENA_BYTES];
static firmstep_model_input_0 examples[ROWS];
static firmstep_model_input_1 targets[ROWS];
static firmstep_model_output outputs[ROWS];
static const void *const batch[] = {examples, targets};
static const fstep_program *program;
static fstep_engine *engine;
static fstep_error error;

static bool read_store(void *context, size_t offset, void *data, size_t size) {
    return board_read_file(context, offset, data, size);
}

static bool write_store(void *context, size_t offset, const void *data, size_t size) {
    return board_write_file(context, offset, data, size);
}

static unsigned char buffer[1024];
static const fstep_medium store = {
    .context = "store.bin",
    .read = read_store,
    .write = write_store,
    .size = 2 * (FIRMSTEP_MODEL_CHECKPOINT_BYTES + SEAL_BYTES),
    .buffer = buffer,
    .buffer_size = sizeof buffer,
};

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

static void fail(const char *condition) {
    board_print(condition);
    board_print_number(" is false; the reason is ", error.reason);
    board_exit(1);
}

static bool read_batch(size_t number) {
    const size_t at = number * (sizeof examples + sizeof targets);
    return board_read_file("batches.bin", at, examples, sizeof examples) &&
           board_read_file("batches.bin", at + sizeof examples, targets, sizeof targets);
}

static void train(void) {
    const fstep_config config = firmstep_model_config();
    const fstep_hyper hyper = firmstep_model_hyper();
    fstep_optimizer *optimizer;
    CHECK(!fstep_create_trainer(program, &config, &hyper, arena, sizeof arena, &engine, &optimizer,
                                &error));
    meter cost = {0};
    size_t batches = 0;
    for (float loss; read_batch(batches); ++batches) {
        if (FIRMSTEP_MODEL_ACCUMULATE == 1) {
            MEASURE(cost, CHECK(!fstep_train(engine, optimizer, batch, ROWS, &loss, NULL, &error)));
            continue;
        }
        MEASURE(cost, CHECK(!fstep_accumulate(engine, optimizer, batch, ROWS, &loss, &error)));
        if (fstep_get_engine_sum(engine)->batches == FIRMSTEP_MODEL_ACCUMULATE) {
            MEASURE(cost, CHECK(!fstep_flush(engine, optimizer, NULL, &error)));
        }
    }
    CHECK(fstep_engine_bytes(program) + fstep_used_bytes(optimizer) == sizeof arena);
    CHECK(!fstep_save_engine(engine, optimizer, NULL, 0, &store, &error));
    board_print_number("", cost.instructions * FIRMSTEP_MODEL_ACCUMULATE / batches);
    board_print_number(" ", sizeof arena);
    board_print_number(" ", cost.stack);
}

static void predict(void) {
    const size_t size = FIRMSTEP_MODEL_PREDICTOR_BYTES;
    CHECK(fstep_predictor_bytes(program) == size && read_batch(0));
    CHECK(!fstep_create_predictor(program, FSTEP_FASTEST, arena, size, &engine, &error));
    CHECK(!fstep_load_engine(engine, NULL, NULL, 0, &store, &error));
    CHECK(!fstep_predict(engine, batch, ROWS, outputs[0], &error));
    CHECK(board_write_file("predictions.bin", 0, outputs, sizeof outputs));
    board_print_number(" ", size);
}

int main(void) {
    CHECK(!fstep_open_program(firmstep_model_program, FIRMSTEP_MODEL_PROGRAM_BYTES, &program,
                              &error));
    train();
    predict();
    return 0;
}
