"""Stepping during backward."""

from functools import partial, wraps

import lightning
import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import firmstep
from firmstep.torch import AdamW, _backward
from torch_adapter.twins import KINDS, STATE_DTYPES, TiedModel, assert_same, snapshot, tokens

per_tensor = firmstep.torch.Optimizer.backward_and_step_per_tensor


def ordinary(opt, loss):
    loss.backward()
    opt.step()
    opt.zero_grad()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_equals_the_ordinary_step(kind, settings, state_dtype):
    """With tied weights, a scheduler, accumulation and a layer that is unfrozen on the way."""

    def run(finish):
        model = TiedModel()
        model.body[0].requires_grad_(False)
        unreached = torch.nn.Parameter(torch.ones(3))
        params = [*model.parameters(), unreached]
        opt = getattr(firmstep.torch, kind)(params, lr=0.05, state_dtype=state_dtype, **settings)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
        for step in range(6):
            model.body[0].requires_grad_(step > 1)
            if step % 2:
                (model(tokens(100 + step)) + unreached.sum()).backward()
            finish(opt, model(tokens(step)))
            scheduler.step()
            assert all(p.grad is None for p in params)
        return snapshot(opt), opt.last_step.grad_norm

    expected, norm = run(ordinary)
    got, got_norm = run(per_tensor)
    assert_same(got, expected)
    assert got_norm == pytest.approx(norm)


def test_each_gradient_is_freed_before_the_next_arrives():
    model = TiedModel()
    opt, held = AdamW(model.parameters()), []
    for p in model.parameters():
        p.register_hook(lambda _: held.append(sum(q.grad is not None for q in model.parameters())))
    opt.backward_and_step_per_tensor(model(tokens(0)))
    assert held == [0] * 7


def test_the_two_gradients_of_a_tied_weight_are_added_in_place():
    model, seen = TiedModel(), []
    opt, loss = AdamW(model.parameters()), model(tokens(0))
    output_layer = loss.grad_fn.next_functions[0][0].next_functions[0][0]
    output_layer.register_hook(lambda gradients, _: seen.append(gradients[1].data_ptr()))
    model.head.weight.register_hook(lambda total: seen.append(total.data_ptr()))
    opt.backward_and_step_per_tensor(loss)
    assert seen[0] == seen[1]


def test_clipping_is_refused():
    model = TiedModel()
    opt = AdamW(model.parameters(), max_grad_norm=1)
    before = snapshot(opt)
    with pytest.raises(firmstep.InvalidArgument, match="max_grad_norm"):
        opt.backward_and_step_per_tensor(model(tokens(0)))
    assert_same(snapshot(opt), before)


def spoiled_model(**options):
    model = TiedModel()
    hook = model.body[2].weight.register_hook(lambda gradient: gradient * torch.nan)
    return model, AdamW(model.named_parameters(), **options), hook


def test_a_refusal_stops_at_its_tensor():
    model, opt, hook = spoiled_model()
    before = model.body[2].weight.detach().clone()
    with pytest.raises(firmstep.NonFiniteGradient, match=r"'body\.2\.weight'"):
        opt.backward_and_step_per_tensor(model(tokens(0)))
    assert_same(model.body[2].weight.detach(), before)
    hook.remove()
    opt.backward_and_step_per_tensor(model(tokens(0)))
    assert [opt.state[model.body[layer].weight]["step"] for layer in (0, 2, 3)] == [1, 1, 2]
    model(tokens(0)).backward()  # and no hook is left behind
    assert all(p.grad is not None for p in model.parameters())


def test_skipping_leaves_out_one_tensor():
    model, opt, _ = spoiled_model(nonfinite="skip")
    opt.backward_and_step_per_tensor(model(tokens(0)))
    assert set(model.parameters()) - set(opt.state) == {model.body[2].weight}
    assert (opt.last_step.applied, opt.skipped_steps) == (False, 1)


# ---- Weights that backward reads after their gradient is complete ----


