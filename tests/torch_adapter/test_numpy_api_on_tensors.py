"""The NumPy API on torch's tensors, which can move, be lazy, and be part of a graph."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import firmstep
from firmstep import SGD, Checkpoint, InvalidArgument, Session

STALE_GRAPH = "modified by an inplace operation"


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))


def backward(net, seed):
    net.zero_grad(set_to_none=False)
    x = torch.randn(4, 300, generator=torch.Generator().manual_seed(seed))
    net(x).square().mean().backward()
    return {name: p.grad for name, p in net.named_parameters()}


def assert_same(net, twin):
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=1e-7)


def replace_data(net):
    for p in net.parameters():
        p.data = p.data.clone()


def reallocate(net):
    for p in net.parameters():
        values = p.detach().clone()
        p.untyped_storage().resize_(0)
        p.untyped_storage().resize_(p.nbytes + 4096)
        p.data.copy_(values)


def trade_places(net):
    first, second = net[0].weight, net[1].weight
    values = first.data.clone(), second.data.clone()
    first.data, second.data = second.data.copy_(values[0]), first.data.copy_(values[1])


def flatten(net):
    flat = torch.nn.utils.parameters_to_vector(net.parameters())
    torch.nn.utils.vector_to_parameters(flat, net.parameters())


MOVES = [
    torch.nn.Module.share_memory,
    replace_data,
    reallocate,
    trade_places,
    flatten,
]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("way", ["step", "bind", "session", "accumulate"])
def test_training_follows_tensors_that_move(move, way):
    net, twin = model(), model()
    params = dict(net.named_parameters())
    opt = SGD(dict(net[:1].named_parameters()), lr=0.1, momentum=0.9, budget="4MiB")
    opt.add_group(dict(net[1:].named_parameters()))
    reference = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    module = SimpleNamespace(parameters=params, forward_backward=lambda s: (0, backward(net, s)))
    session = Session(module, opt, accumulate=2 if way == "accumulate" else 1)
    opt.bind(backward(net, 0))
    for seed in range(4):
        if seed == 2:
            move(net)
        if way in ("step", "bind"):
            gradients = backward(net, seed)
            opt.step(gradients if way == "step" else None)
        else:
            session.train_step(seed)
            session.flush()
        backward(twin, seed)
        reference.step()
    assert_same(net, twin)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("use", ["params", "save", "checkpoint", "load", "restore"])
def test_checkpoints_follow_tensors_that_move(tmp_path, move, use):
    net, path = model(), tmp_path / "c"
    opt = SGD(dict(net[:2].named_parameters()), frozen=dict(net[2:].named_parameters()))
    opt.save(path)
    before = opt.checkpoint()
    move(net)
    for p in net.parameters():
        p.data.add_(1)
    if use in ("load", "restore"):
        opt.load(path) if use == "load" else opt.restore(before)
        assert_same(net, model())
        return
    if use == "save":
        opt.save(path)
    seen = firmstep.load_checkpoint(path) if use == "save" else opt
    seen = opt.checkpoint() if use == "checkpoint" else seen
    for name, tensor in {**seen.params, **seen.frozen}.items():
        assert torch.equal(torch.as_tensor(tensor), net.get_parameter(name))


def test_a_session_saves_and_loads_a_buffer_that_has_moved(tmp_path):
    params, mean = {"w": torch.ones(2)}, torch.zeros(100_000)
    opt = SGD(params)
    Session(SimpleNamespace(parameters=params, buffers={"mean": mean}, forward_backward=0), opt)
    mean.share_memory_().fill_(7)
    opt.save(tmp_path / "c")
    mean.zero_()
    opt.load(tmp_path / "c")
    assert (mean == 7).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.untyped_storage().resize_(0), "freed or shrunk"),
        (lambda w: w.untyped_storage().resize_(8), "freed or shrunk"),
        (lambda w: setattr(w, "data", w.double()), "float32"),
        (lambda w: setattr(w, "data", torch._neg_view(w)), "lazily"),
        (lambda w: w.t_(), "layout"),
        (lambda w: w.resize_(400, 300), "shape"),
    ],
)
def test_a_change_that_cannot_be_followed_is_refused_until_it_is_undone(tmp_path, change, cause):
    w, g = torch.ones(300, 300), torch.ones(300, 300)
    opt = SGD({"w": w}, lr=0.25)
    opt.save(path := tmp_path / "c")
    change(w)
    for use in (lambda: opt.step([g]), lambda: opt.save(path), lambda: opt.load(path)):
        with pytest.raises(InvalidArgument, match=f"torch has changed.*'w'.*({cause})"):
            use()
    w.data = torch.ones(300, 300)
    opt.step([g])
    assert (w == 0.75).all() and opt.step_count == 1


def test_a_tensor_that_returns_to_its_old_place_is_trained_there():
    w = torch.ones(3, 3)
    opt = SGD([w], lr=0.25)
    w.t_()
    with pytest.raises(InvalidArgument, match="layout"):
        opt.step([torch.ones(3, 3)])
    w.t_()
    opt.step([torch.ones(3, 3)])
    assert (w == 0.75).all()


@pytest.mark.parametrize("role", ["parameter", "gradient", "frozen tensor"])
@pytest.mark.parametrize("view", [np.asarray, memoryview])
def test_an_array_that_torch_has_left_behind_is_refused(tmp_path, role, view):
    tensors = {name: torch.ones(100_000) for name in ("parameter", "gradient", "frozen tensor")}
    w, g, f = (view(tensor.numpy()[1:]) for tensor in tensors.values())
    opt = SGD({"w": w}, frozen={"f": f})
    opt.bind({"w": g})
    tensors[role].share_memory_()
    with pytest.raises(InvalidArgument, match=f"{role} '.' views memory that torch has freed"):
        opt.save(tmp_path / "c") if role == "frozen tensor" else opt.step()


def unwritten_zeros():
    p = torch.ones(100_000, requires_grad=True)
    torch.sgn(p).sum().backward()
    return p.grad


def negated():
    return torch.complex(torch.zeros(100_000), torch.arange(100_000.0)).conj().imag


@pytest.mark.parametrize("lazy", [unwritten_zeros, negated])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_lazy_gradient_or_batch_gives_its_values(lazy, accumulate):
    module = SimpleNamespace(parameters={"w": torch.zeros(100_000)})
    module.forward_backward = lambda g: (0, {"w": g})
    session = Session(module, SGD(module.parameters, lr=1), accumulate=accumulate)
    gradient = lazy()
    np.full(100_000, 9, np.float32)  # what stray memory would hold
    session.train_step(gradient)
    session.fit([[gradient]])
    assert torch.equal(module.parameters["w"], -2 * gradient.clone())


def freed():
    tensor = torch.ones(100_000)
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    return FakeTensorMode().from_tensor(torch.ones(100_000))


@pytest.mark.parametrize("odd", [unwritten_zeros, negated, freed, fake])
def test_a_tensor_whose_memory_does_not_hold_its_values_is_never_kept(tmp_path, odd):
    opt = SGD({"w": torch.ones(100_000)})
    uses = [
        lambda: SGD({"w": odd()}),
        lambda: SGD(opt.params, frozen={"f": odd()}),
        lambda: opt.bind({"w": odd()}),
        lambda: opt.save(tmp_path / "c", frozen={"f": odd()}),
        lambda: opt.restore(Checkpoint(params={"w": odd()})),
    ]
    if odd in (freed, fake):
        uses.append(lambda: opt.step([odd()]))
    for use in uses:
        with pytest.raises(InvalidArgument, match=r"'[wf]'.*(lazily|freed|may not hold)"):
            use()


def test_a_gradient_inside_a_function_transform_is_refused():
    opt = SGD([torch.ones(3)])
    with pytest.raises(InvalidArgument, match="no memory"):
        torch.func.functionalize(lambda x: opt.step([x + 1]))(torch.ones(3))


@pytest.mark.parametrize("given", [lambda w: w, torch.detach, lambda w: w.detach().numpy()])
@pytest.mark.parametrize("write", ["step", "bind", "load", "restore", "frozen"])
def test_a_graph_from_before_a_write_gives_torchs_usual_error(tmp_path, given, write):
    w, f = (torch.ones(3, requires_grad=True) for _ in range(2))
    opt, g = SGD({"w": given(w)}, frozen={"f": given(f)}), np.ones(3, np.float32)
    opt.save(tmp_path / "c")
    opt.bind([g])
    loss = (f if write == "frozen" else w).square().sum()
    if write in ("step", "bind"):
        opt.step([g] if write == "step" else None)
    else:
        opt.restore(opt.checkpoint()) if write == "restore" else opt.load(tmp_path / "c")
    with pytest.raises(RuntimeError, match=STALE_GRAPH):
        loss.backward()


def test_a_graph_stays_valid_while_its_weights_are_not_written(tmp_path):
    w, other = (torch.ones(3, requires_grad=True) for _ in range(2))
    opt = SGD({"w": w, "other": other}, nonfinite="skip")
    loss = w.square().sum()
    opt.step({"other": torch.ones(3)})
    opt.step({"w": torch.full((3,), torch.nan)})
    opt.save(tmp_path / "c")
    loss.backward()
    assert w.grad.tolist() == [2, 2, 2]
