/* The planned size is exact at any address, and no size wraps around. */
#include "check.h"

enum {
    GUARD = 0xA5,
    MARGIN = 64
};

static bool is_guard(const unsigned char *from, const unsigned char *to) {
    while (from < to && *from == GUARD) {
        ++from;
    }
    return from == to;
}

static void try_size(const fstep_config *config, const fstep_group_spec *group, size_t offset,
                     size_t size, size_t required) {
    unsigned char *arena = large_arena + MARGIN + offset;
    fstep_optimizer *optimizer = NULL;
    fstep_error error;
    memset(large_arena, GUARD, MARGIN + offset + size + MARGIN);
    fstep_status status = fstep_create(config, group, 1, arena, size, &optimizer, &error);
    if (status != FSTEP_OK) {
        CHECK(!optimizer && is_guard(arena, arena + size));
    } else {
        reset_world();
        status = fstep_step(optimizer, gradients, 2, NULL, &error);
        const float expected = status == FSTEP_OK ? 0.9f : 1;
        CHECK(all_near(world.a, A, expected) && all_near(world.b, B, expected));
        CHECK(status != FSTEP_OK || fstep_used_bytes(optimizer) == required);
    }
    CHECK(status == (size < required ? FSTEP_MEMORY_ALLOCATION_FAILED : FSTEP_OK));
    CHECK(status == FSTEP_OK || (error.available == size && error.required > size));
    CHECK(status == FSTEP_OK || error.required == required || (config->defer_state && !optimizer));
    CHECK(is_guard(large_arena, arena) && is_guard(arena + size, arena + size + MARGIN));
}

static void sweep_sizes_and_addresses(fstep_config config, fstep_group_spec group) {
    fstep_layout layout;
    OK(fstep_plan(&config, &group, 1, &layout, NULL));
    CHECK(layout.total == layout.state + layout.metadata + layout.fixed);
    for (size_t offset = 0; offset < FSTEP_LINE; ++offset) {
        for (size_t size = 0; size <= layout.total + 9; ++size) {
            try_size(&config, &group, offset, size, layout.total);
        }
    }
}

static void absurd_sizes_do_not_wrap(void) {
    const size_t half = (size_t)1 << (4 * sizeof(size_t));
    const size_t shapes[][2] = {{SIZE_MAX / 4, 1}, {SIZE_MAX / 16 + 1, 1}, {SIZE_MAX / 8, 1},
                                {half, half},      {SIZE_MAX, SIZE_MAX},   {SIZE_MAX / 2 + 1, 2}};
    const fstep_config config = {.algorithm = fstep_adamw()};
    for (size_t i = 0; i < COUNT(shapes); ++i) {
        const fstep_tensor tensors[] = {{"a", NULL, FSTEP_FLOAT32, 2, shapes[i], NULL},
                                        {"b", NULL, FSTEP_FLOAT32, 2, shapes[i], NULL}};
        const fstep_group_spec group = {fstep_default_hyper(config.algorithm), tensors, 2, NULL};
        fstep_layout layout = {0};
        REFUSED(fstep_plan(&config, &group, 1, &layout, error), FSTEP_SIZE_OVERFLOW);
        CHECK(layout.total == 0);
    }
    CHECK(fstep_encoded_bytes(fstep_int8_state(), SIZE_MAX - 9) == SIZE_MAX);
    CHECK(fstep_encoded_bytes(fstep_bfloat16_state(), SIZE_MAX / 2 + 1) == SIZE_MAX);
}

