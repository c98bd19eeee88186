/* firmstep: Adam, AdamW and SGD inside a fixed memory budget.
 *
 * To train, describe the parameters as tensors, size an arena with fstep_plan, build the optimizer
 * in it with fstep_create, and call fstep_step with each batch's gradients. The arena is a block of
 * the caller's memory. It holds the optimizer's moments, the running averages that it keeps for
 * each weight. The sections below run from what every program needs to what only tools do.
 *
 * The library allocates nothing and keeps no global state. A call that returns anything but
 * FSTEP_OK has changed nothing, and explains itself in `error`, which may be NULL. Calls on one
 * optimizer must not overlap. Functions that return no status trust their arguments. */
#ifndef FIRMSTEP_H
#define FIRMSTEP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* cdef: begin */

#define FSTEP_MAX_RANK 8
#define FSTEP_MAX_NAME 1024 /* bytes of UTF-8, without the terminator */
#define FSTEP_MAX_TENSORS 1000000
#define FSTEP_MAX_MOMENTS 3
#define FSTEP_BLOCK 32 /* weights that share a scale in int8 state */

/* ---- Errors -------------------------------------------------------------------------------- */

/* The numbers are those of ExecuTorch's errors. */
typedef enum fstep_status {
    FSTEP_OK = 0,
    FSTEP_INVALID_STATE = 0x02,
    FSTEP_INVALID_ARGUMENT = 0x12,
    FSTEP_NOT_FOUND = 0x20,
    FSTEP_MEMORY_ALLOCATION_FAILED = 0x21,
    FSTEP_ACCESS_FAILED = 0x22,
    FSTEP_INVALID_EXTERNAL_DATA = 0x24
} fstep_status;

/* The high byte of a reason is its status. */
typedef enum fstep_reason {
    FSTEP_MAY_BE_STALE = 0x0001, /* a warning that comes with FSTEP_OK: see fstep_store_load */

    FSTEP_STEP_PENDING = 0x0200,
    FSTEP_NO_STEP_PENDING,
    FSTEP_HALF_LOADED,
    FSTEP_BATCHES_PENDING,
    FSTEP_PREDICTS_ONLY,

    FSTEP_NULL_ARGUMENT = 0x1200,
    FSTEP_BAD_BACKEND,
    FSTEP_BAD_NAME,
    FSTEP_DUPLICATE_NAME,
    FSTEP_UNKNOWN_NAME,
    FSTEP_TOO_MANY_TENSORS,
    FSTEP_BAD_DTYPE,
    FSTEP_BAD_RANK,
    FSTEP_BAD_POINTER,
    FSTEP_SIZE_OVERFLOW,
    FSTEP_NOT_DENSE,
    FSTEP_SHAPE_MISMATCH,
    FSTEP_LAYOUT_MISMATCH,
    FSTEP_OVERLAPS_PARAMETER,
    FSTEP_OVERLAPS_ARENA,
    FSTEP_NONFINITE_GRADIENT,
    FSTEP_GRADIENT_TOO_LARGE,
    FSTEP_BAD_RATE,
    FSTEP_BAD_DECAY_FACTOR,
    FSTEP_BAD_FRACTION,
    FSTEP_BAD_EPSILON,
    FSTEP_BAD_NORM,
    FSTEP_BAD_CHOICE,
    FSTEP_BAD_NESTEROV,
    FSTEP_BAD_SCHEDULE,
    FSTEP_FIXED_SETTING,
    FSTEP_BAD_MEDIUM,
    FSTEP_BAD_TEXT,
    FSTEP_NOT_STORABLE,
    FSTEP_CHECKPOINT_TOO_LARGE,
    FSTEP_DECAY_DIVERGES,
    FSTEP_BAD_ROWS,
    FSTEP_BAD_INDEX,
    FSTEP_INEXACT_INPUT,
    FSTEP_OUTSIDE_SUM,

    FSTEP_NO_CHECKPOINT = 0x2000,
    FSTEP_NO_ROUTINE,
    FSTEP_NOT_LINKED,

    FSTEP_ARENA_TOO_SMALL = 0x2100,

    FSTEP_READ_FAILED = 0x2200,
    FSTEP_WRITE_FAILED,
    FSTEP_MEDIUM_FULL,

    FSTEP_NOT_A_CHECKPOINT = 0x2400,
    FSTEP_TRUNCATED,
    FSTEP_BAD_CHECKSUM,
    FSTEP_MALFORMED,
    FSTEP_BAD_MOMENT,
    FSTEP_BAD_SETTING,
    FSTEP_NEWER_VERSION,
    FSTEP_NO_STATE_SAVED,
    FSTEP_OTHER_IN_CHECKPOINT,
    FSTEP_OTHER_GROUP,
    FSTEP_OTHER_SHAPE,
    FSTEP_NOT_IN_CHECKPOINT,
    FSTEP_ONLY_IN_CHECKPOINT,
    FSTEP_BAD_WEIGHT,
    FSTEP_NOT_A_PROGRAM,
    FSTEP_UNSOUND_PROGRAM
} fstep_reason;

