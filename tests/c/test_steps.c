/* Steps that succeed: whole, in halves, a tensor at a time, and after the caller has moved on. */
#include "check.h"

static void two_steps(const fstep_algorithm *algorithm, fstep_hyper hyper, float second_gradient,
                      float first_weight, float second_weight) {
    const fstep_group_spec group = {hyper, parameters, 2, NULL};
    fstep_optimizer *optimizer =
        create_sized((fstep_config){.algorithm = algorithm}, group, sizeof world.arena);
    OK(fstep_step(optimizer, gradients, 2, NULL, NULL));
    CHECK(all_near(world.b, B, first_weight));
    for (size_t i = 0; i < B; ++i) {
        world.db[i] = second_gradient;
    }
    OK(fstep_step(optimizer, gradients + 1, 1, NULL, NULL));
    CHECK(all_near(world.a, A, first_weight) && all_near(world.b, B, second_weight));
}

static void worked_examples(void) {
    fstep_hyper adamw = usual_group(fstep_adamw()).hyper;
    two_steps(fstep_adamw(), adamw, -1, 0.9f, 0.9052632f);
    adamw.weight_decay = 0.1;
    two_steps(fstep_adamw(), adamw, 0, 0.89f, 0.8140942f);
    const fstep_hyper sgd = {.lr = 0.1, .momentum = 0.9, .dampening = 0.5};
    two_steps(fstep_sgd(), sgd, 1, 0.9f, 0.76f);
}

static void an_aborted_step_leaves_no_trace(void) {
    const fstep_config config = {.algorithm = fstep_adamw(), .defer_state = true};
    fstep_optimizer *optimizer =
        create_sized(config, usual_group(config.algorithm), sizeof world.arena);
    OK(fstep_step(optimizer, gradients, 1, NULL, NULL));
    const size_t used = fstep_used_bytes(optimizer);
    remember_world();
    OK(fstep_prepare(optimizer, gradients, 2, NULL, NULL));
    CHECK(fstep_used_bytes(optimizer) > used);
    fstep_abort(optimizer);
    OK(fstep_check_gradients(optimizer, gradients, 2, NULL));
    CHECK(world_is_unchanged());
}

static void commit_takes_any_factor_up_to_the_safe_one(void) {
    const fstep_config config = {.algorithm = fstep_sgd(), .max_grad_norm = 1};
    fstep_optimizer *optimizer =
        create_sized(config, usual_group(config.algorithm), sizeof world.arena);
    fstep_report report;
    OK(fstep_prepare(optimizer, gradients, 2, &report, NULL));
    CHECK(report.sum_of_squares == A + B && report.safe_factor == 1);
    CHECK(all_near(&report.clip_factor, 1, 0.1524985f) && all_near(world.b, B, 1));
    OK(fstep_commit(optimizer, 0.5f, NULL));
    CHECK(all_near(world.b, B, 0.95f));

    optimizer = create_adamw();
    world.db[3] = 0x1p70f;
    OK(fstep_prepare(optimizer, gradients, 2, &report, NULL));
    CHECK(report.grad_norm == 0x1p70 && report.safe_factor == 0x1p-7f);
    REFUSED(fstep_commit(optimizer, 0x1.1p-7f, error), FSTEP_GRADIENT_TOO_LARGE);
    OK(fstep_commit(optimizer, report.safe_factor, NULL));
    CHECK(all_near(world.b + 3, 1, 0.9f));
}

static void a_tensor_at_a_time_equals_the_whole_step(void) {
    fstep_group_spec group = usual_group(fstep_adamw());
    group.hyper.schedule = (fstep_schedule){FSTEP_COSINE, 0, 5};
    for (int in_parts = 0; in_parts < 2; ++in_parts) {
        fstep_optimizer *optimizer =
            create_sized((fstep_config){.algorithm = fstep_adamw()}, group, sizeof world.arena);
        for (int step = 0; step < 3; ++step) {
            for (size_t t = 2; in_parts && t--;) {
                OK(fstep_prepare(optimizer, gradients + t, 1, NULL, NULL));
                OK(fstep_commit_part(optimizer, 1, NULL));
            }
            OK(fstep_step(optimizer, gradients, in_parts ? 0 : 2, NULL, NULL));
        }
        CHECK(!in_parts || world_is_unchanged());
        remember_world();
    }
}

static void descriptions_are_copied(void) {
    char name[] = "a";
    size_t sizes[] = {2, 3};
    ptrdiff_t strides[] = {4, 8};
    fstep_tensor parameter = {name, world.a, FSTEP_FLOAT32, 2, sizes, strides};
    fstep_group_spec group = {{.lr = 1}, &parameter, 1, NULL};
    fstep_optimizer *optimizer =
        create_sized((fstep_config){.algorithm = fstep_sgd()}, group, sizeof world.arena);
    name[0] = 'z';
    sizes[0] = sizes[1] = 99;
    strides[0] = strides[1] = 0;
    memset(&parameter, 0, sizeof parameter);
    world.da[1] = 3; /* row 0, column 1 */
    OK(fstep_step(optimizer, gradients, 1, NULL, NULL));
    CHECK(world.a[1] == 0 && world.a[2] == -2);

    fstep_slot_info info;
    fstep_inspect_slot(optimizer, fstep_find_slot(optimizer, "a"), &info);
    CHECK(strcmp(info.name, "a") == 0 && info.data == world.a && info.count == A);
    CHECK(info.sizes[0] == 2 && info.sizes[1] == 3 && info.strides[0] == 4 && info.strides[1] == 8);
    CHECK(info.step == 1 && !info.warm && info.moment_count == 0);
}