static void deferred_state_is_reserved_for_all_of_a_step_or_none(void) {
    const fstep_config config = {.algorithm = fstep_adamw(), .defer_state = true};
    fstep_group_spec group = usual_group(config.algorithm);
    group.hyper.weight_decay = 0.5;
    fstep_layout layout;
    OK(fstep_plan(&config, &group, 1, &layout, NULL));
    fstep_optimizer *optimizer = create_sized(config, group, layout.total - 1);
    CHECK(fstep_deferred_bytes(optimizer) == layout.state);
    REFUSED(fstep_step(optimizer, gradients, 2, NULL, error), FSTEP_ARENA_TOO_SMALL);
    REFUSED(fstep_allocate_state(optimizer, error), FSTEP_ARENA_TOO_SMALL);
    CHECK(last_error.required == layout.total && last_error.available == layout.total - 1);
    REFUSED(fstep_allocate_state_for(optimizer, gradients, 2, error), FSTEP_ARENA_TOO_SMALL);
    world.da[0] = NOT_A_NUMBER;
    OK(fstep_allocate_state_for(optimizer, gradients, 1, NULL));
    CHECK(fstep_deferred_bytes(optimizer) == FSTEP_ROUND_UP(8 * B, FSTEP_LINE));
    world.da[0] = 1;
    OK(fstep_step(optimizer, gradients, 1, NULL, NULL));
    CHECK(all_near(world.a, A, 0.85f) && all_near(world.b, B, 1));
    REFUSED(fstep_step(optimizer, gradients, 2, NULL, error), FSTEP_ARENA_TOO_SMALL);

    optimizer = create_sized(config, group, layout.total);
    OK(fstep_allocate_state(optimizer, NULL));
    CHECK(fstep_deferred_bytes(optimizer) == 0 && fstep_used_bytes(optimizer) == layout.total);
}

static void deferred_state_starts_at_zero_however_it_is_reserved(void) {
    const fstep_config config = {.algorithm = fstep_adamw(), .defer_state = true};
    const fstep_group_spec group = usual_group(config.algorithm);
    for (int way = 0; way < 3; ++way) {
        fstep_optimizer *optimizer;
        reset_world();
        memset(world.arena, 0xFF, sizeof world.arena);
        OK(fstep_create(&config, &group, 1, world.arena, sizeof world.arena, &optimizer, NULL));
        OK(way == 1 ? fstep_allocate_state(optimizer, NULL) : FSTEP_OK);
        OK(way == 2 ? fstep_allocate_state_for(optimizer, gradients, 2, NULL) : FSTEP_OK);
        OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
        CHECK(all_near(world.a, A, 0.9f) && all_near(world.b, B, 0.9f));
    }
}

static void growth_stops_at_the_end_of_the_arena(void) {
    const fstep_config config = {.algorithm = fstep_sgd()};
    fstep_group_spec group = usual_group(config.algorithm);
    fstep_layout layout;
    OK(fstep_plan(&config, &group, 1, &layout, NULL));
    CHECK(layout.state == 0);
    fstep_optimizer *optimizer = create_sized(config, group, layout.total);
    float *sums;
    group.count = 0;
    group.hyper.momentum = 0.9;
    REFUSED(fstep_add_groups(optimizer, &group, 1, error), FSTEP_ARENA_TOO_SMALL);
    REFUSED(
        fstep_set_group(optimizer, fstep_next_group(optimizer, NULL), &group.hyper, NULL, error),
        FSTEP_ARENA_TOO_SMALL);
    REFUSED(fstep_reserve_sums(optimizer, 1, &sums, error), FSTEP_ARENA_TOO_SMALL);
    REFUSED(fstep_reserve_sums(optimizer, SIZE_MAX / 4, &sums, error), FSTEP_SIZE_OVERFLOW);
}

static void only_the_lent_part_of_the_arena_may_hold_gradients(void) {
    fstep_optimizer *optimizer = create_adamw();
    float *sums, *again;
    OK(fstep_reserve_sums(optimizer, 48, &sums, NULL));
    OK(fstep_reserve_sums(optimizer, B, &again, NULL));
    CHECK(again == sums);
    fstep_tensor gradient = gradients[1];
    gradient.data = memcpy(sums + 48 - B, world.db, sizeof world.db);
    OK(fstep_step(optimizer, &gradient, 1, NULL, NULL));
    CHECK(all_near(world.b, B, 0.9f));
    gradient.data = sums + 48 - B + 1;
    REFUSED(fstep_step(optimizer, &gradient, 1, NULL, error), FSTEP_OVERLAPS_ARENA);
    gradient.data = sums - 1;
    REFUSED(fstep_step(optimizer, &gradient, 1, NULL, error), FSTEP_OVERLAPS_ARENA);
}