typedef struct fstep_error {
    fstep_reason reason;
    const char *subject; /* the name of the tensor or setting at fault, or NULL */
    size_t required;     /* FSTEP_ARENA_TOO_SMALL: the arena size that would do... */
    size_t available;    /* ...and the size it has */
} fstep_error;

const char *fstep_status_text(fstep_status status);
/* A phrase that follows the subject, such as "must be float32". */
const char *fstep_reason_text(fstep_reason reason);

/* ---- Tensors ------------------------------------------------------------------------------- */

/* Parameters and gradients must be float32. The rest describe frozen tensors in checkpoints. */
typedef enum fstep_dtype {
    FSTEP_FLOAT32,
    FSTEP_FLOAT64,
    FSTEP_FLOAT16,
    FSTEP_BFLOAT16,
    FSTEP_INT8,
    FSTEP_INT16,
    FSTEP_INT32,
    FSTEP_INT64,
    FSTEP_UINT8,
    FSTEP_UINT16,
    FSTEP_UINT32,
    FSTEP_UINT64,
    FSTEP_BOOL,
    FSTEP_OTHER_DTYPE
} fstep_dtype;

/* A parameter must be dense, in any axis order; the optimizer copies all of this description and
 * borrows only `data`. A gradient may have any strides, and is never written. */
typedef struct fstep_tensor {
    const char *name;
    void *data; /* may be NULL if the tensor is empty */
    fstep_dtype dtype;
    size_t rank;
    const size_t *sizes;
    const ptrdiff_t *strides; /* in bytes; NULL for row-major */
} fstep_tensor;

/* ---- Settings ------------------------------------------------------------------------------ */

/* Only the algorithms and state formats that a program asks for are linked into it. */
typedef struct fstep_algorithm fstep_algorithm;
const fstep_algorithm *fstep_adam(void);  /* weight decay is added to the gradient */
const fstep_algorithm *fstep_adamw(void); /* weight decay shrinks the weight itself */
const fstep_algorithm *fstep_sgd(void);

typedef struct fstep_codec fstep_codec;
const fstep_codec *fstep_float32_state(void);
const fstep_codec *fstep_bfloat16_state(void);
const fstep_codec *fstep_int8_state(void);

/* Every backend gives the same bits. */
typedef enum fstep_backend {
    FSTEP_FASTEST,
    FSTEP_SCALAR,
    FSTEP_NEON,
    FSTEP_AVX2,
    FSTEP_AVX512
} fstep_backend;

bool fstep_backend_usable(fstep_backend backend);

/* Zero is the default of every field but the algorithm. */
typedef struct fstep_config {
    const fstep_algorithm *algorithm;
    const fstep_codec *state; /* NULL: float32 */
    double max_grad_norm;     /* 0: no clipping */
    fstep_backend backend;
    bool defer_state; /* reserve a tensor's moments when it first has a gradient */
} fstep_config;

typedef enum fstep_variant {
    FSTEP_TORCH,      /* epsilon after bias correction, decay before the update */
    FSTEP_HUGGINGFACE /* epsilon before bias correction, decay after the update */
} fstep_variant;

