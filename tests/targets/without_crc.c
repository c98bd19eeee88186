/* Saves and verifies a checkpoint. With an argument, Linux seems to say that the CPU has no CRC. */
#include "firmstep_media.h"

#include <sys/auxv.h>

static unsigned long hidden;

unsigned long __real_getauxval(unsigned long type);
unsigned long __wrap_getauxval(unsigned long type) {
    return __real_getauxval(type) & ~(type == AT_HWCAP ? hidden : 0);
}

int main(int count, char **arguments) {
    static unsigned char memory[1024], buffer[FSTEP_MIN_BUFFER];
    (void)arguments;
    hidden = count > 1 ? HWCAP_CRC32 : 0;
    fstep_medium medium = fstep_memory_medium(memory, sizeof memory);
    medium.buffer = buffer, medium.buffer_size = sizeof buffer;
    return fstep_save_records(&(fstep_summary){0}, NULL, 0, &medium, NULL, NULL) ||
           fstep_verify_checkpoint(&medium, NULL);
}
