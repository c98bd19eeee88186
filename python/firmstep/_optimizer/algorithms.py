"""The three optimizers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._base.tensors import Tensors
from .._schedules import Schedule
from .optimizer import Optimizer, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), with torch's defaults.

    At a tensor's step t, with its gradient g clipped, and negated if `maximize`::

        m = beta1 * m + (1 - beta1) * g          c1 = 1 - beta1**t
        v = beta2 * v + (1 - beta2) * g**2       c2 = 1 - beta2**t
        keep = 1 - lr * weight_decay

        variant="torch"         w = keep * w - lr * (m / c1) / (sqrt(v / c2) + eps)
        variant="huggingface"   w = keep * (w - lr * sqrt(c2) / c1 * m / (sqrt(v) + eps))

    `correct_bias=False` makes c1 and c2 one. `amsgrad` divides by the largest v so far, and keeps
    a third moment. `params` is a dict of names to float32 arrays, a list of arrays, or a list of
    groups such as `{"params": ..., "lr": ...}`. `Optimizer` explains the other keywords.

    >>> import numpy as np
    >>> w = np.ones(2, np.float32)
    >>> opt = AdamW({"w": w}, lr=0.1, weight_decay=0, budget="4KiB")
    >>> opt.step({"w": np.array([3, -4], np.float32)})
    StepInfo(grad_norm=5.0, applied=True)
    >>> w
    array([0.9, 1.1], dtype=float32)
    """

    algorithm = "adamw"

    def __init__(
        self,
        params: Tensors,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        variant: str = "torch",
        correct_bias: bool = True,
        schedule: Schedule | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "variant": variant,
            "correct_bias": correct_bias,
            "schedule": schedule,
        }
        super().__init__(params, defaults, **options)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with torch's defaults and its coupled (L2) weight decay.

    It is `AdamW` with `keep = 1`, but for one more line at the start. The decay joins the gradient
    after any clipping and negation, and so passes through both moments::

        g = g + weight_decay * w

    Without decay, the two give the same bits.

    >>> import numpy as np
    >>> w = np.array([1, -2], np.float32)
    >>> opt = Adam([w], lr=0.1, weight_decay=0.01)
    >>> opt.step([np.zeros(2, np.float32)]).applied
    True
    >>> w.round(4)
    array([ 0.9, -1.9], dtype=float32)
    """

    algorithm = "adam"

    def __init__(
        self,
        params: Tensors,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        variant: str = "torch",
        correct_bias: bool = True,
        schedule: Schedule | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "variant": variant,
            "correct_bias": correct_bias,
            "schedule": schedule,
        }
        super().__init__(params, defaults, **options)


class SGD(Optimizer):
    """Stochastic gradient descent, with torch's defaults. Without momentum it keeps no state.

    With a tensor's gradient g clipped, and negated if `maximize`::

        g = g + weight_decay * w
        b = momentum * b + (1 - dampening) * g       (b = g at first)
        w = w - lr * (g + momentum * b if nesterov else b)

    Without momentum, b is g. `params` is as for `AdamW`; `Optimizer` explains the other keywords.

    >>> import numpy as np
    >>> w = np.ones(2, np.float32)
    >>> opt = SGD([w], lr=0.5, momentum=0.9)
    >>> opt.step([np.array([1, 0], np.float32)]).applied
    True
    >>> w
    array([0.5, 1. ], dtype=float32)
    """

    algorithm = "sgd"

    def __init__(
        self,
        params: Tensors,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        schedule: Schedule | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "schedule": schedule,
        }
        super().__init__(params, defaults, **options)


OPTIMIZERS = {kind.algorithm: kind for kind in (Adam, AdamW, SGD)}
