/* The records that an optimizer keeps in its arena, and the calls between this folder's files. */
#ifndef FSTEP_OPTIMIZER_H
#define FSTEP_OPTIMIZER_H

#include "../base/arena.h"
#include "../base/parallel.h"
#include "../base/tensor.h"
#include "kernels/kernels.h"

typedef enum fstep_tree {
    FSTEP_BY_NAME,
    FSTEP_BY_ADDRESS,
    FSTEP_TREES
} fstep_tree;

struct fstep_group {
    fstep_hyper hyper;
    fstep_progress progress;
    fstep_group *next;
};

/* The record of one parameter. */
struct fstep_slot {
    uint64_t step;
    fstep_slot *next;
    fstep_slot *children[FSTEP_TREES][2];
    fstep_group *group;
    float *data;
    size_t count;
    unsigned char *state;         /* the moments, one after another; NULL until reserved */
    const fstep_tensor *gradient; /* NULL outside a step */
    uint8_t rank;
    bool warm;           /* the moments have seen a gradient */
    bool gather_weights; /* a step must copy the weights into the order of the moments */
    union {
        bool gather_gradient; /* the same of this step's gradient */
        bool in_checkpoint;   /* during a load: its record has been met */
    };
    size_t sizes[]; /* followed by the memory order and the name */
};

static inline const uint8_t *fstep_slot_order(const fstep_slot *slot) {
    return (const uint8_t *)(slot->sizes + slot->rank);
}

/* The order of a slot's moments, which every pass follows. NULL is row-major. */
static inline const uint8_t *fstep_walk_order(const fstep_slot *slot) {
    return slot->gather_weights ? NULL : fstep_slot_order(slot);
}

/* What the check pass learns of some gradients. */
typedef struct fstep_tally {
    double sum_of_squares;
    float safe_factor;         /* negative after a NaN or an infinity */
    const fstep_slot *culprit; /* the tensor that set it, if it is below 1 */
} fstep_tally;

/* A step between prepare and commit. All zero otherwise. */
typedef struct fstep_pending {
    unsigned char *mark; /* the arena's low end before the step reserved anything */
    size_t weights;
    fstep_tally tally;
    float clip_factor; /* what `max_grad_norm` calls for, unless the commit brings another */
} fstep_pending;

typedef struct fstep_share fstep_share;
typedef void fstep_pass(const fstep_optimizer *optimizer, fstep_share *share);

struct fstep_optimizer {
    fstep_config config;
    fstep_arena arena;
    fstep_pending pending;
    fstep_group *groups, **groups_end;
    fstep_slot *slots, **slots_end;
    fstep_slot *roots[FSTEP_TREES];
    uint32_t slot_count;
    bool torn_weights, torn_state; /* a load failed while it was writing them */
    fstep_extent sums;             /* the part of the arena that is lent to the caller */
    /* A pointer, so that a program without threads links no code for them. */
    void (*run_in_parallel)(const fstep_optimizer *optimizer, fstep_pass *pass, fstep_tally *total);
    fstep_threads threads;
};

/* A record takes the size that firmstep.h gives, so that its macros hold under any ABI. */
#define FSTEP_FITS(size, bytes) ((size) <= (bytes) && (bytes) % FSTEP_RECORD_ALIGN == 0)
_Static_assert(FSTEP_FITS(sizeof(fstep_optimizer), FSTEP_HANDLE_BYTES), "update firmstep.h");
_Static_assert(FSTEP_FITS(sizeof(fstep_group), FSTEP_GROUP_BYTES), "update firmstep.h");
_Static_assert(offsetof(fstep_slot, sizes) <= FSTEP_SLOT_BYTES, "update firmstep.h");

struct fstep_algorithm {
    fstep_hyper defaults;
    fstep_algorithm_id id;
    fstep_status (*check)(const fstep_hyper *hyper, fstep_error *error);
    size_t (*moment_count)(const fstep_hyper *hyper);
    /* No gradient up to this size overflows anything. At least FSTEP_SAFE_GRADIENT. */
    float (*gradient_limit)(const fstep_group *group);
    /* Everything but `gradient_scale`, for the slot's next step. */
    void (*derive)(const fstep_slot *slot, fstep_coefficients *coefficients);
    fstep_update_kernel *update[FSTEP_BACKENDS];
};

/* Step counts saturate. */
static inline uint64_t fstep_next_count(uint64_t step) { return step + 1 ? step + 1 : step; }

