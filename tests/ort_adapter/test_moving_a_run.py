"""Live optimizers: following ONNX Runtime's runs, and being saved for it."""

from dataclasses import replace

import numpy as np
import pytest

import firmstep
from firmstep import SGD, AdamW, ort
from ort_adapter.traces import FILES, NAMES, RATES, Trace, assert_close

TRACE = Trace("adamw_custom")


def train(opt, steps, trace=TRACE):
    for index in steps:
        opt.step(trace.tensors("grad", index))
    return opt


def moments(state, key):
    return {name: each[key] for name, each in state.items()}


def two_groups(**second):
    first = TRACE.tensors("init")
    return [{"params": {"fc2.bias": first.pop("fc2.bias")}}, {"params": first, **second}]


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("name", NAMES)
def test_a_trace_replays(name, start):
    trace = Trace(name)
    opt = trace.optimizer(defer_state=True)
    if start:
        opt.restore(ort.load_checkpoint(trace.step5))
    for index in range(start, 10):
        assert opt.lr == float(trace.data["lr"][index])  # to the bit
        train(opt, [index], trace)
        assert opt.step_count == trace.data["step"][index]
        assert_close(opt.params, trace.tensors("param", index))
        if isinstance(opt, AdamW):
            tolerance = 1e-7 if "clip" in name else 0
            for ours, theirs in (("exp_avg", "momentum0"), ("exp_avg_sq", "momentum1")):
                assert_close(moments(opt.state, ours), trace.tensors(theirs, index), tolerance)


@pytest.mark.parametrize(
    "build",
    [
        lambda: AdamW(TRACE.tensors("init"), **RATES),
        lambda: AdamW(two_groups(), **RATES, max_grad_norm=1, defer_state=True),
        lambda: SGD(TRACE.tensors("init"), **RATES),
    ],
)
@pytest.mark.parametrize("steps", [0, 4])
def test_a_run_resumes_from_the_file_with_the_same_bits(build, steps, tmp_path):
    unbroken, resumed = train(build(), range(steps)), build()
    with pytest.warns(ort.DataLossWarning):
        ort.save_checkpoint(unbroken.checkpoint(), tmp_path / "c")
    resumed.restore(ort.load_checkpoint(tmp_path / "c"))
    for opt in (unbroken, resumed):
        train(opt, range(steps, 10))
    assert_close(resumed.params, unbroken.params, 0)


@pytest.mark.parametrize("name", ["nominal.ckpt", "nominal_resaved.ckpt"])
def test_the_state_of_a_nominal_checkpoint_is_built_at_the_first_step(name):
    opt = TRACE.optimizer(defer_state=True)
    opt.restore(ort.load_checkpoint(FILES / name))
    opt.groups[0].update(initial_lr=0.02, schedule=RATES["schedule"])
    assert opt.state["fc1.weight"] == {"step": 0}
    assert_close(train(opt, range(10)).params, TRACE.tensors("param", 9))


def test_one_warning_lists_all_that_is_not_stored(tmp_path):
    opt = AdamW(two_groups(), eps=1e-5, max_grad_norm=2, state_dtype="int8", **RATES)
    with pytest.warns(ort.DataLossWarning) as caught:
        ort.save_checkpoint(train(opt, range(3)).checkpoint(), tmp_path / "c")
    (warning,) = caught
    assert warning.filename == __file__
    for part in (
        "alpha=0.9, beta=0.999, epsilon=1e-05, weight_decay=0.01, adam_mode=0, correct_bias=1",
        "max_norm=2",
        "LinearSchedule(warmup_steps=3, total_steps=12)",
        "lr=0.02",
        "2 groups",
        "int8",
    ):
        assert part in str(warning.message)
    (group,) = ort.load_checkpoint(tmp_path / "c").groups
    assert_close(moments(group.state, "exp_avg_sq"), moments(opt.state, "exp_avg_sq"), 0)


def with_a_missed_gradient():
    opt = AdamW(TRACE.tensors("init"))
    opt.step({"fc2.bias": np.ones(3, np.float32)})
    return opt


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AdamW(two_groups(weight_decay=0)), "groups 0 and 1 differ in weight_decay"),
        (lambda: AdamW(two_groups(lr=1)), "differ in lr, initial_lr"),
        (with_a_missed_gradient, "'fc1.weight' has had 2 steps of the group's 3"),
        (lambda: AdamW(TRACE.tensors("init"), amsgrad=True), "AdamW has no amsgrad"),
        (lambda: AdamW(TRACE.tensors("init"), maximize=True), "no maximize"),
        (lambda: AdamW(TRACE.tensors("init"), correct_bias=False), "correct_bias=False only"),
        (lambda: firmstep.Adam(TRACE.tensors("init"), weight_decay=0.1), "not Adam's"),
        (lambda: SGD(TRACE.tensors("init"), momentum=0.9), "SGD has no momentum"),
        (lambda: SGD(TRACE.tensors("init"), weight_decay=0.1), "SGD has no weight_decay"),
    ],
)
def test_a_run_that_onnx_runtime_cannot_go_on_with_is_refused(build, message, tmp_path):
    checkpoint = train(build(), range(2)).checkpoint()
    with pytest.raises(firmstep.InvalidArgument, match=message):
        ort.save_checkpoint(checkpoint, tmp_path / "c")
    assert not list(tmp_path.iterdir())
    ort.save_checkpoint(replace(checkpoint, groups=[]), tmp_path / "c")  # as the message advises
    assert_close(ort.load_checkpoint(tmp_path / "c").params, checkpoint.params, 0)


@pytest.mark.parametrize(
    ("settings", "message"), [({"amsgrad": True}, "third moment"), ({"momentum": 0.9}, "buffer")]
)
def test_moments_with_no_place_are_refused_without_the_settings_too(settings, message, tmp_path):
    kind = AdamW if "amsgrad" in settings else SGD
    checkpoint = train(kind(TRACE.tensors("init"), **settings), [0]).checkpoint()
    checkpoint.groups[0].settings = None
    with pytest.raises(firmstep.InvalidArgument, match=message):
        ort.save_checkpoint(checkpoint, tmp_path / "c")


def test_a_checkpoints_parameters_bring_its_frozen_tensors(tmp_path):
    start = ort.load_checkpoint(FILES / "step5_frozen.ckpt")
    with pytest.warns(ort.DataLossWarning):
        ort.save_checkpoint(TRACE.optimizer(start.params).checkpoint(), tmp_path / "c")
    assert len(start.frozen) == 2
    assert_close(ort.load_checkpoint(tmp_path / "c").frozen, start.frozen, 0)
    assert not TRACE.optimizer(start.params, frozen={}).frozen
    start.params["fc1.bias"] = start.frozen["fc1.bias"]
    assert list(TRACE.optimizer(start.params).frozen) == ["fc1.weight"]
