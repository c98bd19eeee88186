#include "arena.h"

void fstep_arena_init(fstep_arena *arena, void *buffer, size_t size) {
    arena->buffer = buffer;
    arena->size = size;
    arena->capacity = FSTEP_ARENA_PADDING;
    if (size > FSTEP_ARENA_PADDING) {
        const size_t usable =
            (size - FSTEP_ARENA_PADDING) / FSTEP_RECORD_ALIGN * FSTEP_RECORD_ALIGN;
        arena->capacity += usable;
        arena->low = arena->buffer + (-(uintptr_t)buffer & (FSTEP_LINE - 1));
        arena->high = arena->low + usable;
    }
}

fstep_status fstep_check_room(size_t required, size_t available, fstep_error *error) {
    if (required == SIZE_MAX) {
        return fstep_fail(error, FSTEP_SIZE_OVERFLOW, "the arena");
    }
    if (required <= available) {
        return FSTEP_OK;
    }
    const fstep_status status = fstep_fail(error, FSTEP_ARENA_TOO_SMALL, "the arena");
    if (error) {
        error->required = required;
        error->available = available;
    }
    return status;
}

fstep_status fstep_arena_check(const fstep_arena *arena, size_t bytes, fstep_error *error) {
    return fstep_check_room(fstep_add(fstep_arena_used(arena), bytes), arena->size, error);
}

void *fstep_arena_take_record(fstep_arena *arena, size_t bytes) {
    arena->high -= bytes;
    return __builtin_memset(arena->high, 0, bytes);
}