typedef enum fstep_schedule_kind {
    FSTEP_NO_SCHEDULE,
    FSTEP_CONSTANT,
    FSTEP_LINEAR,
    FSTEP_COSINE
} fstep_schedule_kind;

/* The rate climbs from zero over the warm-up, then holds, or falls to zero at `total_steps`. */
typedef struct fstep_schedule {
    fstep_schedule_kind kind;
    uint64_t warmup_steps;
    uint64_t total_steps; /* includes the warm-up; FSTEP_CONSTANT ignores it */
} fstep_schedule;

/* Doubles, because 1 - 0.999f is wrong in its fifth digit. */
typedef struct fstep_hyper {
    double lr; /* the initial rate */
    double weight_decay;
    double beta1, beta2, eps;   /* Adam and AdamW */
    double momentum, dampening; /* SGD */
    fstep_schedule schedule;
    fstep_variant variant;      /* Adam and AdamW */
    bool correct_bias, amsgrad; /* Adam and AdamW */
    bool nesterov;              /* SGD */
    bool maximize;
} fstep_hyper;

typedef struct fstep_progress {
    uint64_t step; /* applied steps since the group was added */
    double lr;     /* the rate of the next step */
} fstep_progress;

/* PyTorch's defaults. */
fstep_hyper fstep_default_hyper(const fstep_algorithm *algorithm);
fstep_status fstep_check_hyper(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                               fstep_error *error);
/* How many moments each parameter has with these settings. */
size_t fstep_moment_count(const fstep_algorithm *algorithm, const fstep_hyper *hyper);
/* Whether a step may use this rate: it is in range, and weight decay would not make weights grow.
 * Every call that sets a rate or a decay asks this. A load does not, but each step does. */
fstep_status fstep_check_lr(const fstep_algorithm *algorithm, const fstep_hyper *hyper, double lr,
                            fstep_error *error);
double fstep_scheduled_lr(const fstep_hyper *hyper, uint64_t step);

/* ---- Planning and construction ------------------------------------------------------------- */

typedef struct fstep_optimizer fstep_optimizer;
typedef struct fstep_group fstep_group;
typedef struct fstep_slot fstep_slot; /* one registered parameter */

typedef struct fstep_group_spec {
    fstep_hyper hyper;
    const fstep_tensor *tensors;
    size_t count;
    fstep_group *join; /* NULL, or an existing group for the tensors; `hyper` is then unused */
} fstep_group_spec;

/* In bytes. `total` is exact for an arena of any alignment: one byte less fails. */
typedef struct fstep_layout {
    size_t total;
    size_t state;    /* moments */
    size_t metadata; /* names, shapes and step counts of the tensors */
    size_t fixed;    /* the handle, the groups and room to align */
} fstep_layout;

/* Reads only names and shapes. */
fstep_status fstep_plan(const fstep_config *config, const fstep_group_spec *groups, size_t count,
                        fstep_layout *layout, fstep_error *error);

/* The optimizer lives in `arena`, which must not move. There is nothing to destroy. */
fstep_status fstep_create(const fstep_config *config, const fstep_group_spec *groups, size_t count,
                          void *arena, size_t size, fstep_optimizer **optimizer,
                          fstep_error *error);

fstep_status fstep_add_groups(fstep_optimizer *optimizer, const fstep_group_spec *groups,
                              size_t count, fstep_error *error);

/* Reserves all deferred state. */
fstep_status fstep_allocate_state(fstep_optimizer *optimizer, fstep_error *error);
/* Reserves what a step with these gradients would. Reads none of their values. */
fstep_status fstep_allocate_state_for(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                      size_t count, fstep_error *error);

/* Lends `count` floats of the arena, uninitialised, in which to add up gradients. They cost their
 * size rounded up to 64 bytes. Later calls give the same memory, unless they ask for more. */
fstep_status fstep_reserve_sums(fstep_optimizer *optimizer, size_t count, float **sums,
                                fstep_error *error);

typedef struct fstep_mark {
    unsigned char *low, *high; /* the arena's free space */
} fstep_mark;

/* Rewinding releases the groups, parameters, state and sums that were added since the mark, and
 * voids later marks. A parameter whose moments are released starts afresh. Settings stay. */
