/* The header that makes a checkpoint a safetensors file. */
#include "writer.h"

#define OURS "__firmstep__."

bool fstep_is_utf8(const char *name) {
    for (const uint8_t *next = (const uint8_t *)name; *next;) {
        const unsigned lead = *next++;
        if (lead < 0x80) {
            continue;
        }
        if (lead < 0xC2 || lead > 0xF4) {
            return false;
        }
        /* The second byte rules out overlong forms, surrogates and what lies past U+10FFFF. */
        unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
        unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
        for (int more = 1 + (lead >= 0xE0) + (lead >= 0xF0); more; --more, ++next) {
            if (*next < low || *next > high) {
                return false;
            }
            low = 0x80, high = 0xBF;
        }
    }
    return true;
}

static void put_text(fstep_writer *writer, const char *text) {
    fstep_put(writer, text, fstep_name_length(text));
}

static void put_number(fstep_writer *writer, size_t number) {
    char digits[3 * sizeof number];
    size_t first = sizeof digits;
    do {
        digits[--first] = (char)('0' + number % 10);
    } while (number /= 10);
    fstep_put(writer, digits + first, sizeof digits - first);
}

static bool needs_no_escape(char byte) {
    return (uint8_t)byte >= ' ' && byte != '"' && byte != '\\';
}

static void put_escaped(fstep_writer *writer, const char *name) {
    for (;; ++name) {
        const char *start = name;
        while (needs_no_escape(*name)) {
            ++name;
        }
        fstep_put(writer, start, (size_t)(name - start));
        if (!*name) {
            return;
        }
        const char hex[2] = {(char)('0' + (*name >> 4)), "0123456789abcdef"[*name & 15]};
        put_text(writer, "\\u00");
        fstep_put(writer, hex, sizeof hex);
    }
}

/* What follows a tensor's name. */
static void describe(fstep_writer *writer, const fstep_tensor *tensor, size_t bytes) {
    static const char dtypes[FSTEP_OTHER_DTYPE][5] = {
        "F32", "F64", "F16", "BF16", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "BOOL"};
    put_text(writer, "\":{\"dtype\":\"");
    put_text(writer, dtypes[tensor->dtype]);
    put_text(writer, "\",\"shape\":[");
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        fstep_put(writer, ",", axis != 0);
        put_number(writer, tensor->sizes[axis]);
    }
    put_text(writer, "],\"data_offsets\":[");
    put_number(writer, writer->tensors_end);
    put_text(writer, ",");
    put_number(writer, writer->tensors_end += bytes);
    put_text(writer, "]}");
}

static void put_bytes_entry(fstep_writer *writer, const char *opening, size_t bytes) {
    put_text(writer, opening);
    describe(writer, &(fstep_tensor){.dtype = FSTEP_UINT8, .rank = 1, .sizes = &bytes}, bytes);
}

void fstep_open_json(fstep_writer *writer, size_t manifest_bytes) {
    writer->tensors_end = 0;
    put_bytes_entry(writer, "{\"" OURS "manifest", manifest_bytes);
}

static bool is_reserved(const char *name) {
    const char *ours = OURS;
    for (const char *next = name; *ours && *ours == *next; ++next) {
        ++ours;
    }
    return !*ours || fstep_compare_names(name, "__metadata__") == 0;
}

void fstep_put_json(fstep_writer *writer, const fstep_record *record) {
    for (size_t index = 0; index < fstep_part_count(record); ++index) {
        put_text(writer, ",\"");
        if (index) {
            put_text(writer, OURS "moment");
            put_number(writer, index - 1);
            put_text(writer, ".");
        } else if (record->kind == FSTEP_PROPERTY) {
            put_text(writer, OURS "property.");
        } else if (is_reserved(record->tensor.name)) {
            put_text(writer, OURS "tensor.");
        }
        put_escaped(writer, record->tensor.name);
        fstep_part part;
        fstep_get_part(record, index, writer->state_dtype, &part);
        describe(writer, &part.tensor, part.stored_bytes);
    }
}

void fstep_close_json(fstep_writer *writer) {
    put_bytes_entry(writer, ",\"" OURS "checksums", sizeof(fstep_stored_checksums));
    put_text(writer, "}");
    fstep_pad(writer, ' ');
}
