"""The optimizers, with torch's signatures."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._schedules import Schedule
from ._optimizer import Optimizer, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Adam(Optimizer):
    """`torch.optim.Adam` inside a memory budget. `firmstep.Adam` gives the equations.

    `decoupled_weight_decay=True` makes it AdamW, in every group. `foreach`, `fused` and
    `capturable` have no effect. `firmstep.Optimizer` explains the keywords that torch lacks.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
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
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "variant": variant,
            "correct_bias": correct_bias,
        }
        super().__init__(params, defaults, schedule, options)


class AdamW(Optimizer):
    """`torch.optim.AdamW` inside a memory budget. `firmstep.AdamW` gives the equations.

    `foreach`, `fused` and `capturable` have no effect. `firmstep.Optimizer` explains the keywords
    that torch lacks.

    >>> import torch
    >>> model = torch.nn.Linear(4, 1)
    >>> opt = AdamW(model.named_parameters(), lr=0.1, budget="4KiB")
    >>> model(torch.ones(4)).backward()
    >>> opt.step()
    >>> opt.state[model.bias]["exp_avg"]
    tensor([0.1000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,  # for torch.optim.Adam, should it load our state
            "variant": variant,
            "correct_bias": correct_bias,
        }
        super().__init__(params, defaults, schedule, options)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:  # torch's AdamW takes Adam's state in the same way
            group["decoupled_weight_decay"] = True
        super().__setstate__(saved)


class SGD(Optimizer):
    """`torch.optim.SGD` inside a memory budget. `firmstep.SGD` gives the equations.

    `foreach` and `fused` have no effect. `firmstep.Optimizer` explains the keywords that torch
    lacks.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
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
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, schedule, options)