fstep_mark fstep_get_mark(const fstep_optimizer *optimizer);
fstep_status fstep_rewind(fstep_optimizer *optimizer, fstep_mark mark, fstep_error *error);

/* Tells the optimizer that the named parameter now lies in other memory, with the same layout. */
fstep_status fstep_move_parameter(fstep_optimizer *optimizer, const fstep_tensor *parameter,
                                  fstep_error *error);

/* ---- Stepping ------------------------------------------------------------------------------ */

typedef struct fstep_report {
    double sum_of_squares; /* of all gradients, before clipping */
    double grad_norm;
    float clip_factor; /* what `max_grad_norm` calls for; 1 without clipping */
    float safe_factor; /* the largest factor with which nothing overflows, at most 1 */
} fstep_report;

/* Gradients find their parameters by name. A parameter without one is left alone. `report` may be
 * NULL; it is also filled in when the values of the gradients are refused. */
fstep_status fstep_step(fstep_optimizer *optimizer, const fstep_tensor *gradients, size_t count,
                        fstep_report *report, fstep_error *error);

/* The step in two halves, so that several processes can agree in between. After a successful
 * prepare, `gradients` and all it points to must stay as they are until a commit succeeds or the
 * step is aborted, and other calls that change the optimizer return FSTEP_INVALID_STATE. */
fstep_status fstep_prepare(fstep_optimizer *optimizer, const fstep_tensor *gradients, size_t count,
                           fstep_report *report, fstep_error *error);
/* Cannot fail for a factor from 0 to the report's `safe_factor`. */
fstep_status fstep_commit(fstep_optimizer *optimizer, float clip_factor, fstep_error *error);
/* Like fstep_commit, but leaves the groups' step counts and rates alone, for a step that is taken a
 * tensor at a time. After the last tensor, a step without gradients advances them. */
fstep_status fstep_commit_part(fstep_optimizer *optimizer, float clip_factor, fstep_error *error);
/* Undoes fstep_prepare. Does nothing if no step is pending. */
void fstep_abort(fstep_optimizer *optimizer);

/* The step's checks of names, types, shapes and addresses, without reading any value. */
fstep_status fstep_check_gradients(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                   size_t count, fstep_error *error);

float fstep_clip_factor(double max_grad_norm, double sum_of_squares);

/* The gradients of several batches, added up: one parameter's after another's, each in the memory
 * order of its parameter. `values` may come from fstep_reserve_sums, and need not be cleared. */
typedef struct fstep_sum {
    float *values;
    size_t count;
    size_t batches; /* set it to zero to start afresh */
} fstep_sum;

/* Checks what fstep_check_gradients does. Bad numbers are left for the step to refuse. */
fstep_status fstep_add_to_sum(fstep_optimizer *optimizer, fstep_sum *sum,
                              const fstep_tensor *gradients, size_t count, fstep_error *error);
/* Leaves the mean in `values`, to step with. The next batch starts a new sum. */
void fstep_take_mean(fstep_sum *sum);

/* Must call task(argument, i) once for each i below `count`, on any threads, and then return.
 * Only large steps use it. It is fastest if each thread gets the same tasks every time. */
typedef void (*fstep_task)(void *argument, size_t index);
typedef void (*fstep_parallel_for)(void *context, fstep_task task, void *argument, size_t count);

void fstep_set_parallel_for(fstep_optimizer *optimizer, fstep_parallel_for parallel_for,
                            void *context);

/* ---- Reading and changing an optimizer ----------------------------------------------------- */

/* `backend` is the one in use, and `state` is never NULL. */
const fstep_config *fstep_get_config(const fstep_optimizer *optimizer);
fstep_status fstep_set_max_grad_norm(fstep_optimizer *optimizer, double max_grad_norm,
                                     fstep_error *error);

size_t fstep_used_bytes(const fstep_optimizer *optimizer);
size_t fstep_deferred_bytes(const fstep_optimizer *optimizer);

/* In the order of registration: NULL gives the first, and the last gives NULL. */
fstep_group *fstep_next_group(const fstep_optimizer *optimizer, const fstep_group *previous);
fstep_slot *fstep_next_slot(const fstep_optimizer *optimizer, const fstep_slot *previous);
fstep_slot *fstep_find_slot(const fstep_optimizer *optimizer, const char *name);