def run_layers(forward, finish, **keywords):
    """Also gives the most gradients that were waiting when another arrived."""
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(4))
    params, held = list(layers.parameters()), []
    opt = firmstep.torch.SGD(params, lr=0.5, momentum=0.9)
    for p in params:
        p.register_hook(lambda _: held.append(sum(q.grad is not None for q in params)))
    for _ in range(2):
        finish(opt, forward(layers, torch.randn(2, 2, 3, requires_grad=True)).sum(), **keywords)
    return snapshot(opt), max(held)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get):
        ctx.factor, ctx.shape = get(), x.shape
        return x * torch.as_tensor(ctx.factor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.as_tensor(ctx.factor), None


def under_no_grad(x, w):
    with torch.no_grad():
        factor = w[0] * 2
    return x * factor


def in_place_on_a_view(x, w):
    x = x + 1
    x[0].mul_(w.data[1])
    return x


SIDE_USES = {
    "detach": lambda x, w: x @ w.detach(),
    "data": lambda x, w: x @ w.data,
    "part of data": lambda x, w: x * w.data[2, 2],
    "numpy": lambda x, w: x @ torch.from_numpy(w.detach().numpy()),
    "no_grad": under_no_grad,
    "in place on a view": lambda x, w: in_place_on_a_view(x, w).sin(),
    "tensor in ctx": lambda x, w: Scale.apply(x, lambda: w.data[0]),
    "array in ctx": lambda x, w: Scale.apply(x, lambda: w.data[0].numpy()),
}
WRAPPERS = {
    "plain": lambda f, x: f(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
}


def with_side_use(use, wrap):
    def forward(layers, x):
        x = wrap(lambda x: use(x, layers[2].weight), layers[0](x))
        for layer in layers[1:]:
            x = wrap(layer, x.tanh())
        return x

    return forward


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("use", SIDE_USES.values(), ids=SIDE_USES)
def test_a_weight_is_not_updated_while_it_may_be_read(use, wrap):
    forward = with_side_use(use, wrap)
    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])


@pytest.mark.parametrize("use", ["data", "in place on a view"])
def test_only_that_weight_waits(use):
    assert run_layers(with_side_use(SIDE_USES[use], WRAPPERS["plain"]), per_tensor)[1] == 1


def test_only_that_weight_waits_for_a_custom_function_that_is_not_waited_for():
    forward = with_side_use(SIDE_USES["tensor in ctx"], WRAPPERS["plain"])
    got, held = run_layers(forward, per_tensor, wait_for_recomputation=False)
    assert_same(got, run_layers(forward, ordinary)[0])
    assert held == 1


@pytest.mark.parametrize("part", [slice(2, 4), slice(0, 5, 4)], ids=["one", "strided"])
def test_weights_side_by_side_in_one_buffer(part):
    flat, seen = torch.arange(1.0, 7), []
    params = [torch.nn.Parameter(torch.empty(0)) for _ in range(3)]
    x = torch.ones(2, requires_grad=True)
    y = x * flat[part]
    y.register_hook(lambda _: seen.extend(i for i, p in enumerate(params) if p.grad is not None))
    for p, data in zip(params, flat.split(2), strict=True):
        p.data = data
        y = y + p
    per_tensor(AdamW(params), y.sum())
    assert seen == [0, 1, 2]


def test_a_weight_and_a_constant_from_one_array():
    def run(finish):
        array = np.arange(1, 4, dtype=np.float32)
        first, last = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.from_numpy(array))
        opt = firmstep.torch.SGD([first, last], lr=0.5)
        finish(opt, (first * torch.from_numpy(array) + last).sum())
        return snapshot(opt)

    assert_same(run(per_tensor), run(ordinary))


def test_a_weight_inside_a_sparse_tensor():
    def use(x, w):
        places = torch.arange(3).expand(2, 3)
        diagonal = torch.sparse_coo_tensor(places, w.data[0], check_invariants=True)
        return torch.sparse.mm(diagonal, x.view(4, 3).T).T

    forward = with_side_use(use, WRAPPERS["plain"])
    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])


def test_waiting_weights_are_not_asked_about_at_every_layer(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(50)))
    asked, has_alias = [], _backward._has_alias
    monkeypatch.setattr(_backward, "_has_alias", lambda p: asked.append(p) or has_alias(p))
    x = WRAPPERS["checkpoint"](torch.sin, torch.ones(1, 2, requires_grad=True))
    per_tensor(AdamW(model.parameters()), model(x).sum())
    assert len(asked) == 100


def test_a_checkpoint_that_the_graph_hides_is_stopped():
    def forward(layers, x):
        hidden = partial(in_place_on_a_view, w=layers[1].weight)
        x = checkpoint(hidden, layers[0](x), use_reentrant=False)
        return layers[2](layers[1](x))

    with pytest.raises(RuntimeError, match="could not foresee"):
        run_layers(forward, per_tensor)
    run_layers(with_side_use(SIDE_USES["data"], WRAPPERS["checkpoint"]), per_tensor)  # no trace


def test_such_a_checkpoint_is_waited_for_if_it_holds_the_weight():
    def forward(layers, x):
        x = checkpoint(in_place_on_a_view, layers[0](x), layers[1].weight[:], use_reentrant=False)
        return layers[2](layers[1](x))

    expected = run_layers(forward, ordinary)[0]
    for wait in (True, False):
        assert_same(run_layers(forward, per_tensor, wait_for_recomputation=wait)[0], expected)


def test_checkpoints_need_not_be_waited_for():
    forward = with_side_use(lambda x, w: x.sin(), WRAPPERS["checkpoint"])
    got, held = run_layers(forward, per_tensor, wait_for_recomputation=False)
    assert_same(got, run_layers(forward, ordinary)[0])
    assert held == 0


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_layer_used_twice(wrap):
    def forward(layers, x):
        return wrap(layers[0], wrap(layers[0], x))

    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])
    if wrap is WRAPPERS["reentrant"]:
        with pytest.raises(firmstep.InvalidState, match="use_reentrant=False"):
            run_layers(forward, per_tensor, wait_for_recomputation=False)


