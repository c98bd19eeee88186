/* Errors, and their text for people. A program that never asks for the text does not link it. */
#include "base.h"

fstep_status fstep_fail(fstep_error *error, fstep_reason reason, const char *subject) {
    if (error) {
        error->reason = reason;
        error->subject = subject;
        error->required = error->available = 0;
    }
    return (fstep_status)(reason >> 8);
}

#define COUNT(array) (sizeof(array) / sizeof *(array))

const char *fstep_status_text(fstep_status status) {
    static const struct {
        fstep_status status;
        const char *text;
    } names[] = {
        {FSTEP_OK, "ok"},
        {FSTEP_INVALID_STATE, "invalid state"},
        {FSTEP_INVALID_ARGUMENT, "invalid argument"},
        {FSTEP_NOT_FOUND, "not found"},
        {FSTEP_MEMORY_ALLOCATION_FAILED, "memory allocation failed"},
        {FSTEP_ACCESS_FAILED, "access failed"},
        {FSTEP_INVALID_EXTERNAL_DATA, "invalid external data"},
    };
    for (size_t i = 0; i < COUNT(names); ++i) {
        if (names[i].status == status) {
            return names[i].text;
        }
    }
    return "unknown status";
}

/* One table for each status, in which a reason's low byte is its row. */
#define ROW(reason) (0xFF & (reason))

static const char *const of_success[] = {
    [ROW(FSTEP_SOUND)] = "has no fault",
    [ROW(FSTEP_MAY_BE_STALE)] = "has an unusable checkpoint that may be newer than the one read",
};

static const char *const of_state[] = {
    [ROW(FSTEP_STEP_PENDING)] = "commit or abort the prepared step first",
    [ROW(FSTEP_NO_STEP_PENDING)] = "no step is prepared",
    [ROW(FSTEP_HALF_LOADED)] = "a load failed midway; load again",
    [ROW(FSTEP_BATCHES_PENDING)] = "has batches pending; step with them or discard them first",
    [ROW(FSTEP_PREDICTS_ONLY)] = "was created only to predict",
};

static const char *const of_arguments[] = {
    [ROW(FSTEP_NULL_ARGUMENT)] = "has a null pointer",
    [ROW(FSTEP_BAD_BACKEND)] = "cannot run on this CPU",
    [ROW(FSTEP_BAD_NAME)] = "needs a name of 1 to 1024 bytes",
    [ROW(FSTEP_DUPLICATE_NAME)] = "is given twice",
    [ROW(FSTEP_UNKNOWN_NAME)] = "matches no parameter of this optimizer",
    [ROW(FSTEP_TOO_MANY_TENSORS)] = "an optimizer holds at most 1,000,000 tensors",
    [ROW(FSTEP_BAD_DTYPE)] = "must be float32 in native byte order",
    [ROW(FSTEP_BAD_RANK)] = "has more than 8 dimensions",
    [ROW(FSTEP_BAD_POINTER)] = "must be aligned to 4 bytes, and not NULL",
    [ROW(FSTEP_SIZE_OVERFLOW)] = "would not fit in the address space",
    [ROW(FSTEP_NOT_DENSE)] = "must be dense: no gaps, repeats or reversed axes",
    [ROW(FSTEP_SHAPE_MISMATCH)] = "must have the shape of its parameter",
    [ROW(FSTEP_LAYOUT_MISMATCH)] = "must keep its memory layout",
    [ROW(FSTEP_OVERLAPS_PARAMETER)] = "shares memory with a parameter",
    [ROW(FSTEP_OVERLAPS_ARENA)] = "shares memory with the optimizer's arena",
    [ROW(FSTEP_NONFINITE_GRADIENT)] = "holds NaN or infinity",
    [ROW(FSTEP_GRADIENT_TOO_LARGE)] =
        "is so large that the update would overflow; clip it with max_grad_norm",
    [ROW(FSTEP_BAD_RATE)] = "must be from 0 to 1e9",
    [ROW(FSTEP_BAD_DECAY_FACTOR)] = "must be at least 0 and, in float32, below 1",
    [ROW(FSTEP_BAD_FRACTION)] = "must be from 0 to 1",
    [ROW(FSTEP_BAD_EPSILON)] = "must be from 1.2e-38 to 1e9",
    [ROW(FSTEP_BAD_NORM)] = "must be positive",
    [ROW(FSTEP_BAD_CHOICE)] = "is not one of the choices",
    [ROW(FSTEP_BAD_NESTEROV)] = "needs momentum and no dampening",
    [ROW(FSTEP_BAD_SCHEDULE)] = "needs total_steps of at least 1 and at least warmup_steps",
    [ROW(FSTEP_FIXED_SETTING)] = "cannot change once the group exists",
    [ROW(FSTEP_BAD_MEDIUM)] = "does not suit this medium or checkpoint",
    [ROW(FSTEP_BAD_TEXT)] = "needs a name in valid UTF-8",
    [ROW(FSTEP_NOT_STORABLE)] = "has a type or size that cannot be saved",
    [ROW(FSTEP_CHECKPOINT_TOO_LARGE)] = "has over 1,000,000 records or 100 MB of header",
    [ROW(FSTEP_DECAY_DIVERGES)] =
        "times weight_decay must be at most 2 (4/3 with nesterov), or the weights blow up",
    [ROW(FSTEP_BAD_ROWS)] = "has more rows or fewer than the program takes",
    [ROW(FSTEP_BAD_INDEX)] = "got a label or an index that is out of range",
    [ROW(FSTEP_INEXACT_INPUT)] = "holds a whole number beyond 2^24, which float32 cannot hold",
    [ROW(FSTEP_OUTSIDE_SUM)] = "has no place in the sum of gradients",
};

