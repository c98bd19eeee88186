/* Every checksum and scan kernel that this CPU has, against the plainest way to do the same. */
#include "../../../runtime/src/checkpoint/format.h"

#include <stdio.h>
#include <string.h>

static uint32_t crc_by_bits(const uint8_t *data, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t bit = 0; bit < 8 * size; ++bit) {
        crc = crc >> 1 ^ ((crc ^ (uint32_t)data[bit / 8] >> bit % 8) & 1 ? 0xEDB88320 : 0);
    }
    return ~crc;
}

static int wrong_crcs(fstep_crc_method method) {
    static uint8_t data[1500];
    for (uint32_t i = 0; i < sizeof data; ++i) {
        data[i] = (uint8_t)(i * i * 2654435761u >> 24);
    }
    int wrong = fstep_crc(method, 0, "123456789", 9) != 0xCBF43926;
    for (size_t size = 0; size < sizeof data - 7; ++size) {
        const uint8_t *start = data + size % 7;
        const size_t head = size / 5, tail = size - head;
        const uint32_t expected = crc_by_bits(start, size);
        const uint32_t first = fstep_crc(method, 0, start, head);
        const uint32_t second = fstep_crc(method, 0, start + head, tail);
        wrong += fstep_crc(method, first, start + head, tail) != expected;
        wrong += (fstep_crc_multiply(first, fstep_crc_shift(tail)) ^ second) != expected;
    }
    return wrong;
}

/* Each telling value, at each place. A bfloat16 is the top half of a float32. */
static int wrong_scans(fstep_crc_method method, fstep_dtype state, size_t width) {
    const uint32_t values[] = {0x7F7FFFFF, 0xFF7FFFFF, 0x7F800000, 0xFF800000, 0xFFFFFFFF, 1 << 16};
    enum {
        COUNT = 75
    };
    int wrong = 0;
    for (size_t v = 0; v < sizeof values / sizeof *values; ++v) {
        float value;
        memcpy(&value, &values[v], sizeof value);
        for (size_t at = 0; at < COUNT; ++at) {
            uint8_t data[4 * COUNT] = {0};
            memcpy(data + at * width, (const uint8_t *)&values[v] + 4 - width, width);
            for (size_t moment = 0; moment < 2; ++moment) {
                const bool sound = __builtin_isfinite(value) && (moment == 0 || value >= 0);
                wrong += fstep_is_sound(method, state, moment, data, COUNT * width) != sound;
            }
        }
    }
    return wrong;
}

int main(void) {
    int wrong = 0;
    for (fstep_crc_method method = 0; method <= fstep_fastest_crc(); ++method) {
        wrong += wrong_crcs(method) + wrong_scans(method, FSTEP_FLOAT32, 4) +
                 wrong_scans(method, FSTEP_BFLOAT16, 2);
    }
    printf("%u kernels, %d wrong\n", fstep_fastest_crc() + 1, wrong);
    return wrong != 0;
}
