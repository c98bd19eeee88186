"""What Adam, AdamW and SGD have in common."""

from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypedDict

from .._base.arguments import number
from .._base.errors import BAD_NUMBERS, InvalidArgument, call
from .._base.files import FilePath
from .._base.sizes import format_size
from .._base.tensors import Array, Tensors, TensorTable, as_parameter
from .._base.threads import Threads
from .._formats.checkpoint.model import Checkpoint, Parameters, Property
from .._settings import ALGORITHMS
from ..lowlevel import ffi, lib
from .gradients import Binding, GradientCache, by_name
from .group import Group
from .handle import Handle
from .live import Live, frozen_to_keep
from .specs import GroupSpecs, as_group, as_groups
from .state import State

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StepInfo(NamedTuple):
    grad_norm: float
    """The L2 norm of all the gradients together, before clipping."""
    applied: bool
    """False if `nonfinite="skip"` left the step out."""


class Memory(NamedTuple):
    """In bytes."""

    used: int
    budget: int

    def __str__(self) -> str:
        return f"{format_size(self.used)} of {format_size(self.budget)}"


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes; `Optimizer` explains them."""

    budget: int | str | None
    arena: Any
    state_dtype: str
    max_grad_norm: float | None
    nonfinite: str
    defer_state: bool
    threads: int | Threads | None
    backend: str | None
    frozen: Mapping[str, Any] | None


def refuse_unknown(optimizer: object, keywords: Set[str]) -> None:
    if keywords:
        raise TypeError(f"{type(optimizer).__name__}() has no keyword argument {min(keywords)!r}")


_new_tuple = tuple.__new__  # a third of the cost of StepInfo(...)


class Optimizer:
    """The base of `Adam`, `AdamW` and `SGD`. Every method does all of its work or none.

    Args:
        budget: A hard cap on the optimizer's memory, in bytes or as text such as "64KiB".
            None is exactly what `plan` gives, which leaves no room for `add_group`.
        arena: A writable buffer to live in, in place of the optimizer's own.
        state_dtype: "float32", "bfloat16" or "int8". Parameters always stay float32.
        max_grad_norm: Scales the gradients, as they are read, to at most this global L2 norm.
        nonfinite: Whether a step with bad numbers should "raise" or "skip".
        defer_state: Reserves a tensor's moments at its first gradient, not now.
        threads: The most threads that a large step uses. None is one a CPU, up to 8.
        backend: One of `backends()`. None is the fastest.
        frozen: Tensors of any dtype that are not trained, but are saved and loaded. None is
            those that `params` bring along, if they come from `firmstep.ort`.
    """

    algorithm: ClassVar[str]

    def __init__(
        self, params: Tensors, defaults: Mapping[str, Any], **options: "Unpack[Options]"
    ) -> None:
        refuse_unknown(self, options.keys() - Options.__annotations__.keys())
        for_handle: dict[str, Any] = dict(options)
        frozen = for_handle.pop("frozen", None)
        self._algorithm = ALGORITHMS[self.algorithm]
        self._defaults = dict(defaults)
        specs = GroupSpecs(self._algorithm, as_groups(params), defaults, as_parameter)
        # A default is checked even if every group overrides it, since a later group may not.
        call(lib.fstep_check_hyper, self._algorithm.cdata, specs.defaults)
        if not specs.tensors:
            raise InvalidArgument("params is empty; was it a generator that is already used up?")
        self._handle = Handle(self.algorithm, specs, **for_handle)
        self._params = self._handle.params
        self._groups: list[Group] = []
        self._gradients = GradientCache()
        self._report = ffi.new("fstep_report *")
        self._error = ffi.new("fstep_error *")
        #: How many steps `nonfinite="skip"` has left out.
        self.skipped_steps = 0
        #: Saved with the parameters, and loaded in place. A load adds those that are not here.
        self.frozen: dict[str, Any] = frozen_to_keep(frozen or {})
        if frozen is None and isinstance(params, Parameters):
            self.frozen = {k: v for k, v in params.frozen.items() if k not in self._params}
        #: Your own ints, floats and text. They are saved, and a load replaces them.
        self.properties: dict[str, Property] = {}

    def step(self, gradients: Tensors | None = None) -> StepInfo:
        """Updates, in place, each parameter that has a gradient. Gradients are only read.

        `gradients` maps names to float32 arrays of any strides, or lists them in the order of the
        parameters. A missing one, or None, leaves that parameter alone. With no argument, the
        step reads the arrays given to `bind`.
        """
        handle = self._handle
        with handle.lock:
            if handle.watched:
                handle.follow_torch()
            bound = handle.bound
            if gradients is None and bound and not bound.watched:
                table = bound.table
            elif type(gradients) is dict:
                table, _alive = self._gradients.describe(gradients)
            else:  # this handles the two cases above too, but a call is a tenth of a small step
                table, _alive = self._describe(gradients)
            if lib.fstep_step(handle.cdata, table.cdata, table.count, self._report, self._error):
                return self._refused(table)
            if handle.watched:
                handle.mark_written(table.names)
            return _new_tuple(StepInfo, (self._report.grad_norm, True))

    def _describe(self, gradients: Tensors | None) -> tuple[TensorTable, object]:
        if gradients is not None:
            return self._gradients.describe(by_name(gradients, self._params))
        bound = self._handle.bound
        if bound is None:
            raise InvalidArgument("step() needs gradients: pass them, or call bind() first")
        bound.follow_torch()
        return bound.table, bound

    def _refused(self, table: TensorTable) -> StepInfo:
        if self._handle.skips and self._error.reason in BAD_NUMBERS:
            self.skipped_steps += 1
            return StepInfo(self._report.grad_norm, False)
        raise self._handle.refusal(self._error, table)

    def bind(self, gradients: Tensors | None) -> None:
        """Makes `step()` read these arrays, which you refill between steps. None lets them go."""
        with self._handle.lock:
            if gradients is None:
                self._handle.bound = None
                return
            bound = Binding(by_name(gradients, self._params))
            self._handle.check_gradients(bound.table)
            self._handle.bound = bound

    def add_group(self, params: Tensors, **settings: Any) -> Group:
        """Adds parameters, or a group dict, inside the budget. Other settings are the defaults."""
        group = {**as_group(params), **settings}
        with self._handle.lock:
            first = len(self._params)
            specs = GroupSpecs(self._algorithm, [group], self._defaults, as_parameter, first)
            self._handle.add(specs)
            return self._all_groups()[-1]

    def allocate_state(self) -> None:
        """Reserves all deferred state now."""
        self._handle.call(lib.fstep_allocate_state)

    def save(
        self,
        path: FilePath,
        *,
        weights_only: bool = False,
        properties: Mapping[str, Property] | None = None,
        frozen: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes a checkpoint. Whenever power fails, `path` is the whole old file or the new one.

        `properties` and `frozen` go on top of the optimizer's own, for this file only.
        """
        self._live().save(path, frozen or {}, properties or {}, weights_only)

    def load(
        self, path: FilePath, *, weights_only: bool = False, convert_state: bool = False
    ) -> None:
        """Verifies a checkpoint, then loads it in place: weights, state, settings and properties.

        `weights_only` also takes plain safetensors. `convert_state` allows moments that were saved
        with another `state_dtype`.
        """
        self._live().load(path, weights_only, convert_state)

    def checkpoint(self) -> Checkpoint:
        """A copy of all that `save` writes."""
        return self._live().checkpoint()

    def restore(
        self, checkpoint: Checkpoint, *, weights_only: bool = False, convert_state: bool = False
    ) -> None:
        """`load`, from memory. A checkpoint without groups starts the state afresh."""
        self._live().restore(checkpoint, weights_only, convert_state)

    def _live(self) -> Live:
        return Live(self._handle, self.frozen, self.properties)

    def _all_groups(self) -> list[Group]:
        with self._handle.lock:
            last = self._groups[-1].cdata if self._groups else ffi.NULL
            self._groups += [Group(self._handle, new) for new in self._handle.groups(after=last)]
        return self._groups

    @property
    def handle(self) -> Handle:
        """For the rest of this package. It is no part of the public API."""
        return self._handle

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(self._all_groups())

    @property
    def params(self) -> Mapping[str, Array]:
        """The parameters by name: the caller's own memory."""
        if self._handle.watched:
            with self._handle.lock:
                self._handle.follow_torch()
        return MappingProxyType(self._params)

    @property
    def state(self) -> State:
        return State(self._handle)

    @property
    def memory(self) -> Memory:
        return Memory(self._handle.used_bytes, self._handle.budget)

    @property
    def step_count(self) -> int:
        """How many steps have been applied."""
        return int(self._all_groups()[0].step_count)

    @property
    def lr(self) -> float:
        """The rate of the first group's next step. Setting it sets every group's."""
        return float(self._all_groups()[0].lr)

    @lr.setter
    def lr(self, lr: float) -> None:
        self._set_all("lr", lr)

    @property
    def initial_lr(self) -> float:
        """The rate that the first group's schedule scales. Setting it sets both rates of all."""
        return float(self._all_groups()[0].initial_lr)

    @initial_lr.setter
    def initial_lr(self, lr: float) -> None:
        self._set_all("initial_lr", lr)

    def _set_all(self, name: str, rate: float) -> None:
        with self._handle.lock:
            for group in self._all_groups():  # their decays differ, so one may refuse
                hyper, algorithm = lib.fstep_get_hyper(group.cdata), self._algorithm.cdata
                call(lib.fstep_check_lr, algorithm, hyper, number(name, rate))
            try:
                for group in self._all_groups():
                    group.update(**{name: rate})
            except KeyboardInterrupt:  # all of the groups or none, so finish first
                self._set_all(name, rate)
                raise

    @property
    def max_grad_norm(self) -> float | None:
        return self._handle.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self._handle.max_grad_norm = norm

    @property
    def backend(self) -> str:
        return self._handle.backend

    @property
    def threads(self) -> int:
        return self._handle.threads.size

    @property
    def state_dtype(self) -> str:
        return self._handle.state_dtype

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a setting that would look accepted and have no effect."""
        if name in ALGORITHMS[self.algorithm].settings and name != "lr":
            raise AttributeError(f"{name} belongs to a group: set opt.groups[i].{name}")
        if name in Options.__annotations__ and name not in ("max_grad_norm", "frozen"):
            raise AttributeError(f"{name} is fixed when the optimizer is made")
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} points into its parameters' memory, so it cannot be pickled or "
            "copied; use save() and load(), or checkpoint() and restore()"
        )

    def __repr__(self) -> str:
        return (
            f"<firmstep.{type(self).__name__}: {len(self._params)} tensors, "
            f"step {self.step_count}, {self.memory}, {self.backend}>"
        )
