"""Adam, AdamW, SGD and the schedules in float64, as the textbooks write them. No code is shared."""

import math

import numpy as np

import firmstep

DEFAULTS = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "amsgrad": False,
    "variant": "torch",
    "correct_bias": True,
    "momentum": 0,
    "dampening": 0,
    "nesterov": False,
    "maximize": False,
    "schedule": None,
}


def rate_factor(schedule, step):
    if schedule is None:
        return 1.0
    if step < schedule.warmup_steps:
        return step / schedule.warmup_steps
    if isinstance(schedule, firmstep.ConstantSchedule):
        return 1.0
    if step >= schedule.total_steps:
        return 0.0
    done = (step - schedule.warmup_steps) / (schedule.total_steps - schedule.warmup_steps)
    linear = isinstance(schedule, firmstep.LinearSchedule)
    return 1 - done if linear else (1 + math.cos(math.pi * done)) / 2


def adamw(w, g, state, lr, s):
    beta1, beta2 = s["betas"]
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
    if s["amsgrad"]:
        v = state["max_exp_avg_sq"] = np.maximum(state.get("max_exp_avg_sq", 0), v)
    c1, c2 = (1 - beta ** state["step"] if s["correct_bias"] else 1 for beta in s["betas"])
    if s["variant"] == "torch":
        return w - lr * s["weight_decay"] * w - lr * (m / c1) / (np.sqrt(v / c2) + s["eps"])
    w = w - lr * math.sqrt(c2) / c1 * m / (np.sqrt(v) + s["eps"])
    return w - lr * s["weight_decay"] * w


def adam(w, g, state, lr, s):
    return adamw(w, g + s["weight_decay"] * w, state, lr, s | {"weight_decay": 0})


def sgd(w, g, state, lr, s):
    g = g + s["weight_decay"] * w
    if not s["momentum"]:
        return w - lr * g
    b = g
    if "momentum_buffer" in state:
        b = s["momentum"] * state["momentum_buffer"] + (1 - s["dampening"]) * g
    state["momentum_buffer"] = b
    return w - lr * (g + s["momentum"] * b if s["nesterov"] else b)


class Reference:
    """Follows `kind`, one of firmstep's optimizers, on copies of the parameters."""

    def __init__(self, kind, params, max_grad_norm=None, **settings):
        self.update = {"adam": adam, "adamw": adamw, "sgd": sgd}[kind.algorithm]
        decay = 1e-2 if kind is firmstep.AdamW else 0
        self.defaults = {**DEFAULTS, "weight_decay": decay, **settings}
        self.max_grad_norm = max_grad_norm
        self.params, self.state, self.groups = {}, {}, []
        self.add_group(params)

    def add_group(self, params, **settings):
        self.groups.append({**self.defaults, **settings, "names": list(params), "steps": 0})
        for name, w in params.items():
            self.params[name], self.state[name] = np.array(w, np.float64), {"step": 0}

    def step(self, gradients):
        """Returns the gradients' norm."""
        gradients = {k: np.asarray(g, np.float64) for k, g in gradients.items() if g is not None}
        norm = math.sqrt(sum((g * g).sum() for g in gradients.values()))
        clip = min(1, self.max_grad_norm / (norm + 1e-6)) if self.max_grad_norm else 1
        for group in self.groups:
            lr = group["lr"] * rate_factor(group["schedule"], group["steps"])
            group["steps"] += 1
            for name in gradients.keys() & group["names"]:
                self.state[name]["step"] += 1
                g = gradients[name] * (-clip if group["maximize"] else clip)
                self.params[name] = self.update(self.params[name], g, self.state[name], lr, group)
        return norm

    def assert_matches(self, opt, tolerance=2e-6):
        for name, w in self.params.items():
            assert_close(opt.params[name], w, tolerance, name)
            assert opt.state[name]["step"] == self.state[name]["step"]
            for key in self.state[name].keys() - {"step"} if w.size else ():
                assert_close(opt.state[name][key], self.state[name][key], 5 * tolerance, key, 0.05)


def assert_close(actual, expected, tolerance, label="", least_scale=1.0):
    """Relative to the largest value, since a sum near zero keeps the rounding of its terms."""
    scale = np.abs(expected).max(initial=least_scale)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)
