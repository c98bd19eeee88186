/* The bytes of a checkpoint. docs/checkpoint-format.md is their reference.
 *
 *   | JSON size | JSON | preamble, records | values and moments | two CRCs |
 *                      '---- manifest ----'
 *   '------------ first CRC --------------''--- second CRC ----'
 *
 * The JSON is for safetensors readers. The core writes it, and reads only the manifest. */
#ifndef FSTEP_FORMAT_H
#define FSTEP_FORMAT_H

#include "../base/crc.h"
#include "../base/tensor.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "checkpoints are little-endian: leave this folder out on a big-endian target"
#endif

#define FSTEP_LARGE_CPU (SIZE_MAX > UINT32_MAX) /* where speed is worth more code */
#define FSTEP_MAGIC 0x706574736D726966u         /* "firmstep" */
#define FSTEP_THE_FILE "the checkpoint"
#define FSTEP_THE_STORE "the store"
#define FSTEP_INT8_BLOCK_BYTES ((size_t)FSTEP_MOMENT_BYTES(FSTEP_BLOCK, FSTEP_INT8))

typedef struct fstep_stored_preamble {
    uint64_t magic;
    uint32_t version, record_count;
    uint64_t manifest_bytes, data_bytes;
    double max_grad_norm;
    uint32_t group_count;
    uint8_t algorithm, state_dtype, zero[2];
} fstep_stored_preamble;

/* Followed by a group's settings or a tensor's 64-bit sizes, and then by the name. */
typedef struct fstep_stored_record {
    uint8_t kind, dtype, rank, moment_count, warm, zero;
    uint16_t name_length;
    uint64_t step;
} fstep_stored_record;

/* Where some of a group's stored settings lie in an fstep_record. */
typedef struct fstep_field {
    uint8_t offset, size;
    bool is_bool;
} fstep_field;

extern const fstep_field fstep_settings_fields[]; /* in the file's order, up to one of size 0 */

typedef struct fstep_stored_checksums {
    uint32_t manifest, data;
} fstep_stored_checksums;

_Static_assert(sizeof(fstep_stored_preamble) == 48 && sizeof(fstep_stored_record) == 16,
               "the format has changed");

/* A record's values, or one of its moments: one tensor of the file. */
typedef struct fstep_part {
    fstep_tensor tensor;
    size_t width, bytes;
    size_t stored_bytes; /* small moments are padded, to keep the floats after them aligned */
} fstep_part;

/* format.c */
size_t fstep_dtype_width(fstep_dtype dtype);
bool fstep_is_known(const fstep_summary *summary);
/* The dtype, rank and moments suit the kind, and the size fits in the address space. */
bool fstep_is_well_formed(const fstep_record *record);
/* Part 0 is the values, and part 1 + m is moment m. A group has no parts. */
size_t fstep_part_count(const fstep_record *record);
void fstep_get_part(const fstep_record *record, size_t index, fstep_dtype state, fstep_part *part);
bool fstep_is_row_major(const fstep_part *part);
/* Copies `bytes` of a part, from `offset` in row-major order, to or from `packed`. */
void fstep_copy_part(fstep_direction direction, const fstep_part *part, size_t offset, size_t bytes,
                     void *packed);
fstep_tensor fstep_property_tensor(const fstep_property *property);
fstep_status fstep_check_medium(const fstep_medium *medium, bool writing, fstep_error *error);
/* FSTEP_OK for FSTEP_SOUND, and otherwise an error about the checkpoint as a whole. */
fstep_status fstep_refuse_file(fstep_error *error, fstep_reason fault);

/* contents.c: also points NULL contents at empty ones. */
fstep_status fstep_check_contents(const fstep_optimizer *optimizer, const fstep_contents **contents,
                                  fstep_error *error);

/* moments.c: whether the values are finite and, unless they are a first moment, not negative.
 * `data` starts at a value or a block. `method` tells how wide the CPU's vectors are, which is slow
 * to ask. */
bool fstep_is_sound(fstep_crc_method method, fstep_dtype state, size_t moment, const uint8_t *data,
                    size_t size);

static inline size_t fstep_narrow(uint64_t size) {
    return size == (size_t)size ? (size_t)size : SIZE_MAX;
}

static inline size_t fstep_unit(size_t size) { return size ? size : 1; }

static inline bool fstep_sync(const fstep_medium *medium) {
    return !medium->sync || medium->sync(medium->context);
}

#endif
