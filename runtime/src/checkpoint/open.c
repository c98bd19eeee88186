/* Opens a checkpoint for a tool, which may have been given a store, or a dump of a whole chip. */
#include "reader.h"
#include "store.h"

/* Opens a checkpoint only for its size, which stays 0 if its end is not found. */
static FSTEP_NOINLINE fstep_reason measure(const fstep_medium *medium, size_t *size) {
    fstep_reader reader;
    const fstep_reason fault = fstep_open(&reader, medium);
    *size = reader.size;
    return fault;
}

/* ---- Finding a store whose page and block sizes are not known ------------------------------ */

enum {
    LARGEST_DUMP = 128 << 20, /* searching more would make a wrong file slow to refuse */
    MOST_MARKS = 16           /* and so would trying many false starts */
};

/* A mark is a seal, or the start of a checkpoint: the length of its JSON, and these bytes. */
static const char JSON_START[8] = {'{', '"', '_', '_', 'f', 'i', 'r', 'm'};

typedef enum mark {
    NO_MARK,
    SEAL,
    START,
    UNREADABLE
} mark;

static mark mark_at(const uint8_t *bytes) {
    fstep_seal seal;
    __builtin_memcpy(&seal, bytes, sizeof seal);
    if (fstep_is_intact(&seal)) {
        return SEAL;
    }
    return __builtin_memcmp(bytes + 8, JSON_START, sizeof JSON_START) == 0 ? START : NO_MARK;
}

/* Moves `*at` on to the next mark. */
static mark next_mark(const fstep_medium *medium, size_t *at) {
    const uint8_t *buffer = medium->buffer;
    while (medium->size - *at >= sizeof(fstep_seal)) {
        const size_t size = fstep_min(medium->size - *at, medium->buffer_size);
        if (!medium->read(medium->context, medium->origin + *at, medium->buffer, size)) {
            return UNREADABLE;
        }
        for (size_t i = 0; i + sizeof(fstep_seal) <= size; ++i, ++*at) {
            const mark found =
                buffer[i] == 'f' || buffer[i + 8] == '{' ? mark_at(buffer + i) : NO_MARK;
            if (found) {
                return found;
            }
        }
    }
    return NO_MARK;
}

/* Whether a checkpoint starts there. `size` is 0 if the dump ends before it does. */
static bool opens_at(const fstep_medium *medium, size_t at, size_t *size) {
    fstep_medium rest = *medium;
    rest.origin += at;
    rest.size -= at + sizeof(fstep_seal); /* so that there is a seal to read after it */
    const fstep_reason fault = measure(&rest, size);
    return !fault || fault == FSTEP_NEWER_VERSION || fault == FSTEP_TRUNCATED;
}

/* A half is a checkpoint and the next seal, or either alone. The search skips each checkpoint,
 * since a tensor may look like a mark. A store has one or two halves, and at least one seal. */
static fstep_reason find_halves(fstep_store *store, const fstep_medium *medium) {
    size_t at = 0, count = 0, marks = 0;
    bool sealed = false, awaits_seal = false;
    for (mark found; (found = next_mark(medium, &at)) != NO_MARK;) {
        if (found == UNREADABLE) {
            return FSTEP_READ_FAILED;
        }
        size_t size;
        const bool starts = found == START && opens_at(medium, at, &size);
        const bool new_half = starts || (found == SEAL && !awaits_seal);
        if (++marks > MOST_MARKS || (new_half && count == 2)) {
            return FSTEP_NO_CHECKPOINT;
        }
        const size_t end = starts ? at + size : at;
        if (new_half) {
            store->halves[count++].origin = medium->origin + at;
        }
        if (starts || found == SEAL) {
            store->halves[count - 1].size = medium->origin + end - store->halves[count - 1].origin;
            awaits_seal = starts;
            sealed |= !starts;
        }
        at = end > at ? end : at + 1;
    }
    if (count == 1) {
        store->halves[1] = store->halves[0];
    }
    return sealed ? FSTEP_SOUND : FSTEP_NO_CHECKPOINT;
}

/* ---- Opening ------------------------------------------------------------------------------- */

/* Surveys the store on the medium. FSTEP_NO_CHECKPOINT if there is none. */
static fstep_reason find_store(fstep_store *store, const fstep_medium *medium) {
    const bool laid_out = fstep_lay_out_store(store, medium);
    if (!medium->write_size && !medium->erase_size && medium->size <= LARGEST_DUMP) {
        FSTEP_PASS_ON(find_halves(store, medium));
    } else if (!laid_out) {
        return FSTEP_NO_CHECKPOINT;
    }
    if (!fstep_survey(store)) {
        return FSTEP_READ_FAILED;
    }
    return fstep_holds_nothing(store) ? FSTEP_NO_CHECKPOINT : FSTEP_SOUND;
}

/* Tells a store from a plain checkpoint at the origin that has other data after it. */
static bool has_seals(const fstep_store *store) {
    const fstep_finding *found = store->found;
    return store->newest ? found[1].seal != FSTEP_SEAL_BLANK
                         : found[0].seal == FSTEP_SEAL_INTACT || found[1].seal == FSTEP_SEAL_INTACT;
}

/* Narrows `store->medium` to a store's newest checkpoint, or leaves it the whole of `medium`. */
static fstep_status locate(fstep_store *store, const fstep_medium *medium, fstep_error *error) {
    FSTEP_TRY(fstep_check_medium(medium, false, error));
    size_t size;
    const bool opens = measure(medium, &size) == FSTEP_SOUND;
    const bool fills_it = opens && medium->size - size < sizeof(fstep_seal);
    const fstep_reason fault = fills_it ? FSTEP_NO_CHECKPOINT : find_store(store, medium);
    if (fault == FSTEP_READ_FAILED) {
        return fstep_refuse_file(error, fault);
    }
    if (fault || (opens && !has_seals(store))) {
        store->medium = *medium;
        return fstep_fail(error, FSTEP_SOUND, NULL); /* FSTEP_OK, and clears the reason */
    }
    fstep_choose_half(store, store->newest);
    return fstep_fail(error, fstep_doubt(store), FSTEP_THE_STORE); /* FSTEP_OK, with a reason */
}

fstep_status fstep_open_checkpoint(fstep_reader *reader, const fstep_medium *medium,
                                   fstep_error *error) {
    if (!reader) {
        return fstep_fail(error, FSTEP_NULL_ARGUMENT, "reader");
    }
    fstep_store store;
    FSTEP_TRY(locate(&store, medium, error));
    const fstep_reason fault = fstep_open(reader, &store.medium);
    /* The reader goes on with the caller's medium, so its offsets count from that origin. */
    reader->medium = medium;
    reader->in_store = store.medium.size != medium->size;
    reader->start = store.medium.origin - medium->origin;
    reader->manifest.at += reader->start, reader->manifest.end += reader->start;
    reader->data.at += reader->start, reader->data.end += reader->start;
    return fstep_refuse_file(error, fault);
}

fstep_status fstep_verify_checkpoint(const fstep_medium *medium, fstep_error *error) {
    fstep_store store;
    FSTEP_TRY(locate(&store, medium, error));
    return fstep_refuse_file(error, fstep_verify(&store.medium));
}
