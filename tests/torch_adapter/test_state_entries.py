"""What becomes of the tensors in `optimizer.state` when they are moved, shared or edited."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.checkpoint import state_dict as distributed

import firmstep
from firmstep.torch import SGD, AdamW, _views
from support.optimizers import run_python
from torch_adapter.twins import (
    KINDS,
    STATE_DTYPES,
    Twins,
    assert_close,
    assert_same,
    parameters,
    params_of,
    snapshot,
    train,
)

each_dtype = pytest.mark.parametrize("state_dtype", STATE_DTYPES)


@pytest.mark.parametrize("key", ["step", "exp_avg"])
@pytest.mark.parametrize(
    "move",
    [
        lambda t: setattr(t, "data", torch.zeros_like(t)),
        lambda t: t.set_(t * 2),
        lambda t: torch.utils.swap_tensors(t, t * 2),
        torch.Tensor.share_memory_,
    ],
)
def test_one_tensor_that_is_moved_stays_the_state(move, key):
    twins = Twins()
    twins.train()
    held = [opt.state[params_of(opt)[0]][key] for opt in twins]
    for tensor in held:
        move(tensor)
    twins.train()
    assert_close(*held)
    for tensor in held:
        tensor.mul_(2)
    twins.train()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("transpose", [torch.Tensor.t_, lambda t: setattr(t, "data", t.data.T)])
def test_a_moment_that_is_transposed_in_place_stays_the_state(transpose, mode):
    twins = Twins(shapes=[(4, 4)])
    twins.train()
    held = [opt.state[params_of(opt)[0]]["exp_avg"] for opt in twins]
    for edit in (transpose, torch.Tensor.neg_):
        for tensor in held:
            edit(tensor)
        with mode():
            twins.train()
        assert_close(*held)


def test_a_moment_that_is_given_another_shape_in_place_is_refused():
    train(opt := AdamW(parameters()), range(2))
    opt.state[params_of(opt)[0]]["exp_avg"].t_()
    with pytest.raises(firmstep.InvalidArgument, match=r"exp_avg .* has the shape \(7, 5\)"):
        opt.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_that_nobody_edits_is_not_read_again(mode, monkeypatch):
    with mode():
        train(opt := AdamW(parameters()), range(2))
        monkeypatch.setattr(_views.Views, "read", None)
        train(opt, range(2))
    assert opt.state[params_of(opt)[0]]["step"] == 4


def test_held_tensors_follow_the_state_to_a_new_arena():
    twins = Twins()
    twins.train()
    held = [dict(opt.state[params_of(opt)[0]]) for opt in twins]
    for opt in twins:
        opt.param_groups[0]["params"].pop()
    twins.train()
    assert_close(*held)


def share_state(opt):
    for p in params_of(opt):
        for tensor in (p, *opt.state[p].values()):
            tensor.share_memory_()


@pytest.mark.filterwarnings("ignore:.*fork")
@each_dtype
@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_processes_that_take_turns_on_shared_state(kind, settings, state_dtype):
    opt, alone = (
        getattr(firmstep.torch, kind)(parameters(), state_dtype=state_dtype, **settings)
        for _ in range(2)
    )
    train(opt, [0])
    share_state(opt)
    train(opt, [1])
    child = torch.multiprocessing.get_context("fork").Process(target=train, args=(opt, [2, 3]))
    child.start()
    child.join(60)
    train(opt, [4])
    train(alone, range(5))
    assert_same(snapshot(opt), snapshot(alone))


def test_shared_state_of_another_dtype_is_refused():
    opt = AdamW(params := parameters(), state_dtype="int8")
    train(opt, [0])
    opt.state[params[0]]["exp_avg"] = torch.zeros_like(params[0]).share_memory_()
    with pytest.raises(firmstep.InvalidArgument, match="shared memory, so it must be int8"):
        opt.step()


def test_a_loaded_state_dict_is_copied_even_from_shared_memory():
    train(other := torch.optim.AdamW(parameters()), [0])
    share_state(other)
    before = copy.deepcopy(other.state_dict())
    (opt := AdamW(parameters())).load_state_dict(other.state_dict())
    train(opt, [1])
    assert_same(other.state_dict()["state"], before["state"])


# ---- int8 moments, which are read as copies ----


def int8_entry(kind=AdamW, **settings):
    train(opt := kind(parameters(), state_dtype="int8", **settings), range(2))
    return opt, opt.state[params_of(opt)[0]]


@pytest.mark.parametrize(
    "edit",
    [
        torch.Tensor.zero_,
        torch.nn.init.normal_,
        lambda t: t.data.mul_(2),
        lambda t: t[1:].T.detach().zero_(),
        lambda t: t.__setitem__(0, 0),
        lambda t: t.__imul__(2),
        lambda t: t.unbind()[0].zero_(),
        lambda t: torch.mul(torch.ones(5, 7), 2, out=t),
        lambda t: torch._foreach_zero_([t]),
        lambda t: setattr(t, "data", torch.zeros(5, 7)),
    ],
)
def test_an_edit_of_a_decoded_moment_is_refused(edit):
    opt, entry = int8_entry()
    before = snapshot(opt)
    with pytest.raises(firmstep.InvalidState, match="assign to its key"):
        edit(entry["exp_avg"])
    assert_same(snapshot(opt), before)


def test_a_decoded_moment_is_otherwise_a_tensor():
    opt, entry = int8_entry()
    moment, expected = entry.get("exp_avg"), opt.state_dict(state_dtype="float32")["state"][0]
    assert "exp_avg" in entry and "max_exp_avg_sq" not in entry and repr(moment)
    torch.save(moment, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for same in (moment.clone(), moment + 0, copy.deepcopy(moment), loaded):
        assert_same(same.mul_(1), expected["exp_avg"])
    assert not moment.numpy().flags.writeable
    (params_of(opt)[0] * moment).sum().backward()
    entry["exp_avg"], entry["exp_avg_sq"] = moment * 0, entry["exp_avg_sq"]
    opt.zero_grad()
    opt.step()
    assert not entry["exp_avg"].any()
    assert_same(entry["exp_avg_sq"], expected["exp_avg_sq"])


@pytest.mark.parametrize(
    "reset", [lambda e: e.pop("momentum_buffer", None), lambda e: e.update(momentum_buffer=None)]
)
def test_int8_momentum_can_be_reset(reset):
    opt, entry = int8_entry(SGD, momentum=0.9)
    reset(entry)
    before = (p := params_of(opt)[0]).detach().clone()
    train(opt, [2])
    assert_close(p.detach(), before - 1e-3 * p.grad)


# ---- Saving and loading ----


@each_dtype
def test_a_count_beyond_float32_is_saved_exactly(state_dtype):
    opt = AdamW(parameters([(40,)]), state_dtype=state_dtype)
    train(opt, [0])
    opt.state[params_of(opt)[0]]["step"] = 2**24 - 1
    train(opt, range(102))
    loaded = AdamW(copy.deepcopy(params_of(opt)), state_dtype=state_dtype)
    loaded.load_state_dict(copy.deepcopy(opt.state_dict()))
    copies = [opt, loaded, copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))]
    for each in copies:
        train(each, range(2))
        each.add_param_group({"params": parameters([(2,)])})
        train(each, range(2))
        assert each.state_dict()["state"][0]["step"].item() == 2**24 + 105
        assert each.state_dict(state_dtype="float32")["state"][0]["step"].item() == 2**24 + 105
        assert_same(snapshot(each), snapshot(opt))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("source", STATE_DTYPES)
@pytest.mark.parametrize("target", STATE_DTYPES)
def test_a_moment_of_several_pieces_converts_as_a_whole_one(source, target, transposed):
    (p,) = parameters([(701, 503)])
    p.data = p.data.T.contiguous().T if transposed else p.data
    reference = firmstep.AdamW([p.detach().numpy().copy()], state_dtype=source)
    train(opt := AdamW([p], state_dtype=source), [0])
    reference.step([p.grad.numpy()])
    converted = firmstep.AdamW([p.detach().numpy().copy()], state_dtype=target)
    converted.restore(reference.checkpoint(), convert_state=True)
    (loaded := AdamW([p], state_dtype=target)).load_state_dict(opt.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        expected = torch.tensor(converted.state[0][key])
        assert torch.equal(loaded.state[p][key].float(), expected)


def test_a_load_takes_little_memory_beyond_the_budget():
    output = run_python("""
    import copy, re, torch, firmstep.torch
    def resident(field):
        return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
    p = torch.nn.Parameter(torch.zeros(4000, 4000).T)
    p.grad = torch.ones_like(p)
    opts = [firmstep.torch.AdamW([p], state_dtype=d) for d in ("int8", "bfloat16", "float32")]
    for opt in opts:
        opt.step()
    for source, target in [(0, 1), (2, 0), (1, 0), (0, 2), (0, 0)]:
        saved = copy.deepcopy(opts[source].state_dict())
        open("/proc/self/clear_refs", "w").write("5")  # starts the peak afresh
        before = resident("VmRSS")
        opts[target].load_state_dict(saved)
        print(resident("VmHWM") - before)
    """)
    assert [mib < 20 for mib in map(int, output.split())] == [True] * 5, output


def through_distributed_checkpoint(folder, saving, loading, **options):
    """Returns the optimizer that saved, and the one that loaded."""
    options, models = distributed.StateDictOptions(**options), []
    for make in (saving, loading):
        torch.manual_seed(0)
        models.append((model := torch.nn.Linear(9, 5), make(model.parameters())))
    train(models[0][1], range(3))
    dcp.save(
        distributed.get_optimizer_state_dict(*models[0], options=options), checkpoint_id=folder
    )
    saved = distributed.get_optimizer_state_dict(*models[1], options=options)
    dcp.load(saved, checkpoint_id=folder)
    distributed.set_optimizer_state_dict(*models[1], saved, options=options)
    return [opt for _, opt in models]


@pytest.mark.filterwarnings("ignore:torch.distributed")
@each_dtype
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_distributed_checkpoints(tmp_path, kind, settings, flatten, state_dtype):
    def make(params):
        return getattr(firmstep.torch, kind)(params, state_dtype=state_dtype, **settings)

    both = through_distributed_checkpoint(
        tmp_path, make, make, flatten_optimizer_state_dict=flatten
    )
    assert_same(*(snapshot(opt)[1] for opt in both))


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("source", STATE_DTYPES)
@pytest.mark.parametrize("target", STATE_DTYPES)
def test_distributed_checkpoints_convert_or_fail_as_the_manual_says(tmp_path, source, target):
    makers = [lambda p, dtype=dtype: AdamW(p, state_dtype=dtype) for dtype in (source, target)]
    if source != target and "int8" in (source, target):
        with pytest.raises(
            firmstep.InvalidArgument if source == "int8" else dcp.CheckpointException
        ):
            through_distributed_checkpoint(tmp_path, *makers)
    else:
        saver, loader = through_distributed_checkpoint(tmp_path, *makers)
        for key in ("exp_avg", "exp_avg_sq"):
            first, second = (opt.state[params_of(opt)[0]][key] for opt in (saver, loader))
            assert torch.equal(first.to(second.dtype), second)


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_distributed_checkpoints_with_a_schedule_or_with_sgd(tmp_path):
    schedule = firmstep.CosineSchedule(warmup_steps=2, total_steps=9)
    makers = [lambda params: AdamW(params, schedule=schedule)] * 2
    _, loader = through_distributed_checkpoint(tmp_path / "a", *makers)
    train(loader, [3])
    assert loader.param_groups[0]["lr"] == schedule.lr_at(4, 1e-3)
    with pytest.raises(KeyError, match="schedule"):
        through_distributed_checkpoint(tmp_path / "b", *makers, flatten_optimizer_state_dict=True)
    makers = [lambda p, d=d: SGD(p, momentum=0.9, state_dtype=d) for d in ("float32", "bfloat16")]
    with pytest.raises(dcp.CheckpointException, match="step"):
        through_distributed_checkpoint(tmp_path / "c", *makers)


def test_values_that_were_read_into_the_live_tensors_are_checked_by_the_load():
    train(opt := AdamW(parameters()), [0])
    saved = opt.state_dict()
    saved["state"][0]["exp_avg_sq"].fill_(-1)
    with pytest.raises(firmstep.InvalidArgument, match="negative"):
        opt.load_state_dict(saved)


@pytest.mark.parametrize("value", [{}, 0, "int8", [0.0]])
def test_momentum_that_is_no_tensor_is_not_a_fresh_start(value):
    train(opt := SGD(parameters(), momentum=0.9), [0])
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][0]["momentum_buffer"] = value
    with pytest.raises(firmstep.InvalidArgument, match="no tensor under 'momentum_buffer'"):
        opt.load_state_dict(saved)