const fstep_hyper *fstep_get_hyper(const fstep_group *group);
const fstep_progress *fstep_get_progress(const fstep_group *group);

/* NULL keeps `hyper` or `progress` as it is. Turning momentum on reserves its state. */
fstep_status fstep_set_group(fstep_optimizer *optimizer, fstep_group *group,
                             const fstep_hyper *hyper, const fstep_progress *progress,
                             fstep_error *error);
/* Sets the rate of the next step. A schedule rewrites it after that step. */
fstep_status fstep_set_lr(fstep_optimizer *optimizer, fstep_group *group, double lr,
                          fstep_error *error);

typedef struct fstep_slot_info {
    const char *name;
    float *data;
    size_t rank;
    const size_t *sizes;
    ptrdiff_t strides[FSTEP_MAX_RANK];
    size_t count;
    fstep_group *group;
    uint64_t step;
    bool warm; /* the moments have seen a gradient; until then SGD applies no dampening */
    /* Adam and AdamW: first, second and, with amsgrad, largest second moment. SGD: momentum.
     * Float32 moments have the parameter's strides; smaller ones are encoded in row-major order. */
    size_t moment_count; /* 0 until state is reserved */
    size_t moment_bytes;
    void *moments[FSTEP_MAX_MOMENTS];
} fstep_slot_info;

void fstep_inspect_slot(const fstep_optimizer *optimizer, const fstep_slot *slot,
                        fstep_slot_info *info);

/* For restoring state from elsewhere: write the moments in place, then call this. */
fstep_status fstep_set_slot_history(fstep_optimizer *optimizer, fstep_slot *slot, uint64_t step,
                                    bool warm, fstep_error *error);

/* Converts `count` values of moment number `moment`, rounding to nearest. A long moment may be
 * converted in pieces that start at multiples of FSTEP_BLOCK. SIZE_MAX bytes means overflow. */
size_t fstep_encoded_bytes(const fstep_codec *codec, size_t count);
void fstep_encode_moment(const fstep_codec *codec, fstep_backend backend, size_t moment,
                         const float *values, size_t count, void *encoded);
void fstep_decode_moment(const fstep_codec *codec, fstep_backend backend, size_t moment,
                         const void *encoded, size_t count, float *values);

/* ---- Checkpoints --------------------------------------------------------------------------- */

#define FSTEP_FORMAT_VERSION 2     /* the latest that is read */
#define FSTEP_MAX_HEADER 100000000 /* bytes of JSON, as in safetensors, and of manifest */
#define FSTEP_MAX_RECORDS 1000000  /* groups, parameters, frozen tensors and properties */
#define FSTEP_MIN_BUFFER 128

/* Where a checkpoint lies: a file, or part of a flash chip. Each callback returns true on success,
 * and must not call the optimizer. Reads have any offset and size. Writes start at multiples of
 * `write_size` and are multiples of it long, padded with 0xFF. Their `data` is the buffer. */
typedef struct fstep_medium {
    void *context;
    bool (*read)(void *context, size_t offset, void *data, size_t size);
    bool (*write)(void *context, size_t offset, const void *data, size_t size);
    bool (*erase)(void *context, size_t offset); /* one block of a store; NULL if not needed */
    bool (*sync)(void *context);                 /* NULL if writes are durable at once */
    size_t origin, size;                         /* the offsets that may be used */
    size_t write_size, erase_size;               /* 0 means 1 */
    void *buffer;
    size_t buffer_size; /* at least FSTEP_MIN_BUFFER and `write_size`, and longer than any name */
    bool concurrent_reads; /* lets a large load call `read` on the optimizer's threads */
    bool direct_writes;    /* lets `write` be given a tensor's own memory, of any alignment */
} fstep_medium;

typedef struct fstep_property {
    const char *name;
    fstep_dtype dtype; /* FSTEP_INT64, FSTEP_FLOAT64, or FSTEP_UINT8 for UTF-8 text */
    void *value;
    size_t size; /* of text, in bytes. Loading takes shorter text too, and zeroes the rest. */
} fstep_property;

