"""What a torch user relies on, compared with torch's own optimizers."""

import doctest

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import firmstep
from firmstep.torch import SGD, AdamW, _algorithms
from torch_adapter.twins import (
    KINDS,
    TiedModel,
    Twins,
    assert_close,
    assert_same,
    give_gradients,
    parameters,
    params_of,
    tokens,
    train,
)

each_kind = pytest.mark.parametrize(("kind", "settings"), KINDS)


def two_groups(params):
    return [{"params": params[:2], "weight_decay": 0.3}, {"params": params[2:], "lr": 0.01}]


def test_docstring():
    assert doctest.testmod(_algorithms) == (0, 6)


@each_kind
def test_groups(kind, settings):
    Twins(kind, arrange=two_groups, **settings).train(20)


@each_kind
def test_empty_and_scalar_tensors(kind, settings):
    Twins(kind, shapes=[(0,), (3, 0), (), (4,)], **settings).train()


def test_state_appears_with_the_first_step_and_stays_live():
    (p,) = parameters([(3,)])
    opt = AdamW([p])
    assert not opt.state
    train(opt, [0])
    step, moment = opt.state[p]["step"], opt.state[p]["exp_avg"]
    expected = 0.9 * moment
    train(opt, [1])
    assert step == 2
    assert_close(moment, expected + 0.1 * p.grad)


def test_plain_sgd_keeps_no_state():
    twins = Twins("SGD", weight_decay=0.1)
    twins.train()
    assert not twins.ours.state


@each_kind
def test_gradients_that_come_and_go(kind, settings):
    twins = Twins(kind, **settings)
    for step in range(17):
        for opt in twins:
            give_gradients(params_of(opt), step)
            for index, p in enumerate(params_of(opt)):
                p.grad = p.grad if step >> index & 1 else None
            opt.step()
        twins.compare()


LAYOUTS = {
    "transposed": lambda g: g.T.contiguous().T,
    "strided": lambda g: g.repeat_interleave(2, 1)[:, ::2],
    "broadcast": lambda g: g[:1].expand_as(g),
    "parameter": nn.Parameter,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_laid_out_unlike_its_parameter(layout):
    twins = Twins(shapes=[(4, 6), (6, 6)])
    for step in range(4):
        for opt in twins:
            give_gradients(params_of(opt), step)
            p = params_of(opt)[step % 2]
            p.grad = LAYOUTS[layout](p.grad)
            opt.step()
        twins.compare()


def test_a_gradient_that_autograd_leaves_negated():
    twins = Twins(shapes=[(), ()])
    for opt in [*twins] * 3:
        opt.zero_grad()
        real, imaginary = params_of(opt)
        (torch.complex(real, imaginary).conj() * (2 + 3j)).abs().backward()
        assert imaginary.grad.is_neg()
        opt.step()
    twins.compare()


@each_kind
def test_a_gradient_that_autograd_gives_no_memory(kind, settings):
    twins = Twins(kind, weight_decay=0.1, **settings)
    for step in range(4):
        for opt in twins:
            opt.zero_grad()
            first, *others = params_of(opt)
            sum(
                x.sum() for x in [(torch.sgn if step % 2 else torch.sin)(first), *others]
            ).backward()
            assert bool(first.grad.data_ptr()) != bool(step % 2)
            first.grad = first.grad if opt is twins.ours else first.grad.clone()
            opt.step()
        twins.compare()
    twins.ours.zero_grad()
    twins.ours.backward_and_step_per_tensor(torch.sgn(params_of(twins.ours)[0]).sum())
    assert twins.ours.last_step == (0, True)


def test_weights_at_an_odd_address():
    """As from_pretrained leaves those of distilgpt2."""

    def misalign(params):
        for p in params:
            memory = bytearray(b"x" + p.detach().numpy().tobytes())
            p.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(p.shape)
        return params

    Twins(arrange=misalign).train()
    first = misalign(parameters())[0]
    with pytest.raises(firmstep.InvalidArgument, match="shares memory"):
        AdamW([first, nn.Parameter(first.data)])


def test_gradient_set_by_hand_on_a_plain_tensor():
    weights = torch.ones(3)
    opt = SGD([weights], lr=0.5)
    weights.grad = torch.tensor([1.0, 2, 3])
    opt.step()
    assert weights.tolist() == [0.5, 0, -0.5]


def test_tied_weights_with_a_closure_and_zero_grad():
    results = []
    for kind in (AdamW, torch.optim.AdamW):
        model = TiedModel()
        opt = kind(model.named_parameters(), lr=0.01)

        def closure(opt=opt, model=model):
            opt.zero_grad(set_to_none=False)
            loss = model(tokens(0))
            loss.backward()
            return loss

        with torch.no_grad():
            results.append([opt.step(closure) for _ in range(10)])
    assert_close(*results)


def test_hooks_run_in_order():
    opt, calls = AdamW(parameters()), []
    for moment in ("pre", "post"):
        for event in ("step", "state_dict", "load_state_dict"):
            name = f"{event}_{moment}"
            getattr(opt, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    train(opt, [0])
    opt.load_state_dict(opt.state_dict())
    events = ("step", "state_dict", "load_state_dict")
    assert calls == [f"{event}_{moment}" for event in events for moment in ("pre", "post")]


def test_global_hooks_and_the_profiler_see_the_step():
    opt, calls = AdamW(parameters()), []
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *arguments: calls.append(arguments)):
            opt.step()
    assert calls == [(opt, (opt,), {})] * 2
    with torch.autograd.profiler.profile() as profile:
        opt.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.function_events]


