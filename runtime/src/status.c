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

const char *fstep_status_text(fstep_status status) {
    switch (status) {
    case FSTEP_OK:
        return "ok";
    case FSTEP_INVALID_STATE:
        return "invalid state";
    case FSTEP_INVALID_ARGUMENT:
        return "invalid argument";
    case FSTEP_NOT_FOUND:
        return "not found";
    case FSTEP_MEMORY_ALLOCATION_FAILED:
        return "memory allocation failed";
    case FSTEP_ACCESS_FAILED:
        return "access failed";
    case FSTEP_INVALID_EXTERNAL_DATA:
        return "invalid external data";
    }
    return "unknown status";
}

const char *fstep_reason_text(fstep_reason reason) {
    switch (reason) {
    case FSTEP_STEP_PENDING:
        return "a prepared step must be committed or aborted first";
    case FSTEP_NO_STEP_PENDING:
        return "no step is prepared";
    case FSTEP_NULL_ARGUMENT:
        return "has a null pointer";
    case FSTEP_BAD_BACKEND:
        return "cannot run on this CPU";
    case FSTEP_BAD_NAME:
        return "needs a name of 1 to 1024 bytes";
    case FSTEP_DUPLICATE_NAME:
        return "is given twice";
    case FSTEP_UNKNOWN_NAME:
        return "matches no parameter of this optimizer";
    case FSTEP_TOO_MANY_TENSORS:
        return "an optimizer holds at most 1,000,000 tensors";
    case FSTEP_BAD_DTYPE:
        return "must be float32 in native byte order";
    case FSTEP_BAD_RANK:
        return "has more than 8 dimensions";
    case FSTEP_BAD_POINTER:
        return "must point at memory that is aligned to 4 bytes";
    case FSTEP_SIZE_OVERFLOW:
        return "would not fit in the address space";
    case FSTEP_NOT_DENSE:
        return "must be dense in memory: no gaps, repeats or reversed axes";
    case FSTEP_SHAPE_MISMATCH:
        return "must have the shape of its parameter";
    case FSTEP_LAYOUT_MISMATCH:
        return "must keep the memory layout that it was registered with";
    case FSTEP_OVERLAPS_PARAMETER:
        return "shares memory with a parameter";
    case FSTEP_OVERLAPS_ARENA:
        return "shares memory with the optimizer's arena";
    case FSTEP_NONFINITE_GRADIENT:
        return "holds NaN or infinity";
    case FSTEP_GRADIENT_TOO_LARGE:
        return "is so large that the update would overflow; clip it with max_grad_norm";
    case FSTEP_BAD_RATE:
        return "must be from 0 to 1e9";
    case FSTEP_BAD_DECAY_FACTOR:
        return "must be at least 0 and, in float32, below 1";
    case FSTEP_BAD_FRACTION:
        return "must be from 0 to 1";
    case FSTEP_BAD_EPSILON:
        return "must be from 1.2e-38 to 1e9";
    case FSTEP_BAD_NORM:
        return "must be positive";
    case FSTEP_BAD_CHOICE:
        return "is not one of the choices";
    case FSTEP_BAD_NESTEROV:
        return "needs momentum and no dampening";
    case FSTEP_BAD_SCHEDULE:
        return "needs total_steps of at least 1 and at least warmup_steps";
    case FSTEP_FIXED_SETTING:
        return "cannot change once the group exists";
    case FSTEP_ARENA_TOO_SMALL:
        return "is too small";
    case FSTEP_HALF_LOADED:
        return "a load failed midway; load a checkpoint again";
    case FSTEP_BAD_MEDIUM:
        return "does not suit this medium or checkpoint";
    case FSTEP_BAD_TEXT:
        return "needs a name in valid UTF-8";
    case FSTEP_NOT_STORABLE:
        return "has a type or size that a checkpoint cannot hold";
    case FSTEP_CHECKPOINT_TOO_LARGE:
        return "is past the limit of 1,000,000 records or 100 MB of header";
    case FSTEP_NO_CHECKPOINT:
        return "holds no checkpoint";
    case FSTEP_READ_FAILED:
        return "could not be read";
    case FSTEP_WRITE_FAILED:
        return "could not be written";
    case FSTEP_MEDIUM_FULL:
        return "does not fit on the medium";
    case FSTEP_NOT_A_CHECKPOINT:
        return "is not a firmstep checkpoint";
    case FSTEP_TRUNCATED:
        return "is truncated";
    case FSTEP_BAD_CHECKSUM:
        return "is corrupt: its checksum does not match";
    case FSTEP_MALFORMED:
        return "is corrupt: its manifest is malformed";
    case FSTEP_BAD_MOMENT:
        return "has a moment that is NaN, infinite or a negative variance";
    case FSTEP_BAD_SETTING:
        return "is out of range in the checkpoint";
    case FSTEP_NEWER_VERSION:
        return "needs a newer version of firmstep";
    case FSTEP_NO_STATE_SAVED:
        return "holds only weights";
    case FSTEP_OTHER_IN_CHECKPOINT:
        return "is different in the checkpoint";
    case FSTEP_OTHER_GROUP:
        return "is in another group in the checkpoint";
    case FSTEP_OTHER_SHAPE:
        return "has another shape or dtype in the checkpoint";
    case FSTEP_NOT_IN_CHECKPOINT:
        return "is missing from the checkpoint";
    case FSTEP_ONLY_IN_CHECKPOINT:
        return "is in the checkpoint but not in this optimizer";
    }
    return "unknown reason";
}
