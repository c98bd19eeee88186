/* The rules that writing and reading share. */
#include "format.h"

size_t fstep_dtype_width(fstep_dtype dtype) {
    static const uint8_t widths[FSTEP_OTHER_DTYPE] = {4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1};
    return widths[dtype];
}

bool fstep_is_known(const fstep_summary *summary) {
    const fstep_dtype state = summary->state_dtype;
    return (unsigned)summary->algorithm <= FSTEP_SGD && !__builtin_isnan(summary->max_grad_norm) &&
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

fstep_tensor fstep_property_tensor(const fstep_property *property) {
    return (fstep_tensor){property->name,  property->value,
                          property->dtype, property->dtype == FSTEP_UINT8,
                          &property->size, NULL};
}

/* No code in a block can reach the level of infinity. */
static bool are_sound_blocks(bool is_signed, const uint8_t *data, size_t size) {
    const unsigned largest_base = 0x7F7 - (is_signed ? 0x7F : 0xFF);
    bool sound = true;
    for (size_t at = 0; at < size; at += FSTEP_INT8_HEADER + FSTEP_BLOCK) {
        sound &= (data[at] | (unsigned)data[at + 1] << 8) <= largest_base;
    }
    return sound;
}

/* Adding one to an exponent of all ones carries into the sign bit. */
#define FLAG_UNSOUND(bits) ((((bits) & ~signs) + (signs >> 8)) | ((bits) & forbidden))

bool fstep_is_sound(fstep_dtype state, size_t moment, const uint8_t *data, size_t size) {
    if (state == FSTEP_INT8) {
        return are_sound_blocks(moment == 0, data, size);
    }
    const uint32_t signs = state == FSTEP_FLOAT32 ? 0x80000000u : 0x80008000u;
    const uint32_t forbidden = moment ? signs : 0;
    uint32_t flags = 0;
#if SIZE_MAX > UINT32_MAX
    typedef uint32_t words __attribute__((vector_size(16)));
    words wide = {0}, pair[2];
    for (; size >= sizeof pair; size -= sizeof pair, data += sizeof pair) {
        __builtin_memcpy(&pair[0], data, sizeof(words));
        __builtin_memcpy(&pair[1], data + sizeof(words), sizeof(words));
        wide |= FLAG_UNSOUND(pair[0]) | FLAG_UNSOUND(pair[1]);
    }
    flags = wide[0] | wide[1] | wide[2] | wide[3];
#endif
    for (size_t at = 0; at < size; at += sizeof flags) {
        uint32_t bits = 0;
        __builtin_memcpy(&bits, data + at, fstep_min(sizeof bits, size - at));
        flags |= FLAG_UNSOUND(bits);
    }
    return !(flags & signs);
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
