/* Every way in which a call can be wrong gives its own reason, and changes no byte. */
#include "check.h"

static const size_t LENGTH = B;

static void construction(void) {
    fstep_config config = {.algorithm = fstep_adamw()};
    fstep_group_spec group = usual_group(config.algorithm);
    fstep_optimizer *made = NULL;
    fstep_layout layout;
    unsigned char *arena = world.arena;
    const size_t size = sizeof world.arena;
    REFUSED(fstep_plan(NULL, &group, 1, &layout, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_plan(&(fstep_config){0}, &group, 1, &layout, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_plan(&config, NULL, 1, &layout, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_plan(&config, &group, 1, NULL, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_create(NULL, &group, 1, arena, size, &made, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_create(&config, &group, 1, NULL, size, &made, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_create(&config, &group, 1, arena, size, NULL, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_create(&config, &group, 1, NULL, 0, &made, error), FSTEP_ARENA_TOO_SMALL);
    config.backend = fstep_backend_usable(FSTEP_NEON) ? FSTEP_AVX2 : FSTEP_NEON;
    REFUSED(fstep_create(&config, &group, 1, arena, size, &made, error), FSTEP_BAD_BACKEND);
    config = (fstep_config){.algorithm = fstep_adamw(), .max_grad_norm = -1};
    REFUSED(fstep_create(&config, &group, 1, arena, size, &made, error), FSTEP_BAD_NORM);
    config.max_grad_norm = 0;
    group.count = FSTEP_MAX_TENSORS + 1;
    REFUSED(fstep_plan(&config, &group, 1, &layout, error), FSTEP_TOO_MANY_TENSORS);
    group.tensors = NULL;
    REFUSED(fstep_plan(&config, &group, 1, &layout, error), FSTEP_NULL_ARGUMENT);

    /* A clash among the new tensors shows only once the arena, which is scratch, is written. */
    const fstep_group_spec twice[] = {usual_group(config.algorithm), usual_group(config.algorithm)};
    CHECK(fstep_create(&config, twice, 2, arena, size, &made, NULL) == FSTEP_INVALID_ARGUMENT);
    CHECK(!made);
}

/* The bad tensor comes after a good one, which must be undone. */
static void refuse_parameter(fstep_tensor bad, fstep_reason reason) {
    fstep_optimizer *optimizer = create_adamw();
    static const size_t two = 2;
    const fstep_tensor tensors[] = {vector("good", world.da, &two), bad};
    fstep_group_spec group = {fstep_default_hyper(fstep_adamw()), tensors, 2, NULL};
    REFUSED(fstep_add_groups(optimizer, &group, 1, error), reason);
    CHECK(last_error.subject == bad.name);
    group.join = fstep_next_group(optimizer, NULL);
    REFUSED(fstep_add_groups(optimizer, &group, 1, error), reason);
    group.count = 1;
    OK(fstep_add_groups(optimizer, &group, 1, NULL));
}

static void refuse_gradient(fstep_tensor bad, fstep_reason reason) {
    fstep_optimizer *optimizer = create_adamw();
    const fstep_tensor both[] = {gradients[0], bad};
    REFUSED(fstep_step(optimizer, both, 2, NULL, error), reason);
    REFUSED(fstep_prepare(optimizer, both, 2, NULL, error), reason);
    REFUSED(fstep_check_gradients(optimizer, both, 2, error), reason);
    REFUSED(fstep_allocate_state_for(optimizer, both, 2, error), reason);
    CHECK(has_subject(bad.name ? bad.name : "gradients"));
    if (reason != FSTEP_DUPLICATE_NAME) {
        CHECK(fstep_move_parameter(optimizer, &bad, NULL) != FSTEP_OK && world_is_unchanged());
    }
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    CHECK(all_near(world.a, A, 0.9f) && all_near(world.b, B, 0.9f));
}

static void refuse_both(fstep_tensor bad, fstep_reason reason) {
    bad.name = "new";
    refuse_parameter(bad, reason);
    bad.name = "b";
    refuse_gradient(bad, reason);
}

static fstep_tensor strided(const char *name, const ptrdiff_t *stride) {
    return (fstep_tensor){name, world.spare, FSTEP_FLOAT32, 1, &LENGTH, stride};
}

static void tensors(void) {
    static char long_name[FSTEP_MAX_NAME + 2];
    memset(long_name, 'x', FSTEP_MAX_NAME + 1);
    refuse_parameter(vector(NULL, world.spare, &LENGTH), FSTEP_BAD_NAME);
    refuse_parameter(vector("", world.spare, &LENGTH), FSTEP_BAD_NAME);
    refuse_parameter(vector(long_name, world.spare, &LENGTH), FSTEP_BAD_NAME);
    refuse_parameter(vector("a", world.spare, &LENGTH), FSTEP_DUPLICATE_NAME);
    refuse_parameter(vector("good", world.spare, &LENGTH), FSTEP_DUPLICATE_NAME);
    refuse_parameter(vector("new", world.da + 1, &LENGTH), FSTEP_OVERLAPS_PARAMETER);
    refuse_parameter(vector("new", world.spare, NULL), FSTEP_NULL_ARGUMENT);
    refuse_parameter(strided("new", &(ptrdiff_t){0}), FSTEP_NOT_DENSE);
    refuse_parameter((fstep_tensor){.name = "new", .rank = FSTEP_MAX_RANK + 1}, FSTEP_BAD_RANK);

    refuse_gradient(vector(NULL, world.db, &LENGTH), FSTEP_NULL_ARGUMENT);
    refuse_gradient(vector("c", world.db, &LENGTH), FSTEP_UNKNOWN_NAME);
    refuse_gradient(gradients[0], FSTEP_DUPLICATE_NAME);
    refuse_gradient(vector("b", world.db, NULL), FSTEP_SHAPE_MISMATCH);
    refuse_gradient(vector("b", world.db, &(size_t){B - 1}), FSTEP_SHAPE_MISMATCH);
    refuse_gradient((fstep_tensor){.name = "b", .data = world.db}, FSTEP_SHAPE_MISMATCH);

    refuse_both((fstep_tensor){NULL, world.spare, FSTEP_INT32, 1, &LENGTH, NULL}, FSTEP_BAD_DTYPE);
    refuse_both(vector(NULL, NULL, &LENGTH), FSTEP_BAD_POINTER);
    refuse_both((fstep_tensor){NULL, (char *)world.spare + 2, FSTEP_FLOAT32, 1, &LENGTH, NULL},
                FSTEP_BAD_POINTER);
    refuse_both(strided(NULL, &(ptrdiff_t){2}), FSTEP_BAD_POINTER);
    refuse_both(strided(NULL, &(ptrdiff_t){PTRDIFF_MIN}), FSTEP_SIZE_OVERFLOW);
    refuse_both(strided(NULL, &(ptrdiff_t){PTRDIFF_MAX / 128 * 4}), FSTEP_SIZE_OVERFLOW);
    refuse_both(vector(NULL, (float *)(UINTPTR_MAX - 7), &LENGTH), FSTEP_SIZE_OVERFLOW);
    refuse_both(vector(NULL, world.a + A - 1, &LENGTH), FSTEP_OVERLAPS_PARAMETER);
    refuse_both(vector(NULL, (void *)world.arena, &LENGTH), FSTEP_OVERLAPS_ARENA);
}

static void refuse_hyper(const fstep_algorithm *algorithm, fstep_hyper hyper, fstep_reason reason,
                         const char *subject) {
    const fstep_config config = {.algorithm = algorithm};
    fstep_optimizer *optimizer = create_sized(config, usual_group(algorithm), sizeof world.arena);
    fstep_group *first = fstep_next_group(optimizer, NULL);
    REFUSED(fstep_add_groups(optimizer, &(fstep_group_spec){.hyper = hyper}, 1, error), reason);
    REFUSED(fstep_set_group(optimizer, first, &hyper, &(fstep_progress){5, 0.5}, error), reason);
    CHECK(has_subject(subject));
}

static void settings(void) {
    const fstep_algorithm *adamw = fstep_adamw(), *sgd = fstep_sgd();
    const double nan = (double)NOT_A_NUMBER;
    refuse_hyper(adamw, (fstep_hyper){.eps = 1, .beta1 = 1}, FSTEP_BAD_DECAY_FACTOR, "betas");
    refuse_hyper(adamw, (fstep_hyper){.eps = 1, .beta2 = -0.1}, FSTEP_BAD_DECAY_FACTOR, "betas");
    refuse_hyper(adamw, (fstep_hyper){.eps = 1e-50}, FSTEP_BAD_EPSILON, "eps");
    refuse_hyper(adamw, (fstep_hyper){.eps = 1, .variant = (fstep_variant)2}, FSTEP_BAD_CHOICE,
                 "variant");
    refuse_hyper(sgd, (fstep_hyper){.lr = nan}, FSTEP_BAD_RATE, "lr");
    refuse_hyper(sgd, (fstep_hyper){.weight_decay = -1}, FSTEP_BAD_RATE, "weight_decay");
    refuse_hyper(sgd, (fstep_hyper){.lr = 1, .weight_decay = 5}, FSTEP_DECAY_DIVERGES, "lr");
    refuse_hyper(sgd, (fstep_hyper){.momentum = 1}, FSTEP_BAD_DECAY_FACTOR, "momentum");
    refuse_hyper(sgd, (fstep_hyper){.dampening = 2}, FSTEP_BAD_FRACTION, "dampening");
    refuse_hyper(sgd, (fstep_hyper){.nesterov = true}, FSTEP_BAD_NESTEROV, "nesterov");
    refuse_hyper(sgd, (fstep_hyper){.schedule = {FSTEP_LINEAR, 0, 0}}, FSTEP_BAD_SCHEDULE,
                 "schedule");
    refuse_hyper(sgd, (fstep_hyper){.schedule = {FSTEP_COSINE, 3, 2}}, FSTEP_BAD_SCHEDULE,
                 "schedule");
    refuse_hyper(sgd, (fstep_hyper){.schedule.kind = (fstep_schedule_kind)4}, FSTEP_BAD_CHOICE,
                 "schedule");

    fstep_optimizer *optimizer = create_adamw(), *other;
    fstep_group *group = fstep_next_group(optimizer, NULL);
    const fstep_hyper amsgrad = {.eps = 1, .amsgrad = true};
    REFUSED(fstep_set_group(optimizer, group, &amsgrad, NULL, error), FSTEP_FIXED_SETTING);
    REFUSED(fstep_set_lr(optimizer, group, nan, error), FSTEP_BAD_RATE);
    OK(fstep_set_group(optimizer, group, &(fstep_hyper){.eps = 1, .weight_decay = 1}, NULL, NULL));
    REFUSED(fstep_set_lr(optimizer, group, 3, error), FSTEP_DECAY_DIVERGES);
    REFUSED(fstep_check_lr(adamw, NULL, 1, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_set_max_grad_norm(optimizer, nan, error), FSTEP_BAD_NORM);
    REFUSED(fstep_check_hyper(NULL, &amsgrad, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_check_hyper(adamw, NULL, error), FSTEP_NULL_ARGUMENT);
    OK(fstep_create(fstep_get_config(optimizer), NULL, 0, large_arena, 1024, &other, NULL));
    REFUSED(fstep_add_groups(other, &(fstep_group_spec){.join = group}, 1, error),
            FSTEP_BAD_CHOICE);
}

static void refuse_every_change(fstep_optimizer *optimizer, fstep_group *group, fstep_slot *slot,
                                fstep_reason reason) {
    float *sums;
    REFUSED(fstep_step(optimizer, gradients, 2, NULL, error), reason);
    REFUSED(fstep_prepare(optimizer, gradients, 2, NULL, error), reason);
    REFUSED(fstep_check_gradients(optimizer, gradients, 2, error), reason);
    REFUSED(fstep_add_groups(optimizer, NULL, 0, error), reason);
    REFUSED(fstep_allocate_state(optimizer, error), reason);
    REFUSED(fstep_allocate_state_for(optimizer, gradients, 2, error), reason);
    REFUSED(fstep_reserve_sums(optimizer, 1, &sums, error), reason);
    REFUSED(fstep_move_parameter(optimizer, parameters, error), reason);
    REFUSED(fstep_set_max_grad_norm(optimizer, 1, error), reason);
    REFUSED(fstep_set_lr(optimizer, group, 1, error), reason);
    REFUSED(fstep_set_slot_history(optimizer, slot, 1, true, error), reason);
}

static void null_pointers_and_calls_out_of_turn(void) {
    fstep_optimizer *optimizer = create_adamw();
    fstep_group *group = fstep_next_group(optimizer, NULL);
    fstep_slot *slot = fstep_next_slot(optimizer, NULL);
    refuse_every_change(NULL, group, slot, FSTEP_NULL_ARGUMENT);
    fstep_abort(NULL);
    REFUSED(fstep_commit(NULL, 1, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_step(optimizer, NULL, 1, NULL, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_move_parameter(optimizer, NULL, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_reserve_sums(optimizer, 1, NULL, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_set_lr(optimizer, NULL, 1, error), FSTEP_NULL_ARGUMENT);
    REFUSED(fstep_set_slot_history(optimizer, NULL, 1, true, error), FSTEP_NULL_ARGUMENT);

    REFUSED(fstep_commit(optimizer, 1, error), FSTEP_NO_STEP_PENDING);
    REFUSED(fstep_commit_part(optimizer, 1, error), FSTEP_NO_STEP_PENDING);
    OK(fstep_prepare(optimizer, gradients, 2, NULL, NULL));
    refuse_every_change(optimizer, group, slot, FSTEP_STEP_PENDING);
    REFUSED(fstep_commit(optimizer, -0.5f, error), FSTEP_BAD_FRACTION);
    REFUSED(fstep_commit(optimizer, 1.5f, error), FSTEP_BAD_FRACTION);
    REFUSED(fstep_commit(optimizer, NOT_A_NUMBER, error), FSTEP_BAD_FRACTION);
    OK(fstep_commit(optimizer, 1, NULL));
    CHECK(all_near(world.b, B, 0.9f));
}

static void bad_numbers(void) {
    const float bad[] = {NOT_A_NUMBER, INFINITE, -INFINITE, 1e30f};
    fstep_optimizer *optimizer = create_adamw();
    for (size_t i = 0; i < B * COUNT(bad); ++i) {
        world.db[i % B] = bad[i / B];
        REFUSED(fstep_step(optimizer, gradients, 2, NULL, error),
                i / B < 3 ? FSTEP_NONFINITE_GRADIENT : FSTEP_GRADIENT_TOO_LARGE);
        CHECK(has_subject("b"));
        world.db[i % B] = 1;
    }
}

void test_refusals(void) {
    construction();
    tensors();
    settings();
    null_pointers_and_calls_out_of_turn();
    bad_numbers();
}
