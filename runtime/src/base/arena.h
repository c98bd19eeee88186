/* A two-ended bump allocator over the caller's buffer.
 *
 *   | pad | moments ->          free          <- records | pad |
 *
 * All blocks at one end have the same alignment, so the space that they take does not depend on
 * their order. The worst-case padding is always charged, so it does not depend on the address. */
#ifndef FSTEP_ARENA_H
#define FSTEP_ARENA_H

#include "base.h"

#define FSTEP_RECORD_ALIGN 8
#define FSTEP_ARENA_PADDING (FSTEP_LINE - 1)

typedef struct fstep_arena {
    unsigned char *buffer;
    size_t size;
    size_t capacity;           /* the bytes that count as used when the arena is full */
    unsigned char *low, *high; /* the free space; setting them back releases what was taken */
} fstep_arena;

/* `arena` starts out zeroed. */
void fstep_arena_init(fstep_arena *arena, void *buffer, size_t size);

static inline size_t fstep_arena_used(const fstep_arena *arena) {
    return arena->capacity - (size_t)((uintptr_t)arena->high - (uintptr_t)arena->low);
}

/* Fails, with both sizes, if an arena needs more than it has. */
fstep_status fstep_check_room(size_t required, size_t available, fstep_error *error);

/* Taking cannot fail, so check the total with this first. */
fstep_status fstep_arena_check(const fstep_arena *arena, size_t bytes, fstep_error *error);

/* `bytes` is a multiple of FSTEP_LINE. The memory is left as it is. */
static inline void *fstep_arena_take_moments(fstep_arena *arena, size_t bytes) {
    arena->low += bytes;
    return arena->low - bytes;
}

/* `bytes` is a multiple of FSTEP_RECORD_ALIGN. The memory is zeroed. */
void *fstep_arena_take_record(fstep_arena *arena, size_t bytes);

#endif