/* What a checkpoint holds besides the optimizer; NULL means nothing. A load fills each frozen
 * tensor and property that is listed here, fails if one is missing, and passes over others. Long
 * lists are quickest in the order of their names. */
typedef struct fstep_contents {
    const fstep_tensor *frozen; /* of any dtype and strides */
    size_t frozen_count;
    const fstep_property *properties;
    size_t property_count;
    bool weights_only;  /* leaves out the moments, step counts and settings */
    bool keep_settings; /* a load leaves the optimizer's hyperparameters and clipping as they are */
} fstep_contents;

/* Writes from the medium's origin on, and syncs. This alone is not safe against power loss: use a
 * store, or rename a new file. `size` may be NULL. Without a medium, only `size` is worked out.
 * A parameter or moment that holds NaN or infinity is refused before anything is written. */
fstep_status fstep_save(const fstep_optimizer *optimizer, const fstep_contents *contents,
                        const fstep_medium *medium, size_t *size, fstep_error *error);

/* Loads what fstep_save wrote at the origin; a store needs fstep_store_load.
 * Reads the medium twice: to verify it all, then to load it. If it fails or changes in between,
 * calls that change or save the optimizer return FSTEP_INVALID_STATE until a load succeeds.
 * The error's subject may point into the medium's buffer. */
fstep_status fstep_load(fstep_optimizer *optimizer, const fstep_contents *contents,
                        const fstep_medium *medium, fstep_error *error);

/* A store keeps a checkpoint in each half of a medium, and overwrites the older. Whenever power or
 * a callback fails, it then yields the old checkpoint or the new. `read` may fail on cells that are
 * half written or erased. An empty store gives FSTEP_NOT_FOUND, unless none of it can be read.
 * After a load that succeeds, `error->reason` is FSTEP_MAY_BE_STALE if the other half is unusable
 * and may have been the newer, and otherwise zero. */
fstep_status fstep_store_save(const fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *store, fstep_error *error);
fstep_status fstep_store_load(fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *store, fstep_error *error);
/* Wipes both halves. Whenever power fails, the store yields its newest checkpoint or none. */
fstep_status fstep_store_reset(const fstep_medium *store, fstep_error *error);

/* ---- Checkpoints without an optimizer, for tools ------------------------------------------- */

typedef enum fstep_algorithm_id {
    FSTEP_UNKNOWN_ALGORITHM,
    FSTEP_ADAMW,
    FSTEP_SGD,
    FSTEP_ADAM
} fstep_algorithm_id;

typedef struct fstep_summary {
    double max_grad_norm; /* negative if unknown */
    fstep_algorithm_id algorithm;
    fstep_dtype state_dtype;
} fstep_summary;

typedef enum fstep_record_kind {
    FSTEP_END,
    FSTEP_GROUP, /* followed by its parameters */
    FSTEP_PARAMETER,
    FSTEP_FROZEN,
    FSTEP_PROPERTY
} fstep_record_kind;

typedef struct fstep_record {
    fstep_record_kind kind;
    fstep_tensor tensor; /* a group has only a name, which may be empty */
    uint64_t step;
    /* A parameter's, as in fstep_slot_info. */
    size_t moment_count;
    void *moments[FSTEP_MAX_MOMENTS];
    bool warm;
    /* A group's. Without settings, only `hyper.lr` counts. */
    bool has_settings, has_lr;
    double lr;
    fstep_hyper hyper;
} fstep_record;

/* Like fstep_save. The caller makes sure that names are unique. */
fstep_status fstep_save_records(const fstep_summary *summary, const fstep_record *records,
                                size_t count, const fstep_medium *medium, size_t *size,
                                fstep_error *error);

typedef struct fstep_cursor {
    size_t at, end;
    uint32_t crc, expected;
} fstep_cursor;

