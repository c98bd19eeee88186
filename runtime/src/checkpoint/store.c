/* Two checkpoints on raw flash, of which a save overwrites the older.
 *
 *   | checkpoint ...      seal | checkpoint ...      seal |
 *
 * A seal holds a sequence number. It is erased first and written last, after the checkpoint has
 * been read back, so a slot counts only once it is whole. */
#include "format.h"

typedef struct seal {
    uint64_t magic;
    uint32_t sequence, complement;
} seal;

typedef struct slots {
    const fstep_medium *store;
    size_t slot_bytes, seal_bytes;
    fstep_medium checkpoint; /* the chosen slot, without its seal */
    uint32_t sequence;
} slots;

static fstep_status lay_out(const fstep_medium *store, slots *both, fstep_error *error) {
    FSTEP_TRY(fstep_check_medium(store, false, error));
    const size_t page = fstep_unit(store->write_size);
    const size_t block = store->erase_size ? store->erase_size : page;
    *both = (slots){store, store->size / 2 / block * block, (sizeof(seal) + page - 1) / page * page,
                    *store, 0};
    if (block % page || store->origin % block || (store->erase && !store->erase_size) ||
        both->slot_bytes <= both->seal_bytes) {
        return fstep_fail(error, FSTEP_BAD_MEDIUM, "erase_size");
    }
    both->checkpoint.size = both->slot_bytes - both->seal_bytes;
    return FSTEP_OK;
}

static void choose(slots *both, size_t slot) {
    both->checkpoint.origin = both->store->origin + slot * both->slot_bytes;
}

static size_t seal_offset(const slots *both) {
    return both->checkpoint.origin + both->checkpoint.size;
}

static bool is_damage(fstep_reason reason) {
    return reason >= FSTEP_NOT_A_CHECKPOINT && reason <= FSTEP_MALFORMED;
}

/* Chooses the newest slot that verifies. A read that fails is not damage: the newer checkpoint may
 * be fine, so it must be neither passed over nor overwritten. */
static fstep_status find_newest(slots *both, fstep_error *found) {
    seal seals[2];
    for (size_t slot = 0; slot < 2; ++slot) {
        choose(both, slot);
        if (!both->store->read(both->store->context, seal_offset(both), &seals[slot],
                               sizeof(seal))) {
            return fstep_fail(found, FSTEP_READ_FAILED, FSTEP_THE_FILE);
        }
    }
    fstep_status status = fstep_fail(found, FSTEP_NO_CHECKPOINT, "the store");
    size_t slot = seals[1].sequence - seals[0].sequence < 0x80000000u; /* sequences wrap */
    for (int tried = 0; tried < 2; ++tried, slot = !slot) {
        if (seals[slot].magic == FSTEP_MAGIC && seals[slot].sequence == ~seals[slot].complement) {
            choose(both, slot);
            both->sequence = seals[slot].sequence;
            status = fstep_verify_checkpoint(&both->checkpoint, found);
            if (status == FSTEP_OK || !is_damage(found->reason)) {
                break;
            }
        }
    }
    return status;
}

fstep_status fstep_store_load(fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *store, fstep_error *error) {
    slots both;
    fstep_error found;
    FSTEP_TRY(lay_out(store, &both, error));
    if (find_newest(&both, &found) != FSTEP_OK) {
        return fstep_fail(error, found.reason, found.subject);
    }
    return fstep_load(optimizer, contents, &both.checkpoint, error);
}

/* Writes the chosen slot's seal, and reads it back. */
static bool write_seal(const slots *both, uint64_t magic) {
    const fstep_medium *store = both->store;
    const seal wanted = {magic, both->sequence + 1, ~(both->sequence + 1)};
    __builtin_memset(store->buffer, 0xFF, both->seal_bytes);
    __builtin_memcpy(store->buffer, &wanted, sizeof wanted);
    return store->write(store->context, seal_offset(both), store->buffer, both->seal_bytes) &&
           fstep_sync(store) &&
           store->read(store->context, seal_offset(both), store->buffer, sizeof wanted) &&
           __builtin_memcmp(store->buffer, &wanted, sizeof wanted) == 0;
}

/* Erases the seal's blocks, and then the `size` bytes that the checkpoint needs. */
static bool clear_slot(const slots *both, size_t size) {
    const fstep_medium *store = both->store;
    if (!store->erase) {
        return write_seal(both, 0);
    }
    for (size_t end = both->slot_bytes; end; end -= store->erase_size) {
        const size_t start = end - store->erase_size;
        if ((end > both->checkpoint.size || start < size) &&
            !store->erase(store->context, both->checkpoint.origin + start)) {
            return false;
        }
    }
    return fstep_sync(store);
}

fstep_status fstep_store_save(const fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *store, fstep_error *error) {
    slots both;
    size_t size;
    FSTEP_TRY(fstep_check_medium(store, true, error));
    FSTEP_TRY(lay_out(store, &both, error));
    FSTEP_TRY(fstep_save(optimizer, contents, NULL, &size, error));
    if (size > both.checkpoint.size) {
        return fstep_fail(error, FSTEP_MEDIUM_FULL, FSTEP_THE_FILE);
    }
    fstep_error found;
    const fstep_status status = find_newest(&both, &found);
    if (status == FSTEP_ACCESS_FAILED || status == FSTEP_INVALID_ARGUMENT) {
        return fstep_fail(error, found.reason, found.subject);
    }
    choose(&both, both.checkpoint.origin == store->origin); /* the other one */
    if (!clear_slot(&both, size)) {
        return fstep_fail(error, FSTEP_WRITE_FAILED, FSTEP_THE_FILE);
    }
    FSTEP_TRY(fstep_save(optimizer, contents, &both.checkpoint, NULL, error));
    if (fstep_verify_checkpoint(&both.checkpoint, &found) != FSTEP_OK) {
        return is_damage(found.reason) ? fstep_fail(error, FSTEP_WRITE_FAILED, FSTEP_THE_FILE)
                                       : fstep_fail(error, found.reason, found.subject);
    }
    return write_seal(&both, FSTEP_MAGIC) ? FSTEP_OK
                                          : fstep_fail(error, FSTEP_WRITE_FAILED, FSTEP_THE_FILE);
}
