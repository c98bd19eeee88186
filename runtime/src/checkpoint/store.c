/* Two checkpoints on raw flash, of which a save overwrites the older.
 *
 *   | checkpoint ...      seal | checkpoint ...      seal |
 *
 * A seal holds a sequence number. It is erased first and written last, after the checkpoint has
 * been read back, so a slot counts only once it is whole. */
#include "reader.h"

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
    both->store = store;
    both->slot_bytes = store->size / 2 / block * block;
    both->seal_bytes = (sizeof(seal) + page - 1) / page * page;
    both->checkpoint = *store;
    both->sequence = 0;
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

static bool read_seal(const slots *both, void *to) {
    return both->store->read(both->store->context, seal_offset(both), to, sizeof(seal));
}

static bool is_damage(fstep_reason reason) {
    return reason >= FSTEP_NOT_A_CHECKPOINT && reason <= FSTEP_MALFORMED;
}

/* Chooses the newest slot that verifies. A read that fails is not damage: the newer checkpoint may
 * be fine, so it must be neither passed over nor overwritten. */
static fstep_reason find_newest(slots *both) {
    seal seals[2];
    for (size_t slot = 0; slot < 2; ++slot) {
        choose(both, slot);
        if (!read_seal(both, &seals[slot])) {
            return FSTEP_READ_FAILED;
        }
    }
    fstep_reason fault = FSTEP_NO_CHECKPOINT;
    size_t slot = seals[1].sequence - seals[0].sequence < 0x80000000u; /* sequences wrap */
    for (int tried = 0; tried < 2; ++tried, slot = !slot) {
        if (seals[slot].magic == FSTEP_MAGIC && seals[slot].sequence == ~seals[slot].complement) {
            choose(both, slot);
            both->sequence = seals[slot].sequence;
            fault = fstep_verify(&both->checkpoint);
            if (!is_damage(fault)) {
                break;
            }
        }
    }
    return fault;
}

fstep_status fstep_store_load(fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *store, fstep_error *error) {
    slots both;
    FSTEP_TRY(lay_out(store, &both, error));
    const fstep_reason fault = find_newest(&both);
    if (fault == FSTEP_NO_CHECKPOINT) {
        return fstep_fail(error, fault, "the store");
    }
    FSTEP_TRY(fstep_refuse_file(error, fault));
    return fstep_load(optimizer, contents, &both.checkpoint, error);
}

/* Writes the chosen slot's seal, and reads it back. */
static bool write_seal(const slots *both, uint64_t magic) {
    const fstep_medium *store = both->store;
    const seal wanted = {magic, both->sequence + 1, ~(both->sequence + 1)};
    __builtin_memset(store->buffer, 0xFF, both->seal_bytes);
    __builtin_memcpy(store->buffer, &wanted, sizeof wanted);
    return store->write(store->context, seal_offset(both), store->buffer, both->seal_bytes) &&
           fstep_sync(store) && read_seal(both, store->buffer) &&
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

/* Chooses the slot that does not hold the newest checkpoint, and clears it. */
static fstep_reason make_room(slots *both, size_t size) {
    if (size > both->checkpoint.size) {
        return FSTEP_MEDIUM_FULL;
    }
    const fstep_reason fault = find_newest(both);
    if (fault == FSTEP_READ_FAILED || fault == FSTEP_BAD_MEDIUM) {
        return fault;
    }
    choose(both, both->checkpoint.origin == both->store->origin);
    return clear_slot(both, size) ? FSTEP_SOUND : FSTEP_WRITE_FAILED;
}

static fstep_reason verify_and_seal(const slots *both) {
    const fstep_reason fault = fstep_verify(&both->checkpoint);
    FSTEP_PASS_ON(is_damage(fault) ? FSTEP_WRITE_FAILED : fault);
    return write_seal(both, FSTEP_MAGIC) ? FSTEP_SOUND : FSTEP_WRITE_FAILED;
}

fstep_status fstep_store_save(const fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *store, fstep_error *error) {
    slots both;
    size_t size;
    FSTEP_TRY(fstep_check_medium(store, true, error));
    FSTEP_TRY(lay_out(store, &both, error));
    FSTEP_TRY(fstep_save(optimizer, contents, NULL, &size, error));
    FSTEP_TRY(fstep_refuse_file(error, make_room(&both, size)));
    FSTEP_TRY(fstep_save(optimizer, contents, &both.checkpoint, NULL, error));
    return fstep_refuse_file(error, verify_and_seal(&both));
}