# ---- The user's own code in backward, and around the step ----


def outside_ctx(x, w):
    class Times(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * w[0])
        backward = staticmethod(lambda ctx, gradient: gradient * w[0])

    return Times.apply(x)


def hook_with(read, alias=lambda w: w):
    def use(x, w):
        x, w = x + 1, alias(w)
        x.register_hook(lambda gradient: gradient * read(w).sum())
        return x

    return use


def in_a_module_hook(x, w):
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * w[0],))
    return module(x)


@pytest.mark.parametrize(
    "use",
    [
        outside_ctx,
        in_a_module_hook,
        hook_with(torch.sin, torch.detach),
        hook_with(torch.tensor, lambda w: w.detach().numpy()),
    ],
)
def test_code_that_reads_a_weight_gets_the_old_one(use):
    forward = with_side_use(use, WRAPPERS["plain"])
    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])


@pytest.mark.parametrize(
    ("use", "wait"),
    [
        (outside_ctx, False),
        (hook_with(torch.sin), True),
        (hook_with(lambda w: w.data), True),
        (hook_with(lambda w: torch.cat([w, w])), True),
        (hook_with(lambda w: torch.tensor(w.tolist())), True),
    ],
)
def test_code_that_would_get_the_new_weight_is_refused(use, wait):
    layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))
    opt = AdamW(layers.named_parameters())
    loss = with_side_use(use, WRAPPERS["plain"])(layers, torch.ones(3)).sum()
    with pytest.raises(firmstep.InvalidState, match=r"'2\.weight' after its update"):
        per_tensor(opt, loss, wait_for_recomputation=wait)
    assert {type(p) for p in layers.parameters()} == {torch.nn.Parameter}
    assert layers[0].weight not in opt.state


def run_tied(finish, prepare=lambda opt, weight: None, kind=firmstep.torch.SGD):
    model = TiedModel()
    opt = kind(model.parameters(), lr=0.5, momentum=0.9)
    _alive = prepare(opt, model.body[0].weight)
    for step in range(3):
        finish(opt, model(tokens(step)))
        assert all(p.grad is None for p in model.parameters())
    return snapshot(opt)


def clip(opt, *_):
    torch.nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], 0.01)


def mask(weight):
    weight.grad[0] = 0


def mask_after_accumulation(opt, weight):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: mask(weight))
    return node


def clip_after_accumulation(opt, weight):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: clip(opt))
    return node


def wrap_step(opt, weight):
    step = opt.step
    opt.step = wraps(step)(lambda *arguments: (clip(opt), step(*arguments)))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda opt, _: opt.register_step_pre_hook(clip),
        lambda opt, w: opt.register_step_post_hook(lambda *_: w.data.add_(w.grad)),
        lambda _, w: w.register_post_accumulate_grad_hook(mask),
        lambda opt, w: w.register_post_accumulate_grad_hook(lambda _: clip(opt)),
        mask_after_accumulation,
        clip_after_accumulation,
        wrap_step,
    ],
)
def test_hooks_have_their_usual_effect(prepare):
    assert_same(run_tied(per_tensor, prepare), run_tied(ordinary, prepare))
    assert not torch.equal(run_tied(ordinary)[0][1], run_tied(ordinary, prepare)[0][1])


def test_a_global_step_hook_has_its_usual_effect():
    with register_optimizer_step_pre_hook(clip):
        assert_same(run_tied(per_tensor), run_tied(ordinary))


def test_a_subclass_whose_step_calls_the_closure():
    class Clipping(firmstep.torch.SGD):
        def step(self, closure):
            closure()
            clip(self)
            super().step()

    expected = run_tied(ordinary, lambda opt, _: opt.register_step_pre_hook(clip))
    assert_same(run_tied(per_tensor, kind=Clipping), expected)


def test_a_subclass_that_wants_new_gradients_from_the_closure():
    class Twice(firmstep.torch.SGD):
        def step(self, closure):
            self.zero_grad()
            super().step(closure)

    with pytest.raises(firmstep.InvalidState, match="computed again"):
        run_tied(per_tensor, kind=Twice)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapped", [True, False])
def test_under_lightning(wrapped):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = TiedModel(), False

        def configure_optimizers(self):
            return firmstep.torch.SGD(self.parameters(), lr=0.5, momentum=0.9)

        def training_step(self, batch):
            opt = self.optimizers(use_pl_optimizer=wrapped)
            opt.backward_and_step_per_tensor(self.model(batch))
            assert opt.last_step.applied

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(list(map(tokens, range(3))), batch_size=None))
    assert_same(snapshot(trainer.optimizers[0]), run_tied(ordinary))
