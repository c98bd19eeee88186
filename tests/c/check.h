/* The core's own tests: one program, portable to a microcontroller. It needs printf, the functions
 * of <string.h> and about 110 KiB of RAM. Build every .c file here with those in runtime/src. */
#ifndef CHECK_H
#define CHECK_H

#include "firmstep.h"

#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NOT_A_NUMBER __builtin_nanf("")
#define INFINITE __builtin_inff()

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == FSTEP_OK)

/* `call` passes `error` on. With and without it, the call must fail and leave `world` as it was. */
#define REFUSED(call, why)                                                                         \
    for (int attempt = 0; attempt < 2; ++attempt) {                                                \
        fstep_error *const error = attempt ? &last_error : NULL;                                   \
        remember_world();                                                                          \
        CHECK((call) == (fstep_status)((why) >> 8) && (!error || error->reason == (why)));         \
        CHECK(world_is_unchanged());                                                               \
    }

void check(bool passed, const char *text, const char *file, int line);
extern fstep_error last_error;

/* All the memory that a small optimizer touches. */
enum {
    A = 6, /* "a" is 2 x 3 */
    B = 37 /* "b" has whole vectors and a tail */
};
typedef struct small_world {
    unsigned char arena[2048];
    float a[A], b[B], spare[B], da[A], db[B];
} small_world;

extern small_world world;
extern const fstep_tensor parameters[2], gradients[2];
extern unsigned char large_arena[56 * 1024];

/* Zeroes the arena, and sets every weight and gradient to one. */
void reset_world(void);
void remember_world(void);
bool world_is_unchanged(void);

/* A group of both parameters, with a rate of 0.1 and no decay. */
fstep_group_spec usual_group(const fstep_algorithm *algorithm);
/* In a world that is reset, and in the first `size` bytes of its arena. */
fstep_optimizer *create_sized(fstep_config config, fstep_group_spec group, size_t size);
fstep_optimizer *create_adamw(void);
fstep_tensor vector(const char *name, float *data, const size_t *length);

bool all_near(const float *values, size_t count, float expected);
bool has_subject(const char *subject);
uint32_t next_random(uint32_t *seed);

void test_arena(void);
void test_refusals(void);
void test_steps(void);
void test_index(void);
void test_copy(void);
void test_checkpoint(void);
void test_digest(void);

#endif