typedef struct fstep_run fstep_run;
typedef void fstep_run_updater(const fstep_config *config, const fstep_run *run,
                               const fstep_coefficients *coefficients);

struct fstep_codec {
    fstep_dtype dtype;
    uint8_t bytes_per_weight, bytes_per_block;
    fstep_run_updater *update_run;
    fstep_decode_kernel *decode[FSTEP_BACKENDS]; /* NULL for float32 */
    fstep_encode_kernel *encode[FSTEP_BACKENDS];
};

/* group.c: each `reason` has its own range, and is the error if `value` lies outside it. */
fstep_status fstep_check_range(fstep_error *error, fstep_reason reason, const char *name,
                               double value);
fstep_status fstep_check_ranges(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                                fstep_error *error);
fstep_status fstep_check_decay(const fstep_algorithm *algorithm, const fstep_hyper *hyper,
                               double lr, fstep_error *error);

/* idle.c */
fstep_status fstep_check_idle(const fstep_optimizer *optimizer, fstep_error *error);

/* index.c */
void fstep_index_insert(fstep_optimizer *optimizer, fstep_tree tree, fstep_slot *slot);
void fstep_index_remove(fstep_optimizer *optimizer, fstep_tree tree, fstep_slot *slot);
fstep_slot *fstep_find_overlap(const fstep_optimizer *optimizer, fstep_extent extent);

/* rewind.c: ends the two lists at these links, and the arena at `mark`. */
void fstep_truncate(fstep_optimizer *optimizer, fstep_group **groups_end, fstep_slot **slots_end,
                    fstep_mark mark);

/* slot.c */
size_t fstep_slot_bytes(const fstep_tensor *parameter);
fstep_reason fstep_placement_fault(const fstep_optimizer *optimizer, const fstep_tensor *tensor);
fstep_reason fstep_likeness_fault(const fstep_slot *slot, const fstep_tensor *tensor);
fstep_status fstep_register(fstep_optimizer *optimizer, fstep_group *group,
                            const fstep_tensor *parameter, fstep_error *error);

/* state.c */
const char *fstep_slot_name(const fstep_slot *slot);
fstep_tensor fstep_slot_tensor(const fstep_slot *slot, ptrdiff_t strides[FSTEP_MAX_RANK]);
size_t fstep_state_bytes(const fstep_config *config, const fstep_hyper *hyper, size_t count);
size_t fstep_slot_moments(const fstep_optimizer *optimizer, const fstep_slot *slot,
                          void *moments[FSTEP_MAX_MOMENTS]);

/* How many moments reserved state holds: SGD keeps its buffer while its momentum is zero. */
static inline size_t fstep_moments_kept(size_t in_use) { return in_use ? in_use : 1; }

/* What `moments` moments of `count` weights take from the arena. */
static inline size_t fstep_moments_bytes(const fstep_config *config, size_t moments, size_t count) {
    return fstep_round_up(fstep_mul(moments, fstep_encoded_bytes(config->state, count)),
                          FSTEP_LINE);
}

/* reserve.c */
/* Reserves the missing state of the slots from `first` on: of all or, in a step, of those with a
 * gradient. Nothing is written to it until it is cleared. */
fstep_status fstep_reserve_state(fstep_optimizer *optimizer, fstep_slot *first, fstep_error *error);
void fstep_clear_state_since(const fstep_optimizer *optimizer, unsigned char *mark);
/* Reserves, then clears. */
fstep_status fstep_allocate_from(fstep_optimizer *optimizer, fstep_slot *first, fstep_error *error);

/* schedule.c */
fstep_reason fstep_schedule_fault(const fstep_schedule *schedule);

/* validate.c. Attached gradients stay with their slots until the step is aborted. */
fstep_status fstep_attach_gradients(fstep_optimizer *optimizer, const fstep_tensor *gradients,
                                    size_t count, fstep_error *error);
fstep_status fstep_check_values(fstep_optimizer *optimizer, fstep_report *report,
                                fstep_error *error);

/* measure.c and update.c: the two passes of a step. */
fstep_pass fstep_measure, fstep_update;
fstep_run_updater fstep_update_in_place, fstep_update_encoded;
#if FSTEP_HAS_AVX || FSTEP_HAS_NEON
fstep_run_updater fstep_update_int8;
#else
#define fstep_update_int8 fstep_update_encoded
#endif

#endif
