#include "arena.h"

fstep_arena fstep_arena_over(void *buffer, size_t size) {
    fstep_arena arena = {.buffer = buffer, .size = size, .used = FSTEP_ARENA_PADDING};
    if (size > FSTEP_ARENA_PADDING) {
        const size_t usable = size - FSTEP_ARENA_PADDING;
        arena.free.low = arena.buffer + (-(uintptr_t)buffer & (FSTEP_LINE - 1));
        arena.free.high = arena.free.low + (usable - usable % FSTEP_RECORD_ALIGN);
    }
    return arena;
}

fstep_status fstep_arena_check(const fstep_arena *arena, size_t bytes, fstep_error *error) {
    const size_t required = fstep_add(arena->used, bytes);
    if (required == SIZE_MAX) {
        return fstep_fail(error, FSTEP_SIZE_OVERFLOW, "the arena");
    }
    if (required <= arena->size) {
        return FSTEP_OK;
    }
    const fstep_status status = fstep_fail(error, FSTEP_ARENA_TOO_SMALL, "the arena");
    if (error) {
        error->required = required;
        error->available = arena->size;
    }
    return status;
}

void *fstep_arena_take_moments(fstep_arena *arena, size_t bytes) {
    arena->used += bytes;
    arena->free.low += bytes;
    return arena->free.low - bytes;
}

void *fstep_arena_take_record(fstep_arena *arena, size_t bytes) {
    arena->used += bytes;
    arena->free.high -= bytes;
    return arena->free.high;
}

void fstep_arena_rollback(fstep_arena *arena, fstep_mark mark) {
    const size_t records = (size_t)(mark.high - arena->free.high);
    __builtin_memset(arena->free.high, 0, records); /* leave no trace of a refused call */
    arena->used -= records + (size_t)(arena->free.low - mark.low);
    arena->free = mark;
}
