/* Works out which half of a store holds the newest checkpoint. It writes nothing. */
#include "reader.h"
#include "store.h"

bool fstep_lay_out_store(fstep_store *store, const fstep_medium *medium) {
    const size_t page = fstep_unit(medium->write_size);
    const size_t block = medium->erase_size ? medium->erase_size : page;
    const size_t half_bytes = medium->size / 2 / block * block;
    const size_t seal_bytes = (sizeof(fstep_seal) + page - 1) / page * page;
    store->medium = *medium;
    store->halves[0].origin = medium->origin;
    store->halves[1].origin = medium->origin + half_bytes;
    store->halves[0].size = store->halves[1].size = half_bytes - seal_bytes;
    return block % page == 0 && medium->origin % block == 0 && half_bytes > seal_bytes &&
           (!medium->erase || medium->erase_size);
}

void fstep_choose_half(fstep_store *store, bool half) {
    store->medium.origin = store->halves[half].origin;
    store->medium.size = store->halves[half].size;
}

static FSTEP_NOINLINE void read_seal(fstep_store *store, bool half) {
    fstep_choose_half(store, half);
    fstep_finding *found = &store->found[half];
    fstep_seal seal;
    *found = (fstep_finding){.seal = FSTEP_SEAL_GARBLED};
    if (!store->medium.read(store->medium.context, fstep_seal_offset(store), &seal, sizeof seal)) {
        found->seal = FSTEP_SEAL_UNREADABLE;
    } else if (fstep_is_intact(&seal)) {
        found->seal = FSTEP_SEAL_INTACT;
        found->sequence = seal.sequence;
    } else if (seal.magic == 0 || seal.magic == UINT64_MAX) {
        found->seal = FSTEP_SEAL_BLANK;
    }
}

static void verify(fstep_store *store, bool half) {
    fstep_choose_half(store, half);
    store->found[half].fault = (uint16_t)fstep_verify(&store->medium);
}

/* The half with the better seal, or else with the later sequence. Sequences wrap. */
static bool most_trusted(const fstep_finding found[2]) {
    return found[0].seal == found[1].seal ? found[1].sequence - found[0].sequence < 0x80000000u
                                          : found[1].seal > found[0].seal;
}

/* A whole checkpoint without a seal still beats a damaged one with a seal: a seal whose write was
 * cut short may read well at first, and so let a save destroy the other half, and then fade. */
static void look(fstep_store *store) {
    read_seal(store, 0);
    read_seal(store, 1);
    const bool first = most_trusted(store->found);
    verify(store, first);
    const bool first_is_whole = fstep_is_whole(&store->found[first]);
    if (!first_is_whole || store->found[!first].seal != FSTEP_SEAL_INTACT) {
        verify(store, !first);
    }
    store->newest = first_is_whole || !fstep_is_whole(&store->found[!first]) ? first : !first;
}

static bool a_read_failed(const fstep_finding *half) {
    return half->seal == FSTEP_SEAL_UNREADABLE || half->fault == FSTEP_READ_FAILED;
}

/* A failed read may be a bad cell, or a passing fault that hides a good checkpoint, which must be
 * neither skipped nor overwritten. Only a bad cell fails in the same way at a second look. */
bool fstep_survey(fstep_store *store) {
    look(store);
    if (!a_read_failed(&store->found[0]) && !a_read_failed(&store->found[1])) {
        return true;
    }
    const fstep_finding before[2] = {store->found[0], store->found[1]};
    look(store);
    return __builtin_memcmp(before, store->found, sizeof before) == 0;
}

fstep_reason fstep_doubt(const fstep_store *store) {
    const fstep_finding *other = &store->found[!store->newest];
    const bool in_doubt = other->seal == FSTEP_SEAL_INTACT
                              ? !fstep_is_whole(other) /* an older one is not verified */
                              : other->seal == FSTEP_SEAL_GARBLED || fstep_is_whole(other);
    return in_doubt ? FSTEP_MAY_BE_STALE : FSTEP_SOUND;
}
