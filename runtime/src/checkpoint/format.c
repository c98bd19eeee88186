/* The rules that writing and reading share. */
#include "format.h"

#define AT(member) offsetof(fstep_record, member)

/* An enum is stored as its low byte. */
const fstep_field fstep_settings_fields[] = {
    {AT(hyper.lr), 7 * sizeof(double), false}, /* up to the dampening */
    {AT(lr), sizeof(double), false},
    {AT(hyper.schedule.warmup_steps), 2 * sizeof(uint64_t), false},
    {AT(hyper.schedule.kind), 1, false},
    {AT(hyper.variant), 1, false},
    {AT(hyper.correct_bias), 1, true},
    {AT(hyper.amsgrad), 1, true},
    {AT(hyper.nesterov), 1, true},
    {AT(hyper.maximize), 1, true},
    {AT(has_settings), 1, true},
    {AT(has_lr), 1, true},
    {0},
};

size_t fstep_dtype_width(fstep_dtype dtype) {
    static const uint8_t widths[FSTEP_OTHER_DTYPE] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1};
    return widths[dtype];
}

bool fstep_is_known(const fstep_summary *summary) {
    const fstep_dtype state = summary->state_dtype;
    return (unsigned)summary->algorithm <= FSTEP_ADAM && !__builtin_isnan(summary->max_grad_norm) &&
           (state == FSTEP_FLOAT32 || state == FSTEP_BFLOAT16 || state == FSTEP_INT8);
}

static bool suits_kind(const fstep_record *record) {
    const fstep_dtype dtype = record->tensor.dtype;
    const size_t rank = record->tensor.rank;
    if (record->kind == FSTEP_PARAMETER) {
        return dtype == FSTEP_FLOAT32 && record->moment_count <= FSTEP_MAX_MOMENTS;
    }
    if (record->moment_count) {
        return false;
    }
    if (record->kind == FSTEP_PROPERTY) {
        return rank == (dtype == FSTEP_UINT8) &&
               (rank || dtype == FSTEP_INT64 || dtype == FSTEP_FLOAT64);
    }
    return (unsigned)dtype < FSTEP_OTHER_DTYPE &&
           (record->kind == FSTEP_FROZEN || (record->kind == FSTEP_GROUP && rank == 0));
}

bool fstep_is_well_formed(const fstep_record *record) {
    const fstep_tensor *tensor = &record->tensor;
    return suits_kind(record) &&
           fstep_mul(fstep_element_count(tensor), fstep_dtype_width(tensor->dtype)) <= PTRDIFF_MAX;
}

size_t fstep_part_count(const fstep_record *record) {
    return record->kind >= FSTEP_PARAMETER ? 1 + record->moment_count : 0;
}

void fstep_get_part(const fstep_record *record, size_t index, fstep_dtype state, fstep_part *part) {
    const size_t count = fstep_element_count(&record->tensor);
    part->tensor = record->tensor;
    part->width = fstep_dtype_width(record->tensor.dtype);
    part->stored_bytes = part->bytes = count * part->width;
    if (index) {
        part->tensor.data = record->moments[index - 1];
    }
    if (index && state != FSTEP_FLOAT32) {
        part->width = 1;
        part->bytes = (size_t)FSTEP_MOMENT_BYTES(count, state);
        part->stored_bytes = fstep_round_up(part->bytes, sizeof(float));
        part->tensor.dtype = FSTEP_UINT8;
        part->tensor.rank = 1;
        part->tensor.sizes = &part->stored_bytes;
        part->tensor.strides = NULL;
    }
}

bool fstep_is_row_major(const fstep_part *part) {
    const fstep_tensor *tensor = &part->tensor;
    size_t expected = part->width;
    for (size_t axis = tensor->strides ? tensor->rank : 0; axis--;) {
        if (tensor->sizes[axis] > 1 && (size_t)tensor->strides[axis] != expected) {
            return false;
        }
        expected *= tensor->sizes[axis];
    }
    return true;
}

void fstep_copy_part(fstep_direction direction, const fstep_part *part, size_t offset, size_t bytes,
                     void *packed) {
    fstep_copy(direction, &part->tensor, NULL, part->width, offset / part->width,
               bytes / part->width, packed);
}

fstep_tensor fstep_property_tensor(const fstep_property *property) {
    return (fstep_tensor){property->name,  property->value,
                          property->dtype, property->dtype == FSTEP_UINT8,
                          &property->size, NULL};
}

fstep_status fstep_check_medium(const fstep_medium *medium, bool writing, fstep_error *error) {
    if (!medium || !medium->buffer || (writing ? !medium->write : !medium->read)) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "medium");
    }
    if (medium->buffer_size < FSTEP_MIN_BUFFER || medium->buffer_size < medium->write_size) {
        return fstep_fail(error, FSTEP_BAD_MEDIUM, "buffer_size");
    }
    if (medium->origin % fstep_unit(medium->write_size) ||
        medium->size > SIZE_MAX - medium->origin) {
        return fstep_fail(error, FSTEP_BAD_MEDIUM, "origin");
    }
    return FSTEP_OK;
}

fstep_status fstep_refuse_file(fstep_error *error, fstep_reason fault) {
    const char *subject = fault == FSTEP_BAD_MEDIUM ? "buffer_size" : FSTEP_THE_FILE;
    return fstep_refuse_if(error, fault, subject);
}
