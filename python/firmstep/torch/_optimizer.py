"""What the optimizers have in common: the order of a step, and saving and loading."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base.arguments import choose
from .._base.errors import Error, InvalidArgument, InvalidState
from .._base.tensors import TensorTable
from .._optimizer import optimizer as numpy_optimizer
from .._optimizer.optimizer import Memory, StepInfo, refuse_unknown
from .._schedules import Schedule
from .._settings import CODECS
from ..lowlevel import lib
from ._backward import step_during_backward
from ._internals import has_step_hooks, is_profiling, tell_schedulers_of_step
from ._parameters import Parameters
from ._ranks import Ranks, enclosing_zero
from ._schedule import Schedules, find_position
from ._settings import ParamGroup, algorithm_of, refuse_options, settings_of
from ._state import LiveState, State
from ._state_dict import StateDict, complete, pack, seal, unseal

Step = TypeVar("Step", bound=Callable[..., Any])


class Options(numpy_optimizer.Options, total=False):
    process_group: Any


_KEYWORDS = Options.__annotations__.keys() - {"frozen"}  # which serves only NumPy's checkpoints


def _with_hooks(step: Step) -> Step:
    """torch's wrapper costs as much as a small model's step, so it runs only when it has work."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: "Optimizer", *args: Any, **kwargs: Any) -> Any:
        return (watched if has_step_hooks(self) or is_profiling() else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return cast(Step, wrapper)


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers. A step updates every parameter or none, on every rank."""

    last_step: StepInfo | None
    """The gradient norm of the latest step, and whether it was applied."""
    skipped_steps: int
    """How many steps `nonfinite="skip"` has left out, in whole or, during backward, in part."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], schedule: Schedule | None, options: Options
    ) -> None:
        refuse_unknown(self, options.keys() - _KEYWORDS)
        if schedule is not None:
            defaults["schedule"] = schedule
        settings_of(algorithm_of(defaults), defaults)
        super().__init__(params, defaults)
        ranks = Ranks(options.pop("process_group", None), enclosing_zero())
        self._set_up(defaults, options, ranks)
        with self._editing(self.state), self._ranks.together():
            self._check_edits(self.param_groups, self.state)
        self._schedules.start(self.param_groups)
        if ranks.partitioned:  # ZeRO copies a saved run's options into these groups
            self._refused_keys = {"max_grad_norm"}

    def _set_up(
        self, defaults: Mapping[str, Any], options: Mapping[str, Any], ranks: Ranks
    ) -> None:
        self._parameters = Parameters(algorithm_of(defaults), options)
        self._live, self._schedules, self._ranks = LiveState(), Schedules(), ranks
        self._given_options, self._refused_keys = options, _KEYWORDS
        self.last_step, self.skipped_steps = None, 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group and reserves its state within the budget, or else changes nothing."""
        super().add_param_group(param_group)
        if not hasattr(self, "_live"):  # the constructor reserves for all groups at once
            return
        try:
            with self._core_lock, self._editing(self.state), self._ranks.together():
                self._check_edits(self.param_groups, self.state)
        except BaseException:
            self.param_groups.pop()
            raise
        self._schedules.start([param_group])

    # ---- Stepping ----

    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` does, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        parameters = self._parameters
        chosen: list[int] = []
        with parameters.core.handle.lock:
            try:
                try:
                    self._schedules.check(self.param_groups, bool(self.state))
                    self._check_edits(self.param_groups, self.state)
                    chosen, table, _alive = parameters.gradients.describe_all()
                except Exception as error:
                    self._ranks.share(error)
                    raise
                self.last_step = info = self._update(chosen, table)
                if info.applied:
                    self._live.count_step(parameters.core, parameters.slots, chosen, self.state)
                    self._schedules.advance(self.param_groups, info.grad_norm)
                else:
                    self.skipped_steps += 1
            except Error:
                raise
            except BaseException:  # an interrupt, which may have come before the update or after
                self._recover(chosen)
                raise
            finally:
                self._undo_edits()  # does nothing if the step was applied, which keeps them

    def _update(self, chosen: list[int], table: TensorTable) -> StepInfo:
        """Updates the parameters with these indices."""
        core = self._parameters.core
        core.follow_torch_threads()
        if self._ranks.groups or self._live.pending is not None:
            info = self._update_in_halves(chosen, table)
        else:
            info = core.step(table)
        if info.applied:
            self._parameters.mark_written(chosen)
        return info

    def _recover(self, chosen: list[int]) -> None:
        """After an interrupt, tells torch of whatever the core has done to these parameters."""
        parameters = self._parameters
        if chosen and self._live.pending is None:  # with edits pending, nothing was updated yet
            parameters.mark_written(chosen)
            self._live.show(parameters.core, parameters.slots, chosen, self.state)

    def _update_in_halves(self, chosen: list[int], table: TensorTable) -> StepInfo:
        """Neither edits nor weights are committed until the gradients have passed on every rank."""
        core, slots = self._parameters.core, self._parameters.slots
        try:
            info, clip_factor = self._ranks.agree(core, table, [slots[i].parameter for i in chosen])
            if info.applied:
                if self._live.pending is not None:
                    core.abort()  # the core takes no state in the middle of a step
                    self._keep_edits(self.state)
                    core.prepare(table)
                core.commit(table, clip_factor)
            return info
        finally:
            core.abort()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward_and_step_per_tensor(
        self, loss: Tensor, *, wait_for_recomputation: bool = True
    ) -> None:
        """Does the work of `loss.backward()`, `step()` and `zero_grad()` in less memory.

        Each tensor is updated as soon as its gradient is complete, and the gradient is then freed.
        The results are those of the ordinary step, but all-or-nothing holds only per tensor: when
        one is refused, others have already been updated. It cannot clip or span processes.

        A checkpoint or a custom function may read any weight, so updates wait for the last of them.
        With `wait_for_recomputation=False` they do not, and reading an updated weight is an error.
        """
        if self.max_grad_norm is not None:
            raise InvalidArgument(
                "max_grad_norm needs every gradient before the first update, "
                "so it cannot be used with backward_and_step_per_tensor"
            )
        self._ranks.look_for_mesh(self.param_groups)
        if not self._ranks.is_alone:
            raise InvalidState(
                "backward_and_step_per_tensor would update tensors before the ranks have combined "
                "their gradients; use loss.backward() and step(), or if this process trains the "
                "model by itself, pass a process_group= that holds only this rank"
            )
        if has_step_hooks(self) or _has_own_step(self):  # they may need every gradient
            self._backward_then_step(loss)
        else:
            with self._core_lock:
                self._step_during_backward(loss, wait_for_recomputation)

    def _step_during_backward(self, loss: Tensor, wait_for_user_code: bool) -> None:
        parameters = self._parameters
        steps: dict[int, StepInfo] = {}

        def update(index: int, gradient: Tensor) -> None:
            chosen, table, _alive = parameters.gradients.describe([index], [gradient])
            steps[index] = self._update(chosen, table)

        self._schedules.check(self.param_groups, bool(self.state))
        try:
            self._check_edits(self.param_groups, self.state)
            try:
                step_during_backward(loss, parameters.slots, update, wait_for_user_code)
                # New entries appear only now. Made between gradients, they would fragment the heap.
                applied = [index for index, step in steps.items() if step.applied]
                self._live.count_step(parameters.core, parameters.slots, applied, self.state)
            except BaseException:
                self._recover(list(range(len(parameters.slots))))
                raise
        finally:
            self._undo_edits()
        norm = math.hypot(*(step.grad_norm for step in steps.values()))
        self.last_step = StepInfo(norm, len(applied) == len(steps))
        self.skipped_steps += not self.last_step.applied
        self._schedules.advance(self.param_groups, norm)
        tell_schedulers_of_step(self)

    def _backward_then_step(self, loss: Tensor) -> None:
        def closure() -> Tensor:
            if all(p.grad is None for group in self.param_groups for p in group["params"]):
                raise InvalidState(
                    "step() wants the gradients computed again, which a loss cannot do; "
                    "call step(closure) in place of backward_and_step_per_tensor"
                )
            return loss

        loss.backward()  # type: ignore[no-untyped-call]
        self.step(closure if _has_own_step(self) else None)
        self.zero_grad()

    # ---- Following edits of param_groups and state ----

    def _check_edits(self, groups: list[ParamGroup], state: State, loading: bool = False) -> None:
        """Checks every edit and reserves its memory. `_keep_edits` or `_undo_edits` must follow."""
        parameters = self._parameters
        for group in groups:
            if not group.keys().isdisjoint(self._refused_keys):
                refuse_options(group, self._refused_keys, self._given_options)
        if same := parameters.are_as_before(groups):
            parameters.follow_settings(groups)
            if self._live.is_as_before(state):
                return
        parameters.begin()
        if not same:
            self._ranks.look_for_mesh(groups)
            parameters.arrange(groups, self._live.has_history)
        self._live.check(parameters.core, parameters.slots, state, loading)

    def _keep_edits(self, state: State) -> None:
        if self._live.pending is not None:
            self._parameters.keep()
            self._live.take(self._parameters.core, self._parameters.slots, state)

    def _undo_edits(self) -> None:
        self._live.pending = None
        self._parameters.undo()

    @contextmanager
    def _editing(self, state: State) -> Iterator[None]:
        """Keeps the edits that the block checks, unless it raises."""
        try:
            yield
            self._keep_edits(state)
        finally:
            self._undo_edits()

    @property
    def _core_lock(self) -> Any:
        return self._parameters.core.handle.lock

    # ---- Memory and options ----

    @property
    def memory(self) -> Memory:
        """The bytes in use, and the budget, in this process."""
        return self._parameters.memory

    def allocate_state(self) -> None:
        """Reserves now the state that was deferred, and that of newly unfrozen parameters."""
        with self._core_lock, self._editing(self.state):
            self._check_edits(self.param_groups, self.state)
            self._parameters.core.handle.call(lib.fstep_allocate_state)

    @property
    def state_dtype(self) -> str:
        return self._parameters.core.state_dtype

    @property
    def max_grad_norm(self) -> float | None:
        return self._parameters.core.handle.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self._parameters.core.handle.max_grad_norm = norm
        self._parameters.options["max_grad_norm"] = norm

    # ---- Saving and copying ----

    def state_dict(self, *, state_dtype: str | None = None) -> StateDict:
        """As in torch, its moments are the live ones, unless `state_dtype` converts them.

        torch's own optimizers load `state_dict(state_dtype="float32")`.
        """
        exact = self._live.exact_entries(self.state)
        scheduled = any("schedule_step" in g or "schedule" in g for g in self.param_groups)
        if state_dtype is not None:
            choose("state_dtype", state_dtype, CODECS)
        elif self.state_dtype != "int8" and not exact and not scheduled:
            return super().state_dict()

        def finish(_: object, packed: StateDict) -> None:
            moments = self._parameters.core.algorithm.moments
            pack(packed, self.param_groups, exact, moments, state_dtype)

        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads all of a state dict or none, converting it to this optimizer's `state_dtype`."""
        with self._core_lock, self.register_load_state_dict_pre_hook(lambda _, saved: seal(saved)):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        options = dict(self._parameters.options)
        if options.pop("arena", None) is not None:  # a copy cannot live in the same one
            options["budget"] = self.memory.budget
        state = {**self.state, **self._live.exact_entries(self.state)}
        own = {"state": state, "options": options, "skipped_steps": self.skipped_steps}
        return super().__getstate__() | own

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """torch calls this for load_state_dict too, with only the state and the groups."""
        saved = dict(saved)
        groups: list[ParamGroup] = saved["param_groups"]
        state = defaultdict(dict, {key: unseal(entry) for key, entry in saved["state"].items()})
        if loading := "options" not in saved:
            for group, present in zip(groups, self.param_groups, strict=True):
                complete(group, present, self.defaults)
                settings_of(self._parameters.algorithm, group)
                find_position(group, state)
        else:
            self._set_up(saved["defaults"], saved.pop("options"), Ranks())
        for group in groups:
            for key in _KEYWORDS & group.keys():  # a state dict sets no options
                del group[key]
        # Like a checkpoint, a state dict opens even if its decay is too strong for a step to take.
        undecayed = [group | {"weight_decay": 0} for group in groups]
        with self._editing(state):
            self._check_edits(undecayed, state, loading)
            super().__setstate__({**saved, "state": state})
        self._schedules.start(groups)


def _has_own_step(optimizer: Optimizer) -> bool:
    """Whether `step` has been replaced, other than by a scheduler, which only notes the calls."""
    patched = vars(optimizer).get("step")
    inner = getattr(patched, "__wrapped__", None) if patched else type(optimizer).step
    return inner is not Optimizer.step
