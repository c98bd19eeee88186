"""Stepping during backward, with the user's own code in backward and around the step."""

from functools import wraps

import lightning
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import firmstep
from firmstep.torch import AdamW
from torch_adapter.backward import WRAPPERS, ordinary, per_tensor, run_layers, with_side_use
from torch_adapter.twins import TiedModel, assert_same, snapshot, tokens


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
        (hook_with(lambda w: torch.ones(1) if w.grad is None else w.grad), True),
        (hook_with(lambda w: torch.cat([w, w])), True),
        (hook_with(lambda w: torch.tensor(w.tolist())), True),
    ],
)
def test_code_that_would_get_the_new_weight_or_no_gradient_is_refused(use, wait):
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
