/* Reads its input as a sequence of calls, good and bad, and makes them once on the scalar backend
 * and once on the fastest. A refused call must change no byte, a step must write to nothing but its
 * parameters and the arena, AdamW's moments must stay finite, and both runs must agree. */
#include "firmstep.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PICK(array) (array)[take() % (sizeof(array) / sizeof *(array))]

enum {
    CELLS = 1024,
    LARGEST_ARENA = 8192,
    MOST = 3, /* tensors in a call */
    SELDOM = 250
};

typedef struct batch {
    fstep_tensor tensors[MOST];
    size_t count, sizes[MOST][FSTEP_MAX_RANK + 1];
    ptrdiff_t strides[MOST][FSTEP_MAX_RANK + 1];
} batch;

static const uint8_t *input, *input_end;
static float cells[CELLS], cells_before[CELLS]; /* every tensor lives here */
static unsigned char *arena, arena_before[LARGEST_ARENA];
static size_t arena_size;
static fstep_optimizer *optimizer;
static fstep_error error;
static fstep_mark mark;
static bool pending;

static size_t take(void) { return input < input_end ? *input++ : 0; }

static double take_number(void) {
    static const double odd[] = {0,           1,   -1,   1e-50, 1.2e-38, 1e-8,
                                 1 - 0x1p-24, 1e9, 1e19, 3e38,  NAN,     INFINITY};
    const size_t byte = take();
    return byte < 200 ? (double)byte / 200 : PICK(odd);
}

static fstep_hyper take_hyper(const fstep_algorithm *algorithm) {
    fstep_hyper h = fstep_default_hyper(algorithm);
    double *numbers[] = {&h.lr,  &h.weight_decay, &h.beta1,    &h.beta2,
                         &h.eps, &h.momentum,     &h.dampening};
    for (size_t i = 0, changed = take(); i < 7; ++i) {
        *numbers[i] = changed >> i & 1 ? take_number() : *numbers[i];
    }
    const size_t flags = take();
    h.amsgrad = flags & 1, h.nesterov = flags & 2, h.maximize = flags & 4;
    h.correct_bias = flags & 8;
    h.variant = (fstep_variant)((flags >> 4 & 7) / 3);
    if (flags & 128) {
        h.schedule.kind = (fstep_schedule_kind)(take() % 5);
        h.schedule.warmup_steps = take() % 8;
        h.schedule.total_steps = take();
    }
    return h;
}

static fstep_slot *take_slot(void) {
    fstep_slot *slot = NULL;
    for (size_t hops = 1 + take() % 8; optimizer && hops--;) {
        slot = fstep_next_slot(optimizer, slot);
    }
    return slot;
}

static fstep_group *take_group(void) {
    fstep_group *group = NULL;
    for (size_t hops = take() % 4; optimizer && hops--;) {
        group = fstep_next_group(optimizer, group);
    }
    return group;
}

/* The name and shape of a parameter, or new ones. */
static void take_shape(fstep_tensor *tensor, size_t *sizes) {
    static const char *const names[] = {"a", "b", "c", "d", "e", "f", "ab", "\xff", "", NULL};
    const fstep_slot *slot = take() % 4 ? take_slot() : NULL;
    fstep_slot_info info;
    if (slot) {
        fstep_inspect_slot(optimizer, slot, &info);
    }
    *tensor = (fstep_tensor){.name = slot ? info.name : PICK(names), .sizes = sizes};
    tensor->rank = slot ? info.rank : take() % (FSTEP_MAX_RANK + 2);
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        sizes[axis] = slot ? info.sizes[axis] : take() % (tensor->rank == 1 ? 256 : 6);
    }
    tensor->dtype = take() > SELDOM ? FSTEP_FLOAT16 : FSTEP_FLOAT32;
}

/* The core cannot know where memory ends, so a tensor that does not fit gets a null pointer. */
static void take_memory(fstep_tensor *tensor, ptrdiff_t *strides) {
    static const ptrdiff_t factors[] = {1, 1, 1, 1, 1, -1, 2, 0};
    const size_t rotation = take();
    ptrdiff_t dense = sizeof(float), below = 0, span = sizeof(float);
    for (size_t at = tensor->rank; at--;) {
        const size_t axis = (at + rotation) % tensor->rank;
        const ptrdiff_t size = (ptrdiff_t)tensor->sizes[axis];
        strides[axis] = dense * (rotation > 127 ? PICK(factors) : 1);
        const ptrdiff_t reach = size ? strides[axis] * (size - 1) : 0;
        below += reach < 0 ? -reach : 0;
        span += labs(reach);
        dense *= size;
    }
    tensor->strides = rotation ? strides : NULL;
    const ptrdiff_t offset = 16 * (ptrdiff_t)take() + (take() > SELDOM ? 1 : 0);
    const bool in_arena = take() > SELDOM;
    if (offset + span <= (ptrdiff_t)(in_arena ? arena_size : sizeof cells)) {
        tensor->data = (in_arena ? (char *)arena : (char *)cells) + offset + below;
    }
}

static const batch *take_batch(batch *b) {
    b->count = take() % (MOST + 1);
    for (size_t i = 0; i < b->count; ++i) {
        take_shape(&b->tensors[i], b->sizes[i]);
        take_memory(&b->tensors[i], b->strides[i]);
    }
    return b;
}

