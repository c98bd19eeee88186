"""Stepping during backward."""

import pytest
import torch

import firmstep
from firmstep.torch import AdamW
from torch_adapter.backward import ordinary, per_tensor, with_gradients
from torch_adapter.twins import KINDS, STATE_DTYPES, TiedModel, assert_same, snapshot, tokens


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
        p.register_hook(lambda _: held.append(len(with_gradients(model.parameters()))))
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