static const char *const of_absence[] = {
    [ROW(FSTEP_NO_ROUTINE)] = "has nothing to predict: the model gives only its loss",
    [ROW(FSTEP_NOT_LINKED)] = "needs a kernel that this build leaves out",
    [ROW(FSTEP_NO_CHECKPOINT)] = "holds no checkpoint",
};

static const char *const of_memory[] = {
    [ROW(FSTEP_ARENA_TOO_SMALL)] = "is too small",
};

static const char *const of_access[] = {
    [ROW(FSTEP_READ_FAILED)] = "could not be read",
    [ROW(FSTEP_WRITE_FAILED)] = "could not be written",
    [ROW(FSTEP_MEDIUM_FULL)] = "does not fit on the medium",
};

static const char *const of_data[] = {
    [ROW(FSTEP_NOT_A_CHECKPOINT)] = "is not a firmstep checkpoint",
    [ROW(FSTEP_TRUNCATED)] = "is truncated",
    [ROW(FSTEP_BAD_CHECKSUM)] = "is corrupt: its checksum is wrong",
    [ROW(FSTEP_MALFORMED)] = "is corrupt: its manifest is malformed",
    [ROW(FSTEP_BAD_MOMENT)] = "has a moment that is NaN, infinite or a negative variance",
    [ROW(FSTEP_BAD_SETTING)] = "is out of range in the checkpoint",
    [ROW(FSTEP_NEWER_VERSION)] = "needs a newer version of firmstep",
    [ROW(FSTEP_NO_STATE_SAVED)] = "holds only weights",
    [ROW(FSTEP_OTHER_IN_CHECKPOINT)] = "is different in the checkpoint",
    [ROW(FSTEP_OTHER_GROUP)] = "is in another group in the checkpoint",
    [ROW(FSTEP_OTHER_SHAPE)] = "has another shape or dtype in the checkpoint",
    [ROW(FSTEP_NOT_IN_CHECKPOINT)] = "is missing from the checkpoint",
    [ROW(FSTEP_ONLY_IN_CHECKPOINT)] = "is in the checkpoint but not in this optimizer",
    [ROW(FSTEP_BAD_WEIGHT)] = "holds NaN or infinity, so nothing was saved",
    [ROW(FSTEP_NOT_A_PROGRAM)] = "is not a firmstep program",
    [ROW(FSTEP_UNSOUND_PROGRAM)] = "is corrupt: it would reach outside its memory, or run for days",
};

const char *fstep_reason_text(fstep_reason reason) {
    static const struct {
        uint8_t status, count;
        const char *const *texts;
    } tables[] = {
        {FSTEP_OK, COUNT(of_success), of_success},
        {FSTEP_INVALID_STATE, COUNT(of_state), of_state},
        {FSTEP_INVALID_ARGUMENT, COUNT(of_arguments), of_arguments},
        {FSTEP_NOT_FOUND, COUNT(of_absence), of_absence},
        {FSTEP_MEMORY_ALLOCATION_FAILED, COUNT(of_memory), of_memory},
        {FSTEP_ACCESS_FAILED, COUNT(of_access), of_access},
        {FSTEP_INVALID_EXTERNAL_DATA, COUNT(of_data), of_data},
    };
    for (size_t i = 0; i < COUNT(tables); ++i) {
        if (tables[i].status == reason >> 8 && ROW(reason) < tables[i].count) {
            return tables[i].texts[ROW(reason)];
        }
    }
    return "unknown reason";
}
