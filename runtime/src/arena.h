/* A two-ended bump allocator over the caller's buffer.
 *
 *   | pad | moments ->          free          <- records | pad |
 *
 * Each end has one granule, so the space that a set of blocks takes does not depend on their
 * order. The worst-case padding is always charged, so it does not depend on the address either. */
#ifndef FSTEP_ARENA_H
#define FSTEP_ARENA_H

#include "base.h"

#define FSTEP_RECORD_ALIGN 8
#define FSTEP_ARENA_PADDING (FSTEP_LINE - 1)

typedef struct fstep_arena {
    unsigned char *buffer;
    size_t size;
    fstep_mark free;
    size_t used;
} fstep_arena;

fstep_arena fstep_arena_over(void *buffer, size_t size);

/* The only way to fail: check the sum first, then take its parts. */
fstep_status fstep_arena_check(const fstep_arena *arena, size_t bytes, fstep_error *error);
void *fstep_arena_take_moments(fstep_arena *arena, size_t bytes); /* a multiple of FSTEP_LINE */
void *fstep_arena_take_record(fstep_arena *arena, size_t bytes);  /* of FSTEP_RECORD_ALIGN */

/* Releases all that was taken since `arena->free` was `mark`. */
void fstep_arena_rollback(fstep_arena *arena, fstep_mark mark);

#endif