def test_autograd_sees_the_update():
    stepped, idle = parameters([(3,), (3,)])
    opt = AdamW([stepped, idle])
    stale, fine = (stepped**2).sum(), (idle**2).sum()
    give_gradients([stepped], 0)
    opt.step()
    fine.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


SCHEDULERS = [
    lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.8),
    lambda o: schedulers.StepLR(o, 2),
    lambda o: schedulers.MultiStepLR(o, [2, 5]),
    lambda o: schedulers.ConstantLR(o),
    lambda o: schedulers.LinearLR(o, 0.3, 0, 7),
    lambda o: schedulers.ExponentialLR(o, 0.7),
    lambda o: schedulers.PolynomialLR(o, 6, 2),
    lambda o: schedulers.CosineAnnealingLR(o, 6),
    lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    lambda o: schedulers.CyclicLR(o, 0.001, 0.1, 3),
    lambda o: schedulers.OneCycleLR(o, 0.1, 10),
    lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [3]),
    lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 2)]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.001, 4),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", SCHEDULERS)
@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)])
@each_kind
def test_every_scheduler(kind, settings, lr, make):
    twins = Twins(kind, arrange=two_groups, lr=lr * 1, **settings)
    both = [make(opt) for opt in twins]
    for _ in range(9):
        twins.train(1)
        for scheduler in both:
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))


def test_a_rate_that_rounding_took_below_zero_is_zero():
    twins = Twins()
    for opt in twins:
        opt.param_groups[0]["lr"] = -1e-18
    twins.train()


def test_settings_changed_in_place():
    betas = torch.tensor(0.9), torch.tensor(0.99)
    twins = Twins(betas=betas, lr=torch.tensor(0.05))
    twins.train()
    for opt in twins:
        opt.param_groups[0]["betas"][0].fill_(0.5)
        opt.param_groups[0]["lr"].mul_(0.5)
    twins.train()
    for opt in twins:
        opt.param_groups[0]["betas"] = [0.8, 0.9]
    twins.train()
    for opt in twins:
        opt.param_groups[0]["betas"][1] = 0.7
    twins.train()


def test_firmstep_schedule_resumes():
    def make():
        schedule = firmstep.LinearSchedule(warmup_steps=2, total_steps=8)
        return AdamW(parameters(), lr=0.1, schedule=schedule)

    opt, reference = make(), torch.optim.AdamW(parameters())
    for step, lr in enumerate([0, 0.05, 0.1, 0.1 * 5 / 6, 0.1 * 4 / 6]):
        reference.param_groups[0]["lr"] = lr
        train(reference, [step])
        train(opt, [step])
    assert_close(params_of(opt), params_of(reference))
    resumed = make()
    resumed.load_state_dict(opt.state_dict())
    train(resumed, [5])
    assert resumed.param_groups[0]["lr"] == pytest.approx(0.1 * 2 / 6)
    assert "schedule" not in resumed.state_dict()["param_groups"][0]


def test_grad_scaler_skips_overflow():
    results = []
    for kind in (AdamW, torch.optim.AdamW):
        model = TiedModel()
        opt, scaler = kind(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
        for step in range(5):
            opt.zero_grad()
            scaler.scale(model(tokens(step)) * (torch.inf if step == 2 else 1)).backward()
            scaler.step(opt)
            scaler.update()
        results.append([*model.parameters(), scaler.get_scale(), opt.state_dict()["state"]])
    assert_close(*results)


def test_clipping_equals_clip_grad_norm():
    twins = Twins("SGD", momentum=0.9, options={"max_grad_norm": 100.0})
    twins.ours.max_grad_norm = 0.5
    for step in range(4):
        train(twins.ours, [step])
        give_gradients(params_of(twins.theirs), step)
        norm = nn.utils.clip_grad_norm_(params_of(twins.theirs), 0.5)
        twins.theirs.step()
        assert twins.ours.last_step == (pytest.approx(float(norm)), True)
    twins.compare()


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_same_bits_as_the_numpy_optimizer(state_dtype):
    options = {"variant": "huggingface", "correct_bias": False, "state_dtype": state_dtype}
    params, arrays = parameters(), [p.detach().numpy() for p in parameters()]
    opt, reference = AdamW(params, **options), firmstep.AdamW(arrays, **options)
    for step in range(5):
        train(opt, [step])
        reference.step([p.grad.numpy() for p in params])
    assert_same([p.detach() for p in params], list(map(torch.from_numpy, arrays)))
    assert_same(opt.state[params[0]]["exp_avg"], torch.tensor(reference.state[0]["exp_avg"]))


def test_step_inside_torch_compile():
    twins = Twins()
    step = torch.compile(lambda: twins.ours.step(), backend="eager")
    for seed in range(3):
        give_gradients(params_of(twins.ours), seed)
        step()
        train(twins.theirs, [seed])
    twins.compare()
