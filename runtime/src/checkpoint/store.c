/* Saves an optimizer to a store, and loads it from there. */
#include "store.h"

#include "reader.h"
#include "writer.h"

/* Even a save reads its store, so every medium here must be readable. */
static fstep_status lay_out(fstep_store *store, const fstep_medium *medium, fstep_error *error) {
    FSTEP_TRY(fstep_check_medium(medium, false, error));
    return fstep_lay_out_store(store, medium) ? FSTEP_OK
                                              : fstep_fail(error, FSTEP_BAD_MEDIUM, "erase_size");
}

/* ---- Loading ------------------------------------------------------------------------------- */

fstep_status fstep_store_load(fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *medium, fstep_error *error) {
    fstep_store store;
    FSTEP_TRY(lay_out(&store, medium, error));
    if (!fstep_survey(&store)) {
        return fstep_refuse_file(error, FSTEP_READ_FAILED);
    }
    /* Two unreadable seals may be blank flash, or a dead chip that holds a checkpoint. Calling that
     * empty would make the caller start afresh, so it is reported as a failed read below. */
    const bool dead = store.found[0].seal == FSTEP_SEAL_UNREADABLE &&
                      store.found[1].seal == FSTEP_SEAL_UNREADABLE;
    if (fstep_holds_nothing(&store) && !dead) {
        return fstep_fail(error, FSTEP_NO_CHECKPOINT, FSTEP_THE_STORE);
    }
    FSTEP_TRY(fstep_refuse_file(error, (fstep_reason)store.found[store.newest].fault));
    fstep_choose_half(&store, store.newest);
    FSTEP_TRY(fstep_load(optimizer, contents, &store.medium, error));
    return fstep_fail(error, fstep_doubt(&store), FSTEP_THE_STORE); /* FSTEP_OK, with a reason */
}

/* ---- Saving -------------------------------------------------------------------------------- */

static size_t half_bytes(const fstep_store *store) {
    return store->halves[1].origin - store->halves[0].origin;
}

/* Writes the chosen half's seal, and reads it back. */
static bool write_seal(const fstep_store *store, uint64_t magic) {
    const fstep_medium *half = &store->medium;
    const uint32_t sequence = store->found[store->newest].sequence + 1;
    const fstep_seal wanted = {magic, sequence, ~sequence};
    const size_t offset = fstep_seal_offset(store), size = half_bytes(store) - half->size;
    __builtin_memset(half->buffer, 0xFF, size);
    __builtin_memcpy(half->buffer, &wanted, sizeof wanted);
    return half->write(half->context, offset, half->buffer, size) && fstep_sync(half) &&
           half->read(half->context, offset, half->buffer, sizeof wanted) &&
           __builtin_memcmp(half->buffer, &wanted, sizeof wanted) == 0;
}

/* Erases a half's first `size` bytes and then its seal. In the other order, a power cut could leave
 * a stale checkpoint that looks like one whose seal was about to be written. */
static bool clear_half(fstep_store *store, bool which, size_t size) {
    const fstep_medium *half = &store->medium;
    fstep_choose_half(store, which);
    if (!half->erase) {
        return write_seal(store, 0);
    }
    for (size_t start = 0; start < half_bytes(store); start += half->erase_size) {
        const bool needed = start < size || start + half->erase_size > half->size;
        if (needed && !half->erase(half->context, half->origin + start)) {
            return false;
        }
    }
    return fstep_sync(half);
}

/* Chooses the half that does not hold the newest checkpoint, and clears it. */
static fstep_reason make_room(fstep_store *store, size_t size) {
    if (size > store->halves[0].size) {
        return FSTEP_MEDIUM_FULL;
    }
    /* A dead medium reads like blank flash with ECC. Only its sync can tell them apart. */
    if (!fstep_survey(store) || !fstep_sync(&store->medium)) {
        return FSTEP_READ_FAILED;
    }
    if (store->found[store->newest].fault == FSTEP_BAD_MEDIUM) {
        return FSTEP_BAD_MEDIUM;
    }
    return clear_half(store, !store->newest, size) ? FSTEP_SOUND : FSTEP_WRITE_FAILED;
}

static fstep_reason verify_and_seal(fstep_store *store) {
    const fstep_reason fault = fstep_verify(&store->medium);
    FSTEP_PASS_ON(fstep_is_damage(fault) ? FSTEP_WRITE_FAILED : fault);
    /* A seal that could not be made out may come back, with a later sequence than the new one. */
    const fstep_finding *kept = &store->found[store->newest];
    const bool may_return = kept->seal != FSTEP_SEAL_INTACT && !fstep_is_damage(kept->fault);
    const bool done =
        write_seal(store, FSTEP_MAGIC) && (!may_return || clear_half(store, store->newest, 1));
    return done ? FSTEP_SOUND : FSTEP_WRITE_FAILED;
}

fstep_status fstep_store_save(const fstep_optimizer *optimizer, const fstep_contents *contents,
                              const fstep_medium *medium, fstep_error *error) {
    fstep_store store;
    size_t size;
    FSTEP_TRY(fstep_check_medium(medium, true, error));
    FSTEP_TRY(lay_out(&store, medium, error));
    fstep_target target = {.size = &size, .check_values = true};
    FSTEP_TRY(fstep_save_to(&target, optimizer, contents, error));
    FSTEP_TRY(fstep_refuse_file(error, make_room(&store, size)));
    target.medium = &store.medium;
    FSTEP_TRY(fstep_save_to(&target, optimizer, contents, error));
    return fstep_refuse_file(error, verify_and_seal(&store));
}

/* ---- Resetting ----------------------------------------------------------------------------- */

static bool wipe_half(fstep_store *store, bool which) {
    const fstep_medium *half = &store->medium;
    if (half->erase) {
        return clear_half(store, which, SIZE_MAX);
    }
    fstep_choose_half(store, which);
    const size_t page = fstep_unit(half->write_size), most = half->buffer_size / page * page;
    __builtin_memset(half->buffer, 0xFF, most);
    for (size_t at = 0; at < half_bytes(store); at += most) {
        const size_t size = fstep_min(most, half_bytes(store) - at);
        if (!half->write(half->context, half->origin + at, half->buffer, size)) {
            return false;
        }
    }
    return fstep_sync(half);
}

/* The older half goes first, so that it never comes back. The newer loses its seal before its data,
 * since a seal without a checkpoint would read as damage. */
fstep_status fstep_store_reset(const fstep_medium *medium, fstep_error *error) {
    fstep_store store;
    FSTEP_TRY(fstep_check_medium(medium, true, error));
    FSTEP_TRY(lay_out(&store, medium, error));
    if (!fstep_survey(&store)) {
        return fstep_fail(error, FSTEP_READ_FAILED, FSTEP_THE_STORE);
    }
    const bool done = wipe_half(&store, !store.newest) && clear_half(&store, store.newest, 0) &&
                      wipe_half(&store, store.newest);
    return done ? FSTEP_OK : fstep_fail(error, FSTEP_WRITE_FAILED, FSTEP_THE_STORE);
}
