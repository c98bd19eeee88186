/* Memory for a program's regions that ends at a page which cannot be touched. AddressSanitizer does
 * not see AVX2's masked loads, and a long stride would jump the small gaps that its malloc leaves.
 * Include it before exercise.h. */
#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <sys/mman.h>

#define ALLOCATE fenced_allocate
#define RELEASE fenced_release

enum {
    ROOMS = 48,
    ROOM_BYTES = 16 << 20,
    FENCE_BYTES = 256 << 20
};

static struct room {
    char *end, *used; /* all before `used` is poisoned; it is NULL while the room is free */
} rooms[ROOMS];

static void *fenced_allocate(size_t size, size_t alignment) {
    struct room *room = rooms;
    while (room->used) {
        ++room;
    }
    if (!room->end) {
        char *start =
            mmap(NULL, ROOM_BYTES + 2 * FENCE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
        mprotect(start += FENCE_BYTES, ROOM_BYTES, PROT_READ | PROT_WRITE);
        ASAN_POISON_MEMORY_REGION(start, ROOM_BYTES);
        room->end = start + ROOM_BYTES;
    }
    room->used = (char *)((uintptr_t)(room->end - size) & -alignment);
    ASAN_UNPOISON_MEMORY_REGION(room->used, size);
    return room->used;
}

static void fenced_release(void *memory) {
    for (struct room *room = rooms; memory && room != rooms + ROOMS; ++room) {
        if (room->used == memory) {
            ASAN_POISON_MEMORY_REGION(memory, (size_t)(room->end - room->used));
            room->used = NULL;
        }
    }
}
