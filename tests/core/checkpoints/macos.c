/* The file medium, over system calls that behave as macOS's manuals say. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

static size_t moved;
static int full_syncs, plain_syncs, full_sync_error;

/* Touches no memory, so that a transfer may be of any size. */
static ssize_t transfer(int file, const void *data, size_t size, off_t offset) {
    (void)file, (void)data;
    if (size > INT_MAX || (size_t)offset != moved) {
        errno = EINVAL;
        return -1;
    }
    moved += size;
    return (ssize_t)size;
}

#define F_FULLFSYNC 51
#define pread transfer
#define pwrite transfer
#define fcntl(file, command) ((errno = full_sync_error) ? -1 : (full_syncs += command == 51, 0))
#define fsync(file) ((void)file, ++plain_syncs, 0)
#undef SYNC_FILE_RANGE_WRITE
#include "../../../runtime/host/media.c"

int main(void) {
    static fstep_file file;
    const size_t size = (size_t)5 << 30;
    const fstep_medium medium = fstep_file_medium(&file, size);
    const bool was_read = medium.read(&file, 0, &file, size) && moved == size;
    moved = 0;
    const bool was_written = medium.write(&file, 0, &file, size) && moved == size;
    printf("read %d, written %d\n", was_read, was_written);

    const int errors[] = {0, ENOTSUP, EIO};
    for (size_t i = 0; i < 3; ++i) {
        full_syncs = plain_syncs = 0, full_sync_error = errors[i];
        const bool synced = !medium.sync || medium.sync(&file);
        printf("synced %d: %d full, %d plain\n", synced, full_syncs, plain_syncs);
    }
    return 0;
}