typedef struct fstep_reader {
    fstep_summary summary;
    size_t start, size; /* of the checkpoint, which starts at the origin unless it is in a store */
    size_t group_count;
    fstep_record record; /* its pointers to data are NULL, and its name is in the buffer */
    size_t offsets[1 + FSTEP_MAX_MOMENTS]; /* from the origin to its values, then its moments */
    bool in_store;
    /* Private. */
    bool unsound;
    uint8_t crc_method;
    const fstep_medium *medium;
    fstep_cursor manifest, data;
    size_t records_left, sizes[FSTEP_MAX_RANK];
} fstep_reader;

/* Verifies all but the tensors' data. fstep_next_record then gives records up to FSTEP_END.
 * Of a store it opens the newest checkpoint, and sets `error->reason` as fstep_store_load does. If
 * the medium gives no write or erase size, it may be a dump of up to 128 MiB with a store in it. */
fstep_status fstep_open_checkpoint(fstep_reader *reader, const fstep_medium *medium,
                                   fstep_error *error);
fstep_status fstep_next_record(fstep_reader *reader, fstep_error *error);
/* Reads the record's values and moments to where the caller has pointed them, if anywhere, and may
 * overwrite its name. Call it for every record or for none: at FSTEP_END it compares the checksums.
 * Unlike a load, it lets a moment that is not finite pass. */
fstep_status fstep_read_record(fstep_reader *reader, fstep_error *error);
/* Verifies the data too. */
fstep_status fstep_verify_checkpoint(const fstep_medium *medium, fstep_error *error);

/* cdef: end */

/* ---- Sizing a static arena ----------------------------------------------------------------- */

/* These are constant expressions. `moments` is 2 for Adam and AdamW, 3 with amsgrad, 1 for SGD with
 * momentum and 0 without. `dtype` is that of the state: FSTEP_FLOAT32, FSTEP_BFLOAT16 or
 * FSTEP_INT8. Names are measured in bytes, without the terminator. The sums are 64 bits wide on
 * every target. */

/* Enough for `weights` in all, however they are shared among the tensors. */
#define FSTEP_ARENA_BOUND(groups, tensors, longest_name, weights, moments, dtype)                  \
    (FSTEP_FIXED_BYTES(groups) + FSTEP_MOMENT_BYTES(weights, dtype) * (moments) +                  \
     (FSTEP_TENSOR_BYTES(FSTEP_MAX_RANK, longest_name, 1, moments, dtype) + FSTEP_LINE) *          \
         (tensors))

/* The fixed bytes plus those of each tensor are exactly what fstep_plan gives.
 * `firmstep plan --c-header` writes that sum for a model. */
#define FSTEP_FIXED_BYTES(groups)                                                                  \
    (FSTEP_LINE - 1 + FSTEP_HANDLE_BYTES + 1ULL * FSTEP_GROUP_BYTES * (groups))
#define FSTEP_TENSOR_BYTES(rank, name_length, weights, moments, dtype)                             \
    (FSTEP_ROUND_UP(FSTEP_SLOT_BYTES + (sizeof(size_t) + 1) * (rank) + (name_length) + 1, 8) +     \
     FSTEP_ROUND_UP(FSTEP_MOMENT_BYTES(weights, dtype) * (moments), FSTEP_LINE))

/* The rest serves the macros above, and may change. The core asserts that its records fit. */
#define FSTEP_MOMENT_BYTES(weights, dtype)                                                         \
    (((dtype) == FSTEP_FLOAT32) * 4ULL * (weights) +                                               \
     ((dtype) == FSTEP_BFLOAT16) * 2ULL * (weights) +                                              \
     ((dtype) == FSTEP_INT8) *                                                                     \
         ((weights) + FSTEP_ROUND_UP(weights, FSTEP_BLOCK) / FSTEP_BLOCK * 2))
#define FSTEP_ROUND_UP(size, unit) ((0ULL + (size) + (unit) - 1) / (unit) * (unit))
#define FSTEP_GROUP_BYTES 112
#if SIZE_MAX > UINT32_MAX
#define FSTEP_LINE 64 /* moments start on a cache line */
#define FSTEP_HANDLE_BYTES 224
#define FSTEP_SLOT_BYTES 96
#else
#define FSTEP_LINE 8
#define FSTEP_HANDLE_BYTES 136
#define FSTEP_SLOT_BYTES 52
#endif

#ifdef __cplusplus
}
#endif

#endif
