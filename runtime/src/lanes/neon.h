/* Four lanes, with AArch64 NEON. 32-bit NEON flushes subnormals, so it cannot keep the bits. */
#include "lanes.h"

#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
#define NAME(kernel) fstep_##kernel##_neon
#define TARGET

typedef float32x4_t floats;
typedef uint32x4_t words;
typedef uint32x4_t truths;

FSTEP_INLINE floats square_root(floats x) { return vsqrtq_f32(x); }

FSTEP_INLINE floats clamp(floats x, float limit) {
    const int32x4_t positive = vminq_s32((int32x4_t)x, (int32x4_t)vdupq_n_f32(limit));
    return (floats)vminq_u32((words)positive, (words)vdupq_n_f32(-limit));
}

FSTEP_INLINE words larger(words a, words b) { return (words)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }

FSTEP_INLINE words keep_if_any(words x, words test, uint32_t mask) {
    return x & vtstq_u32(test, vdupq_n_u32(mask));
}

FSTEP_INLINE words lane_numbers(void) { return (words){0, 1, 2, 3}; }

FSTEP_INLINE uint8x8_t load_four(const uint8_t *from) {
    uint32_t four;
    __builtin_memcpy(&four, from, sizeof four);
    return vcreate_u8(four);
}

FSTEP_INLINE words load_bytes(const uint8_t *from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_four(from))));
}

FSTEP_INLINE words load_halves(const uint8_t *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }

FSTEP_INLINE floats spread(float x) { return vdupq_n_f32(x); }

FSTEP_INLINE floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

FSTEP_INLINE truths less(floats a, floats b) { return vcltq_f32(a, b); }

FSTEP_INLINE truths at_most(floats a, floats b) { return vcleq_f32(a, b); }

FSTEP_INLINE truths equal(floats a, floats b) { return vceqq_f32(a, b); }

FSTEP_INLINE floats choose(truths which, floats yes, floats no) {
    return vbslq_f32(which, yes, no);
}

FSTEP_INLINE floats capped(floats x, float limit) { return vminq_f32(spread(limit), x); }

FSTEP_INLINE floats from_integers(words x) { return vcvtq_f32_s32((int32x4_t)x); }

FSTEP_INLINE floats load_some(const float *from, size_t count) {
    if (count == LANES) {
        return vld1q_f32(from);
    }
    return (floats){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

FSTEP_INLINE void store_some(float *to, floats x, size_t count) {
    if (count == LANES) {
        vst1q_f32(to, x);
        return;
    }
    to[0] = x[0];
    if (count > 1) {
        to[1] = x[1];
    }
    if (count > 2) {
        to[2] = x[2];
    }
}

FSTEP_INLINE floats exchange(floats x, unsigned distance) {
    return distance == 2 ? vextq_f32(x, x, 2) : vrev64q_f32(x);
}

FSTEP_INLINE void transpose(floats x[LANES]) {
    const floats a = vzip1q_f32(x[0], x[2]), b = vzip2q_f32(x[0], x[2]);
    const floats c = vzip1q_f32(x[1], x[3]), d = vzip2q_f32(x[1], x[3]);
    x[0] = vzip1q_f32(a, c);
    x[1] = vzip2q_f32(a, c);
    x[2] = vzip1q_f32(b, d);
    x[3] = vzip2q_f32(b, d);
}

#include "common.h"