static void rewinding_restores_every_record(void) {
    const fstep_config config = {.algorithm = fstep_adamw(), .defer_state = true};
    fstep_group_spec first = usual_group(config.algorithm), second = first;
    first.count = second.count = 1;
    second.tensors = &parameters[1];
    for (int join = 0; join < 2; ++join) {
        fstep_optimizer *optimizer = create_sized(config, first, sizeof world.arena);
        second.join = join ? fstep_next_group(optimizer, NULL) : NULL;
        const fstep_mark mark = fstep_get_mark(optimizer);
        remember_world();
        OK(fstep_add_groups(optimizer, &second, 1, NULL));
        OK(fstep_allocate_state(optimizer, NULL));
        float *sums;
        OK(fstep_reserve_sums(optimizer, A, &sums, NULL));
        sums[0] = 1;
        OK(fstep_set_slot_history(optimizer, fstep_find_slot(optimizer, "a"), 7, true, NULL));
        OK(fstep_rewind(optimizer, mark, NULL));
        CHECK(world_is_unchanged());
    }
}

static void rewinding_keeps_what_is_older_and_takes_only_its_own_marks(void) {
    fstep_optimizer *optimizer = create_adamw();
    OK(fstep_reserve_sums(optimizer, A, &(float *){NULL}, NULL));
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    const fstep_mark mark = fstep_get_mark(optimizer);
    remember_world();
    OK(fstep_rewind(optimizer, mark, NULL));
    CHECK(world_is_unchanged());
    const fstep_mark others[] = {{NULL, mark.high},
                                 {mark.low + FSTEP_LINE, mark.high},
                                 {mark.low, mark.high - 8},
                                 {mark.low, world.arena + sizeof world.arena}};
    for (size_t i = 0; i < COUNT(others); ++i) {
        REFUSED(fstep_rewind(optimizer, others[i], error), FSTEP_BAD_CHOICE);
    }
    OK(fstep_prepare(optimizer, gradients, 2, NULL, NULL));
    REFUSED(fstep_rewind(optimizer, mark, error), FSTEP_STEP_PENDING);
}

static void rewinding_keeps_the_steps_of_a_parameter_that_loses_no_history(void) {
    const fstep_config config = {.algorithm = fstep_sgd()};
    fstep_group_spec spec = usual_group(config.algorithm);
    fstep_optimizer *optimizer = create_sized(config, spec, sizeof world.arena);
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    const fstep_mark mark = fstep_get_mark(optimizer);
    spec.hyper.momentum = 0.9;
    OK(fstep_set_group(optimizer, fstep_next_group(optimizer, NULL), &spec.hyper, NULL, NULL));
    OK(fstep_rewind(optimizer, mark, NULL));
    fstep_slot_info info;
    fstep_inspect_slot(optimizer, fstep_find_slot(optimizer, "a"), &info);
    CHECK(info.step == 1 && info.moment_count == 0);
}

static void a_mark_leaves_out_what_a_pending_step_reserved(void) {
    const fstep_config config = {.algorithm = fstep_adamw(), .defer_state = true};
    fstep_optimizer *optimizer =
        create_sized(config, usual_group(config.algorithm), sizeof world.arena);
    remember_world();
    OK(fstep_prepare(optimizer, gradients, 1, NULL, NULL));
    const fstep_mark mark = fstep_get_mark(optimizer);
    fstep_abort(optimizer);
    OK(fstep_allocate_state_for(optimizer, gradients + 1, 1, NULL));
    OK(fstep_rewind(optimizer, mark, NULL));
    CHECK(world_is_unchanged());
}

void test_arena(void) {
    const fstep_algorithm *adamw = fstep_adamw(), *sgd = fstep_sgd();
    fstep_group_spec momentum = usual_group(sgd);
    momentum.hyper.momentum = 0.9;
    sweep_sizes_and_addresses((fstep_config){.algorithm = adamw}, usual_group(adamw));
    sweep_sizes_and_addresses(
        (fstep_config){.algorithm = sgd, .state = fstep_int8_state(), .defer_state = true},
        momentum);
    absurd_sizes_do_not_wrap();
    deferred_state_is_reserved_for_all_of_a_step_or_none();
    deferred_state_starts_at_zero_however_it_is_reserved();
    growth_stops_at_the_end_of_the_arena();
    only_the_lent_part_of_the_arena_may_hold_gradients();
    rewinding_restores_every_record();
    rewinding_keeps_what_is_older_and_takes_only_its_own_marks();
    rewinding_keeps_the_steps_of_a_parameter_that_loses_no_history();
    a_mark_leaves_out_what_a_pending_step_reserved();
}
