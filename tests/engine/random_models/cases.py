"""Makes a random model from a seed, and checks all that is promised of its programs."""

import copy
import tempfile
from contextlib import nullcontext

import onnx
import torch
from torch import nn
from torch.nn import functional as F

import firmstep
from engine.compare import assert_matches_torch
from engine.plans import Planner, small_scale
from engine.random_models import onnx_steps, torch_steps
from engine.random_models.chains import Chain, Draft, MixingStep, Step

FRONT_ENDS = {"torch": torch_steps, "onnx": onnx_steps}
LOSSES = {"mse": F.mse_loss, "l1": F.l1_loss, "cross_entropy": F.cross_entropy}
BACKENDS = firmstep.backends()
TOLERANCE = 2e-4


class Case:
    """With `length`, the chain is cut short, which helps to find the step at fault."""

    def __init__(self, front_end, seed, wide=False, length=None):
        self.front_end, self.wide = front_end, wide
        self.draft = d = Draft(seed, wide)
        steps, own_loss = FRONT_ENDS[front_end], front_end == "torch" and d.flip(0.6)
        self.declared_rows = d.choice(["N", "N", 1, 1, len(d.x)])
        wanted = d.randint(2, 14)
        while len(d.steps) < (length or wanted):
            d.add(d.choice(steps.KINDS if d.steps or d.flip() else [steps.scale])(d))
        self.loss = None if own_loss else d.choice([*LOSSES])
        if self.loss == "cross_entropy" and d.x.ndim > 2:
            d.add(Step("x.flatten(1)", "z = Flatten(x)"))
        if self.loss == "cross_entropy":  # or else a last Softmax would count as the loss's own
            classes, inputs = 1 + d.size(), d.x.shape[1]
            d.add(Step("x @ w", "z = MatMul(x, w)", w=d.weight(inputs, classes, inputs=inputs)))
        self.model, self.batch = Chain(d.steps, own_loss), [d.values[0], d.indices]
        if self.loss == "cross_entropy":
            self.batch.append(torch.randint(d.x.shape[1], (len(d.x),)))
        elif self.loss:
            self.batch.append(torch.randn(d.x.shape))
        self._freeze_some()

    def _freeze_some(self):
        """Half of them get values that bfloat16 holds, so that they are stored in it."""
        d, weights = self.draft, [*self.model.parameters()]
        share = d.choice([0, 0, 0.3, 0.6])
        for weight in weights:
            if d.flip(share):
                weight.requires_grad_(False)
                weight.data = weight.data.bfloat16().float() if d.flip() else weight.data

    def __str__(self):
        inputs = f"{tuple(self.batch[0].shape)}, declared as {self.declared_rows}"
        return f"{self.model}\nx: {inputs}, loss: {self.loss}, trained: {self.trained()}"

    def trained(self):
        return [name for name, weight in self.model.named_parameters() if weight.requires_grad]

    def is_a_fair_test(self):
        """It has gradients, and they hardly move when the weights or the rounding change a little.

        Otherwise float32 cannot be expected to agree with float64, as on a kink.
        """
        model, (x, indices) = copy.deepcopy(self.model).eval(), self.batch[:2]
        model.own_loss = False
        if model(x, indices).equal(model(x.cos(), indices)):  # `predict` may then take no input
            return False
        if model(x[:3], indices[:3]).shape[1:] != model(x, indices).shape[1:]:
            return False  # a broadcast has put the rows on two axes
        for rows in (len(self.batch[0]), 3, 1):
            exact = self._gradients(rows, torch.float64, 0)
            if not exact:
                return rows == 1 < len(x)  # which batch norm refuses
            scale = max(g.abs().max() for g in exact)
            for other in (self._gradients(rows, torch.float32, n) for n in (0, 2e-7)):
                error = max((a - b).abs().max() for a, b in zip(exact, other, strict=True))
                if not (scale > 1e-4 and error <= 0.02 * TOLERANCE * scale):
                    return False
        return True

    def _gradients(self, rows, dtype, noise):
        model = copy.deepcopy(self.model).to(dtype)
        x, indices, *targets = (
            t[:rows].to(dtype if t.is_floating_point() else t.dtype) for t in self.batch
        )
        for tensor in (x := x.clone(), *model.parameters()):
            tensor.data *= 1 + noise * torch.randn_like(tensor)
        try:
            output = model(x, indices)
        except ValueError:
            return []
        loss = LOSSES[self.loss](output, *targets) if self.loss else output[0]
        if loss.requires_grad:
            loss.backward()
        return [weight.grad for weight in model.parameters() if weight.grad is not None]

    def planner(self):
        if self.front_end == "torch":
            return Planner(self.model, self.batch, loss=self.loss)
        with tempfile.TemporaryDirectory() as folder:
            shape, path = self.batch[0].shape[1:], f"{folder}/chain.onnx"
            onnx.save(onnx_steps.to_onnx(self.model, shape, self.declared_rows), path)
            return Planner(path, self.batch, loss=self.loss, train=self.trained())

    def add_dropout(self):
        steps, at = self.model.steps, self.draft.randrange(len(self.model.steps))
        steps[at] = _Then(steps[at], nn.Dropout(0.3))

    def check(self):
        """It trains as in torch. With dropout, only its own programs can be compared."""
        program, reference = self._check_bits(), LOSSES.get(self.loss)
        any_rows = not program.image.notes["fixed rows"]
        assert any_rows or any(isinstance(step, MixingStep) for step in self.draft.steps)
        assert_matches_torch(
            program, self.model, self.batch, None, reference, None, any_rows, TOLERANCE
        )
        if self.front_end == "torch" and self.draft.flip(0.2):
            self.add_dropout()
            self._check_bits()

    def _check_bits(self):
        """They are the same for any budget, threads and backend. Returns the smallest program."""
        d, planner = self.draft, self.planner()
        threads, rows = d.choice([1, 2, 3, 8]), len(self.batch[0])
        with small_scale() if not self.wide and d.flip(0.7) else nullcontext():
            fastest, least = planner.plan(None, threads), planner.refusal(0, threads).required
            assert least <= fastest.plan.nbytes
            budgets = d.randint(least, fastest.plan.nbytes), least
            programs = [planner.plan(budget, threads) for budget in budgets]
            forced = planner.keeping(lambda: d.flip(0.3), threads)
        assert all(p.plan.nbytes <= budget for p, budget in zip(programs, budgets, strict=True))
        for program in (fastest, forced, *programs):
            for count in {rows, d.randint(1, rows)}:
                backend = BACKENDS[int(d.random() * len(BACKENDS))]  # one draw on any machine
                planner.assert_same_bits(program, count, d.randint(1, 3), backend)
        return programs[-1]


class _Then(nn.Sequential):
    """One step, so that those after it still find earlier values by their number."""

    def forward(self, values, indices):
        return self[1](self[0](values, indices))
