/* Two checkpoints on raw flash, of which a save overwrites the older.
 *
 *   | checkpoint ...      seal | checkpoint ...      seal |
 *
 * A seal holds a sequence number. It is written last, after the checkpoint has been read back. */
#ifndef FSTEP_STORE_H
#define FSTEP_STORE_H

#include "format.h"

typedef struct fstep_seal {
    uint64_t magic;
    uint32_t sequence, complement;
} fstep_seal;

static inline bool fstep_is_intact(const fstep_seal *seal) {
    return seal->magic == FSTEP_MAGIC && seal->sequence == ~seal->complement;
}

/* From the least trusted to the most. */
enum {
    FSTEP_SEAL_BLANK,
    FSTEP_SEAL_UNREADABLE, /* as half-written or even erased cells are on flash with ECC */
    FSTEP_SEAL_GARBLED,
    FSTEP_SEAL_INTACT
};

/* What one look at a half found. It has no padding, so that two can be compared as bytes. */
typedef struct fstep_finding {
    uint32_t sequence; /* 0 unless the seal is intact */
    uint16_t seal;
    uint16_t fault; /* of the checkpoint; FSTEP_SOUND too if there was no need to verify it */
} fstep_finding;

typedef struct fstep_store {
    fstep_medium medium; /* narrowed to one half, without its seal, which comes right after */
    struct {
        size_t origin, size;
    } halves[2];
    fstep_finding found[2];
    bool newest; /* the half to load, and for a save to leave alone */
} fstep_store;

/* Finds the halves from the medium's sizes. False if those allow no store. */
bool fstep_lay_out_store(fstep_store *store, const fstep_medium *medium);
void fstep_choose_half(fstep_store *store, bool half);

static inline size_t fstep_seal_offset(const fstep_store *store) {
    return store->medium.origin + store->medium.size;
}

/* Fills in `found` and `newest`. False if reads fail only at times, so that nothing is certain. */
bool fstep_survey(fstep_store *store);

/* After a survey: FSTEP_MAY_BE_STALE if the other half may have been the newer, or FSTEP_SOUND. */
fstep_reason fstep_doubt(const fstep_store *store);

static inline bool fstep_is_damage(unsigned fault) {
    return fault >= FSTEP_NOT_A_CHECKPOINT && fault <= FSTEP_MALFORMED;
}

/* Its checksums are right, though it may yet be too new to load. */
static inline bool fstep_is_whole(const fstep_finding *half) {
    return !fstep_is_damage(half->fault) && half->fault != FSTEP_READ_FAILED;
}

/* After a survey: it found neither an intact seal nor a whole checkpoint. */
static inline bool fstep_holds_nothing(const fstep_store *store) {
    const fstep_finding *newest = &store->found[store->newest];
    return newest->seal != FSTEP_SEAL_INTACT && !fstep_is_whole(newest);
}

#endif
