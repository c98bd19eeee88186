/* zlib's CRC-32. */
#ifndef FSTEP_CRC_H
#define FSTEP_CRC_H

#include "base.h"

/* Every method up to the fastest one runs on this CPU, and gives the same result. */
typedef enum fstep_crc_method {
    FSTEP_CRC_BY_TABLE,
    FSTEP_CRC_NARROW, /* PCLMULQDQ, or Arm's CRC32X */
    FSTEP_CRC_AVX512  /* with VPCLMULQDQ */
} fstep_crc_method;

/* Asks the CPU, which takes microseconds in a virtual machine: keep the answer for a whole job. */
fstep_crc_method fstep_fastest_crc(void);

/* `crc` is 0 at first, and after that the CRC of all that came before `data`. */
uint32_t fstep_crc(fstep_crc_method method, uint32_t crc, const void *data, size_t size);

/* The CRC of A and then B is multiply(CRC of A, shift(size of B)) ^ CRC of B. */
uint32_t fstep_crc_multiply(uint32_t a, uint32_t b);
uint32_t fstep_crc_shift(size_t size);

#endif
