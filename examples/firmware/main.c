/* Adapts a pre-trained conv net to tilted digits, saves to flash after each epoch, and resumes
 * after a power cut. */
#include "board.h"
#include "digits.h"
#include "flash.h"

enum {
    EPOCHS = 5,
    BATCH = FIRMSTEP_MODEL_MOST_ROWS,
    STEPS_PER_EPOCH = ADAPTATION_DIGITS / BATCH
};

static unsigned char arena[FIRMSTEP_MODEL_ARENA_BYTES];
static fstep_engine *engine;
static fstep_optimizer *optimizer;
static fstep_error error;

static void check(fstep_status status) {
    if (status != FSTEP_OK) {
        board_print(error.subject ? error.subject : "firmstep:");
        board_print(" ");
        board_print(fstep_reason_text(error.reason));
        board_print("\n");
        board_exit(1);
    }
}

static void start(void) {
    const fstep_program *program;
    check(
        fstep_open_program(firmstep_model_program, FIRMSTEP_MODEL_PROGRAM_BYTES, &program, &error));
    const fstep_config config = firmstep_model_config();
    const fstep_hyper hyper = firmstep_model_hyper();
    check(fstep_create_trainer(program, &config, &hyper, arena, sizeof arena, &engine, &optimizer,
                               &error));

    const fstep_status loaded = fstep_load_engine(engine, optimizer, NULL, 0, &flash, &error);
    if (loaded != FSTEP_NOT_FOUND) {
        check(loaded);
        const bool stale = error.reason == FSTEP_MAY_BE_STALE;
        board_print(stale ? "resumed from flash, but a newer save may be lost\n"
                          : "resumed from flash\n");
    }
}

static digit_label classify(const digit_image image) {
    firmstep_model_output scores;
    check(fstep_predict(engine, (const void *[]){image, NULL}, 1, scores, &error));
    digit_label best = 0;
    for (digit_label label = 1; label < FIRMSTEP_MODEL_OUTPUT_ELEMENTS; ++label) {
        best = scores[label] > scores[best] ? label : best;
    }
    return best;
}

static void report(uint64_t step) {
    unsigned right = 0;
    for (size_t i = 0; i < HELD_OUT_DIGITS; ++i) {
        right += classify(held_out_images[i]) == held_out_labels[i];
    }
    board_print_number("step ", step);
    board_print_number(": ", right);
    board_print_number(" of ", HELD_OUT_DIGITS);
    board_print(" held-out digits right\n");
}

int main(void) {
    start();
    const fstep_progress *progress = fstep_get_progress(fstep_next_group(optimizer, NULL));
    report(progress->step);
    while (progress->step < EPOCHS * STEPS_PER_EPOCH) {
        /* The batch depends on the step alone, so a resumed run sees the same ones. */
        const size_t first = (size_t)progress->step % STEPS_PER_EPOCH * BATCH;
        const void *batch[] = {&adaptation_images[first], &adaptation_labels[first]};
        float loss;
        check(fstep_train(engine, optimizer, batch, BATCH, &loss, NULL, &error));
        if (progress->step % STEPS_PER_EPOCH == 0) {
            check(fstep_save_engine(engine, optimizer, NULL, 0, &flash, &error));
            report(progress->step);
        }
    }
    return 0;
}
