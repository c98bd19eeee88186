#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "firmstep_media.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define SMALL_READ 2048
#define LARGEST_TRANSFER ((size_t)1 << 30) /* macOS refuses one of 2^31 bytes */
#define WRITE_BEHIND ((size_t)4 << 20)

static size_t capped(size_t size) { return size < LARGEST_TRANSFER ? size : LARGEST_TRANSFER; }

/* Adds what one read or write moved to `done`. False if it failed, and not just by a signal. */
static bool advance(ssize_t result, size_t *done) {
    if (result == 0) {
        errno = EIO; /* the file has shrunk */
    }
    *done += result > 0 ? (size_t)result : 0;
    return result > 0 || errno == EINTR;
}

static bool holds(const struct fstep_file_window *window, size_t offset, size_t size) {
    return offset >= window->offset && offset + size <= window->offset + window->size;
}

/* False if no window can hold the bytes. A plain read then fetches them, or gives the cause. */
static bool read_by_window(fstep_file *file, size_t offset, void *data, size_t size) {
    file->latest ^= !holds(&file->windows[file->latest], offset, size);
    struct fstep_file_window *window = &file->windows[file->latest];
    if (!holds(window, offset, size)) {
        const ssize_t got =
            pread(file->descriptor, window->bytes, sizeof window->bytes, (off_t)offset);
        window->offset = offset;
        window->size = got > 0 ? (size_t)got : 0;
    }
    if (!holds(window, offset, size)) {
        return false;
    }
    memcpy(data, window->bytes + (offset - window->offset), size);
    return true;
}

static bool read_file(void *context, size_t offset, void *data, size_t size) {
    fstep_file *file = context;
    size_t done = 0;
    if (size <= SMALL_READ && !__atomic_test_and_set(&file->busy, __ATOMIC_ACQUIRE)) {
        done = read_by_window(file, offset, data, size) ? size : 0;
        __atomic_clear(&file->busy, __ATOMIC_RELEASE);
    }
    while (done < size) {
        const off_t at = (off_t)(offset + done);
        if (!advance(pread(file->descriptor, (char *)data + done, capped(size - done), at),
                     &done)) {
            return false;
        }
    }
    return true;
}

static bool write_file(void *context, size_t offset, const void *data, size_t size) {
    fstep_file *owner = context;
    owner->windows[0].size = owner->windows[1].size = 0;
    const int file = owner->descriptor;
    const char *bytes = data;
    for (size_t done = 0; done < size;) {
        const off_t at = (off_t)(offset + done);
        if (!advance(pwrite(file, bytes + done, capped(size - done), at), &done)) {
            return false;
        }
    }
#ifdef SYNC_FILE_RANGE_WRITE
    /* The disk starts now, which leaves little for the sync. */
    const size_t from = offset - offset % WRITE_BEHIND, passed = offset + size - from;
    if (passed >= WRITE_BEHIND) {
        sync_file_range(file, (off_t)from, (off_t)(passed - passed % WRITE_BEHIND),
                        SYNC_FILE_RANGE_WRITE);
    }
#endif
    return true;
}

/* The file system has no such call, and so nothing more can be done. */
static bool is_unsupported(int cause) {
    return cause == EINVAL || cause == ENOSYS || cause == ENOTTY || cause == ENOTSUP;
}

static bool sync_file(void *context) {
    const int file = ((fstep_file *)context)->descriptor;
#ifdef F_FULLFSYNC /* on macOS, fsync leaves the data in the drive's cache */
    if (fcntl(file, F_FULLFSYNC) != -1) {
        return true;
    }
    if (!is_unsupported(errno)) {
        return false;
    }
#endif
    return fsync(file) == 0 || is_unsupported(errno);
}

fstep_medium fstep_file_medium(fstep_file *file, size_t size) {
    return (fstep_medium){.context = file,
                          .read = read_file,
                          .write = write_file,
                          .sync = sync_file,
                          .size = size,
                          .concurrent_reads = true,
                          .direct_writes = true};
}

static bool read_memory(void *context, size_t offset, void *data, size_t size) {
    memcpy(data, (const char *)context + offset, size);
    return true;
}

static bool write_memory(void *context, size_t offset, const void *data, size_t size) {
    memcpy((char *)context + offset, data, size);
    return true;
}

fstep_medium fstep_memory_medium(void *memory, size_t size) {
    return (fstep_medium){.context = memory,
                          .read = read_memory,
                          .write = write_memory,
                          .size = size,
                          .concurrent_reads = true,
                          .direct_writes = true};
}