static fstep_status call_something(const fstep_algorithm *algorithm) {
    static batch prepared; /* which must outlive the call */
    batch b;
    fstep_status status = FSTEP_OK;
    switch (take() % 14) {
    case 0: {
        fstep_group_spec spec = {.hyper = take_hyper(algorithm), .tensors = b.tensors};
        spec.count = take_batch(&b)->count;
        spec.join = take_group();
        return fstep_add_groups(optimizer, &spec, 1, &error);
    }
    case 1:
        return fstep_step(optimizer, b.tensors, take_batch(&b)->count, NULL, &error);
    case 2: {
        const batch *given = take_batch(pending ? &b : &prepared);
        status = fstep_prepare(optimizer, given->tensors, given->count, NULL, &error);
        pending |= status == FSTEP_OK;
        return status;
    }
    case 3: {
        const float factor = (float)take_number();
        status = (take() % 2 ? fstep_commit : fstep_commit_part)(optimizer, factor, &error);
        pending &= status != FSTEP_OK;
        return status;
    }
    case 4:
        fstep_abort(optimizer);
        pending = false;
        return FSTEP_OK;
    case 5: {
        const fstep_hyper hyper = take_hyper(algorithm);
        fstep_progress progress = {.step = take() - 2};
        progress.lr = take_number();
        fstep_group *group = take_group();
        return fstep_set_group(optimizer, group, &hyper, take() % 2 ? &progress : NULL, &error);
    }
    case 6:
        return fstep_move_parameter(optimizer, take_batch(&b)->count ? b.tensors : NULL, &error);
    case 7:
        take_batch(&b);
        return (take() % 2 ? fstep_check_gradients : fstep_allocate_state_for)(optimizer, b.tensors,
                                                                               b.count, &error);
    case 8:
        return take() % 2 ? fstep_allocate_state(optimizer, &error)
                          : fstep_set_max_grad_norm(optimizer, take_number(), &error);
    case 9: {
        fstep_slot *slot = take_slot();
        const size_t step = take();
        return fstep_set_slot_history(optimizer, slot, step - 2, step % 2, &error);
    }
    case 10:
        return fstep_reserve_sums(optimizer, take(), &(float *){NULL}, &error);
    case 11:
        mark = optimizer ? fstep_get_mark(optimizer) : mark;
        return FSTEP_OK;
    case 12:
        return fstep_rewind(optimizer, mark, &error);
    default: { /* the caller writes a gradient, but never one that is prepared */
        const size_t at = 4 * take();
        const float value = (float)take_number();
        cells[at] = cells_before[at] = pending ? cells[at] : value;
        return FSTEP_OK;
    }
    }
}

static void check_after_success(void) {
    const fstep_config *config = fstep_get_config(optimizer);
    assert(fstep_used_bytes(optimizer) <= arena_size);
    for (fstep_slot *slot = NULL; (slot = fstep_next_slot(optimizer, slot));) {
        fstep_slot_info info;
        fstep_inspect_slot(optimizer, slot, &info);
        assert(fstep_find_slot(optimizer, info.name) == slot);
        const unsigned char *state = info.moments[0];
        assert(pending || !state ||
               state + info.moment_count * info.moment_bytes <= fstep_get_mark(optimizer).low);
        if (info.count && (uintptr_t)info.data - (uintptr_t)cells < sizeof cells) {
            memcpy(cells_before + (info.data - cells), info.data, info.count * sizeof(float));
        }
        for (size_t m = 0; config->algorithm != fstep_sgd() && m < info.moment_count; ++m) {
            static float values[LARGEST_ARENA];
            fstep_decode_moment(config->state, config->backend, m, info.moments[m], info.count,
                                values);
            for (size_t i = 0; i < info.count; ++i) {
                assert(values[i] == 0 || isnormal(values[i]));
            }
        }
    }
}

static void play(const uint8_t *data, size_t size, fstep_backend backend) {
    input = data, input_end = data + size;
    const fstep_codec *codecs[] = {NULL, fstep_bfloat16_state(), fstep_int8_state()};
    const size_t choices = take(), offset = take() % 64;
    const fstep_algorithm *adaptive = choices & 4 ? fstep_adam() : fstep_adamw();
    const fstep_config config = {choices & 1 ? fstep_sgd() : adaptive, PICK(codecs), 0, backend,
                                 choices & 2};
    arena_size = LARGEST_ARENA - 32 * take() - choices / 8;
    unsigned char *block = calloc(1, offset + arena_size); /* the sanitizer guards its end */
    arena = block + offset;
    for (size_t i = 0; i < CELLS; ++i) {
        cells[i] = (float)(i * 37 % 101) / 50 - 1;
    }
    optimizer = NULL; /* the calls must also refuse that */
    pending = false;
    mark = (fstep_mark){NULL, NULL};
    fstep_create(&config, NULL, 0, arena, arena_size, &optimizer, NULL);
    while (input < input_end) {
        memcpy(arena_before, arena, arena_size);
        memcpy(cells_before, cells, sizeof cells);
        const fstep_status status = call_something(config.algorithm);
        if (status != FSTEP_OK) {
            assert(status == (fstep_status)(error.reason >> 8));
            assert(!error.subject || strlen(error.subject) <= FSTEP_MAX_NAME);
            assert(memcmp(arena_before, arena, arena_size) == 0);
        } else if (optimizer) {
            check_after_success();
        }
        assert(memcmp(cells_before, cells, sizeof cells) == 0);
    }
    free(block);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static float scalar[CELLS];
    play(data, size, FSTEP_SCALAR);
    memcpy(scalar, cells, sizeof cells);
    play(data, size, FSTEP_FASTEST);
    for (size_t i = 0; i < CELLS; ++i) {
        assert(scalar[i] == cells[i] || (isnan(scalar[i]) && isnan(cells[i])));
    }
    return 0;
}