static void empty_tensors_need_no_memory_and_a_scalar_no_sizes(void) {
    static const size_t sizes[] = {3, 0};
    fstep_tensor tensors[] = {{"flat", NULL, FSTEP_FLOAT32, 2, sizes, NULL},
                              vector("none", NULL, sizes + 1),
                              {"scalar", world.a, FSTEP_FLOAT32, 0, NULL, NULL}};
    const fstep_group_spec group = {usual_group(fstep_adamw()).hyper, tensors, 3, NULL};
    fstep_optimizer *optimizer =
        create_sized((fstep_config){.algorithm = fstep_adamw()}, group, sizeof world.arena);
    OK(fstep_move_parameter(optimizer, tensors, NULL));
    tensors[2].data = world.da;
    OK(fstep_step(optimizer, tensors, 3, NULL, NULL));
    CHECK(all_near(world.a, 1, 0.9f) && all_near(world.a + 1, A - 1, 1));
}

static void a_parameter_can_move(void) {
    fstep_optimizer *optimizer = create_adamw();
    fstep_tensor moved = parameters[0];
    moved.data = world.spare;
    moved.strides = (const ptrdiff_t[]){4, 8};
    REFUSED(fstep_move_parameter(optimizer, &moved, error), FSTEP_LAYOUT_MISMATCH);
    moved.strides = NULL;
    OK(fstep_move_parameter(optimizer, &moved, NULL));
    fstep_tensor gradient = moved;
    REFUSED(fstep_step(optimizer, &gradient, 1, NULL, error), FSTEP_OVERLAPS_PARAMETER);
    gradient.data = world.a;
    OK(fstep_step(optimizer, &gradient, 1, NULL, NULL));
    CHECK(all_near(world.spare, A, 0.9f) && all_near(world.a, A, 1));
}

static void step_counts_saturate(void) {
    fstep_optimizer *optimizer = create_adamw();
    fstep_group *group = fstep_next_group(optimizer, NULL);
    fstep_slot *slot = fstep_next_slot(optimizer, NULL);
    OK(fstep_set_group(optimizer, group, NULL, &(fstep_progress){UINT64_MAX, 0.1}, NULL));
    OK(fstep_set_slot_history(optimizer, slot, UINT64_MAX, true, NULL));
    OK(fstep_step(optimizer, gradients, 1, NULL, NULL));
    fstep_slot_info info;
    fstep_inspect_slot(optimizer, slot, &info);
    CHECK(info.step == UINT64_MAX && fstep_get_progress(group)->step == UINT64_MAX);
    CHECK(all_near(world.a, A, 0.6837723f)); /* 1 - 0.1 * 0.1 / sqrt(0.001) */
}

#if SIZE_MAX > UINT32_MAX /* a step that is worth threads does not fit in a microcontroller */
static void run_backwards(void *calls, fstep_task task, void *argument, size_t count) {
    ++*(int *)calls;
    while (count--) {
        task(argument, count);
    }
}

/* Sizes on both sides of where the work is cut into the most tasks. */
static void a_parallel_for_serves_large_steps_only(void) {
    static float large[(1 << 20) + 4097];
    const size_t lengths[] = {B, 1 << 18, (1 << 20) - 1, 1 << 20, COUNT(large)};
    for (size_t i = 0; i < COUNT(lengths); ++i) {
        const fstep_tensor parameter = vector("w", memset(large, 0, sizeof large), lengths + i);
        const fstep_tensor gradient = {"w", world.da,    FSTEP_FLOAT32,
                                       1,   lengths + i, &(ptrdiff_t){0}};
        const fstep_group_spec group = {{.lr = 1}, &parameter, 1, NULL};
        fstep_optimizer *optimizer =
            create_sized((fstep_config){.algorithm = fstep_sgd()}, group, sizeof world.arena);
        fstep_report report;
        int calls = 0;
        fstep_set_parallel_for(optimizer, run_backwards, &calls);
        OK(fstep_step(optimizer, &gradient, 1, &report, NULL));
        CHECK(calls == (i ? 2 : 0) && report.sum_of_squares == (double)lengths[i]);
        CHECK(all_near(large, lengths[i], -1));
    }
}
#endif

void test_steps(void) {
    worked_examples();
    an_aborted_step_leaves_no_trace();
    commit_takes_any_factor_up_to_the_safe_one();
    a_tensor_at_a_time_equals_the_whole_step();
    descriptions_are_copied();
    empty_tensors_need_no_memory_and_a_scalar_no_sizes();
    a_parameter_can_move();
    step_counts_saturate();
#if SIZE_MAX > UINT32_MAX
    a_parallel_for_serves_large_steps_only();
#endif
}
