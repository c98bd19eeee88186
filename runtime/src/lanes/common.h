/* Operations that read the same in every backend. */

typedef floats __attribute__((aligned(sizeof(float)), may_alias)) unaligned_floats;

FSTEP_INLINE floats load(const float *from) { return *(const unaligned_floats *)from; }

FSTEP_INLINE void store(float *to, floats x) { *(unaligned_floats *)to = x; }

typedef union lanes {
    floats as_floats;
    words as_words;
} lanes;

FSTEP_INLINE words bits_of(floats x) { return (lanes){.as_floats = x}.as_words; }

FSTEP_INLINE floats from_bits(words x) { return (lanes){.as_words = x}.as_floats; }

FSTEP_INLINE void store_first(float *to, floats x) { __builtin_memcpy(to, &x, sizeof *to); }

FSTEP_INLINE words splat(uint32_t x) { return (words){0} + x; }

/* A large step waits for memory, and the hardware alone does not look far enough ahead. */
FSTEP_INLINE void prefetch(const void *address, size_t bytes_ahead) {
    if (LANES > 1) {
        __builtin_prefetch((const void *)((uintptr_t)address + bytes_ahead));
    }
}
