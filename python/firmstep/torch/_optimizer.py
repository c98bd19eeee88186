"""What AdamW and SGD have in common."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from .._base.arguments import choose
from .._base.errors import Error, InvalidArgument
from .._optimizer.optimizer import Memory, Options, StepInfo
from .._schedules import Schedule
from .._settings import CODECS
from ._backward import PerTensorBackward
from ._binding import Binding
from ._core import Core
from ._hooks import with_hooks
from ._ranks import Ranks, enclosing_zero
from ._settings import ParamGroup, advance_schedules, has_schedules, settings_of
from ._state_dict import StateDict, pack, seal, unseal

_KEYWORDS = Options.__annotations__.keys() - {"frozen"}  # which serves only NumPy's checkpoints


class Optimizer(torch.optim.Optimizer):
    """The base of `AdamW` and `SGD`. A step updates every parameter or none, on every rank."""

    _core_type: ClassVar[type[Core]]

    last_step: StepInfo | None = None
    """The gradient norm of the latest step, and whether it was applied."""
    skipped_steps = 0
    """How many steps `nonfinite="skip"` has left out, in whole or, during backward, in part."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], schedule: Schedule | None, options: Options
    ) -> None:
        if unknown := options.keys() - _KEYWORDS:
            raise TypeError(f"{type(self).__name__}() has no keyword argument {min(unknown)!r}")
        if schedule is not None:
            defaults["schedule"] = schedule
        binding = Binding(self._core_type, options)
        settings_of(binding.roster.algorithm, defaults)
        super().__init__(params, defaults)
        self._binding = binding
        self._ranks = Ranks(self.param_groups, enclosing_zero())
        with binding.transaction(), self._ranks.together():
            binding.propose(self.param_groups, self.state)
        advance_schedules(self.param_groups, 0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group and reserves its state within the budget, or else changes nothing."""
        super().add_param_group(param_group)
        if not hasattr(self, "_binding"):  # the constructor reserves for all groups at once
            return
        try:
            with self._binding.core.lock, self._binding.transaction(), self._ranks.together():
                self._binding.propose(self.param_groups, self.state)
        except BaseException:
            self.param_groups.pop()
            raise
        advance_schedules([param_group], 0)

    # ---- Stepping ----

    @with_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` does, if given."""
        loss = None
        if closure is not None and not isinstance(closure, PerTensorBackward):
            with torch.enable_grad():
                loss, closure = closure(), None
        self._step(closure)
        return loss

    @_disable_dynamo
    def _step(self, backward: PerTensorBackward | None) -> None:
        self._ranks.look_for_wrapper(self.param_groups)
        with self._binding.core.lock:
            try:
                if backward:
                    info = backward.run(self._binding, self.param_groups, self.state, self._ranks)
                else:
                    info = self._step_all()
            finally:
                self._binding.withdraw()  # an applied step has accepted what it proposed
            self.last_step = info
            self.skipped_steps += not info.applied
            if info.applied or backward:
                advance_schedules(self.param_groups, 1)

    def _step_all(self) -> StepInfo:
        binding = self._binding
        try:
            binding.propose(self.param_groups, self.state)
            chosen, gradients = binding.gradients()
            if binding.sharded:  # perhaps only since the last step
                self._ranks.look_for_mesh(self.param_groups)
            table = binding.describe(chosen, gradients)
        except Exception as error:
            self._ranks.share(error)
            raise
        try:
            if self._ranks.groups:
                info = self._ranks.step(binding, table, chosen)
            else:
                info = binding.step(table)
            if info.applied:
                binding.mark_written(chosen)
                binding.count_step(chosen, self.state)
        except Error:
            raise
        except BaseException:
            binding.recover(chosen, self.state)
            raise
        return info

    def backward_and_step_per_tensor(
        self, loss: Tensor, *, wait_for_recomputation: bool = True
    ) -> None:
        """Does the work of `loss.backward()`, `step()` and `zero_grad()` in less memory.

        Each tensor is updated as soon as its gradient is complete, and the gradient is then freed.
        The results are those of the ordinary step, but all-or-nothing holds only per tensor: when
        one is refused, others have already been updated. It cannot clip or span processes.

        An activation checkpoint may read any weight, so updates wait for the last to recompute.
        They need not if no checkpoint reads a weight without giving it a gradient.
        """
        # Through step(), so that hooks and schedulers see one.
        self.step(PerTensorBackward(loss, wait_for_recomputation))

    # ---- Memory and options ----

    @property
    def memory(self) -> Memory:
        """The bytes in use, and the budget, in this process."""
        return self._binding.roster.memory

    def allocate_state(self) -> None:
        """Reserves now the state that was deferred, and that of newly unfrozen parameters."""
        with self._binding.core.lock, self._binding.transaction():
            self._binding.propose(self.param_groups, self.state)
            self._binding.core.allocate_state()

    @property
    def state_dtype(self) -> str:
        return self._binding.core.state_dtype

    @property
    def max_grad_norm(self) -> float | None:
        return self._binding.core.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self._binding.core.max_grad_norm = norm
        self._binding.roster.options["max_grad_norm"] = norm

    # ---- Saving and copying ----

    def state_dict(self, *, state_dtype: str | None = None) -> StateDict:
        """As in torch, its moments are the live ones, unless `state_dtype` converts them.

        torch's own optimizers load `state_dict(state_dtype="float32")`.
        """
        if state_dtype is not None:
            choose("state_dtype", state_dtype, CODECS)
        elif self._binding.core.state_dtype != "int8" and not has_schedules(self.param_groups):
            return super().state_dict()

        def finish(_: object, packed: StateDict) -> None:
            pack(packed, self.param_groups, self._binding.core.moments, state_dtype)

        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads all of a state dict or none, converting it to this optimizer's `state_dtype`."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: seal(saved)):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        options = dict(self._binding.roster.options)
        if options.pop("arena", None) is not None:  # a copy cannot live in the same one
            options["budget"] = self.memory.budget
        return {**super().__getstate__(), "options": options, "skipped_steps": self.skipped_steps}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """torch calls this for load_state_dict too, with only the state and the groups."""
        saved = dict(saved)
        groups: list[ParamGroup] = saved["param_groups"]
        state = defaultdict(dict, {key: unseal(entry) for key, entry in saved["state"].items()})
        if "options" in saved:
            self._binding = Binding(self._core_type, saved.pop("options"))
            with self._binding.transaction():
                self._binding.propose(groups, {})
            self._ranks = Ranks(groups, None)
        else:
            for group, present in zip(groups, self.param_groups, strict=True):
                self._complete(group, present)
        with self._binding.core.lock, self._binding.transaction():
            self._binding.propose(groups, state)
            super().__setstate__({**saved, "state": state})

    def _complete(self, group: ParamGroup, present: Mapping[str, Any]) -> None:
        """A group that torch saved lacks our settings, and perhaps its own newer ones."""
        if (key := "betas" if "betas" in self.defaults else "momentum") not in group:
            raise InvalidArgument(f"the state dict has no {key!r}; is it another algorithm's?")
        for key in present.keys() & {*self.defaults, "schedule", "initial_lr"}:
            group.setdefault(key, present[key])
        if "betas" in self.defaults:  # torch's AdamW takes Adam's state in the same way
            group["decoupled_weight_decay"] = True
