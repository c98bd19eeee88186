/* Shortens a message to four vectors that have the same CRC, and leaves those to NARROWER.
 *
 * Moving 128 bits on by D bits multiplies their halves by x^(D + 32) and x^(D - 32), modulo the
 * polynomial. POWERS holds the two, bit-reversed, for D of four vectors. */
TARGET static uint32_t FOLD(uint32_t crc, const uint8_t *data, size_t size) {
    VECTOR sums[4];
    if (size >= 2 * sizeof sums) {
        __builtin_memcpy(sums, data, sizeof sums);
        sums[0] ^= (VECTOR){crc};
        for (data += sizeof sums, size -= sizeof sums; size >= sizeof sums; size -= sizeof sums) {
#pragma GCC unroll 4
            for (size_t i = 0; i < 4; ++i, data += sizeof(VECTOR)) {
                VECTOR next;
                __builtin_memcpy(&next, data, sizeof next);
                sums[i] = next ^ MULTIPLY(sums[i], POWERS, 0x00) ^ MULTIPLY(sums[i], POWERS, 0x11);
            }
        }
        const VECTOR folded[4] = {sums[0], sums[1], sums[2], sums[3]};
        crc = NARROWER(0, (const uint8_t *)folded, sizeof folded);
    }
    return NARROWER(crc, data, size);
}

#undef FOLD
#undef NARROWER
#undef TARGET
#undef VECTOR
#undef MULTIPLY
#undef POWERS
