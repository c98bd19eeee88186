"""One optimizer of the C core, as the rest of this package uses it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._base.arena import Arena
from .._base.arguments import choose, flag, key_of
from .._base.budget import parse_budget
from .._base.cpu import BACKENDS
from .._base.errors import (
    Describe,
    Error,
    InvalidArgument,
    MemoryAllocationFailed,
    call,
    exception_for,
    text,
)
from .._base.sizes import format_shortfall
from .._base.tensors import Array, TensorTable, as_parameter
from .._base.threads import Threads, thread_pool
from .._base.torch_memory import Watch, mark_written
from .._settings import ALGORITHMS, CODECS, norm_to_c
from ..lowlevel import ffi, lib
from .gradients import Binding
from .plan import Plan, does_not_fit, plan_for
from .specs import GroupSpecs

# No memory lies at or above this address. Only torch needs it, which runs in 64-bit processes.
_NOWHERE = 1 << 62


class Mark(NamedTuple):
    """A point that `Handle.rewind` can go back to."""

    cdata: Any
    tensors: int


class Handle:
    """An fstep_optimizer, and all that it points at. Hold `lock` around every use of `cdata`.

    The keywords are `Optimizer`'s. Here `arena` may also be an `Arena`, whose lock is then shared,
    and `threads` may be the `Threads` of someone who holds that lock.
    """

    def __init__(
        self,
        algorithm: str,
        specs: GroupSpecs,
        *,
        budget: int | str | None = None,
        arena: Any = None,
        state_dtype: str = "float32",
        max_grad_norm: float | None = None,
        nonfinite: str = "raise",
        defer_state: bool = False,
        threads: int | Threads | None = None,
        backend: str | None = None,
    ) -> None:
        self.algorithm = algorithm
        self.state_dtype = state_dtype
        #: Whether a step with bad numbers is left out, rather than refused with an error.
        self.skips = choose("nonfinite", nonfinite, {"raise": False, "skip": True})
        #: The parameters by name. The core borrows their memory.
        self.params: dict[str, Array] = dict(zip(specs.table.names, specs.tensors, strict=True))
        #: Those whose memory is torch's. Call `follow_torch` before the core touches any.
        self.watched = dict(specs.watched)
        #: The gradients that a step reads if it is given none.
        self.bound: Binding | None = None
        #: How many checkpoints have been loaded.
        self.loads = 0
        #: Whether the user has limited the memory.
        self.capped = arena is not None or budget is not None
        self._unused_address = _NOWHERE
        pool = thread_pool(threads)
        config = ffi.new("fstep_config *")
        config.algorithm = ALGORITHMS[algorithm].cdata
        config.state = choose("state_dtype", state_dtype, CODECS)
        config.max_grad_norm = norm_to_c(max_grad_norm)
        config.defer_state = flag("defer_state", defer_state)
        if backend is not None:
            config.backend = choose("backend", backend, BACKENDS)
        cap = None if budget is None else parse_budget(budget)
        need = plan_for(algorithm, state_dtype, specs)
        self._arena = _new_arena(need, config, cap) if arena is None else Arena.borrow(arena, cap)
        self.arena, self.budget = self._arena.memory, self._arena.budget
        self.lock = self._arena.lock
        self.cdata = self._create(config, specs, need)
        self._threads: list[Threads] = []
        self.use_threads(pool)
        self.touch_deferred_state()

    def _create(self, config: Any, specs: GroupSpecs, need: Plan) -> Any:
        created = ffi.new("fstep_optimizer **")
        memory = ffi.from_buffer(self.arena), self.arena.size
        arguments = config, specs.cdata, specs.count, *memory, created
        self._arena.occupy()
        try:
            call(lib.fstep_create, *arguments, describe=specs.table.describe)
        except MemoryAllocationFailed as failure:
            raise does_not_fit(need, failure.required, failure.available) from None
        finally:
            if not created[0]:
                self.vacate()
        return created[0]

    def vacate(self) -> None:
        """Gives up the arena now, though a traceback may keep this handle alive."""
        self._arena.vacate()

    def call(
        self, function: Callable[..., int], *arguments: Any, describe: Describe | None = None
    ) -> None:
        """Calls function(optimizer, *arguments, error) under the lock, and raises if it fails."""
        with self.lock:
            try:
                call(function, self.cdata, *arguments, describe=describe)
            except MemoryAllocationFailed as failure:
                raise self.shortage(failure) from None

    def shortage(self, failure: MemoryAllocationFailed) -> MemoryAllocationFailed:
        """Corrects the core's message where the system gave a smaller arena than the budget."""
        if not self.arena.size < failure.required <= self.budget:
            return failure
        needed, reserved = format_shortfall(failure.required, self.arena.size)
        return MemoryAllocationFailed(
            f"the optimizer would need {needed}, but the system could spare only {reserved} of its "
            "budget; ask for a budget that is no larger than needed, or raise `ulimit -v`",
            failure.required,
            failure.available,
        )

    def add(self, specs: GroupSpecs) -> None:
        """The arrays are held before the core sees them, in case an interrupt comes between."""
        pairs = zip(specs.table.names, specs.tensors, strict=True)
        with self.lock:
            self.follow_torch()
            new = {name: array for name, array in pairs if name not in self.params}
            used = self.used_bytes
            try:
                self.params.update(new)
                self.watched.update({k: v for k, v in specs.watched.items() if k in new})
                add = lib.fstep_add_groups
                self.call(add, specs.cdata, specs.count, describe=specs.table.describe)
            finally:
                if self.used_bytes == used:
                    for name in new:
                        self.params.pop(name, None)
                        self.watched.pop(name, None)
            self.touch_deferred_state()

    def move(self, name: str, array: Array) -> None:
        """Follows a parameter to new memory of the same shape and layout."""
        table = TensorTable("parameter", [name], [array])
        with self.lock:
            self.call(lib.fstep_move_parameter, table.cdata, describe=table.describe)
            self.params[name] = array

    def let_go(self, name: str) -> None:
        """Points a parameter at no memory. It must be moved before the core touches it again."""
        array = self.params[name]
        table = TensorTable("parameter", [name], [array])
        table.addresses[0] = self._unused_address
        self._unused_address += array.nbytes
        self.call(lib.fstep_move_parameter, table.cdata)

    def follow_torch(self) -> None:
        """Points the core at the parameters that torch has moved. Needs the lock."""
        moved = [name for name, watch in self.watched.items() if watch.has_moved()]
        for name in moved:  # first, since one may now lie where another was
            self.watched[name].forget()
            self.let_go(name)
        for name in moved:
            given = self.watched[name].given
            try:
                self.move(name, as_parameter(given, name))
            except InvalidArgument as refusal:
                raise InvalidArgument(
                    f"torch has changed a tensor since the optimizer took it: {refusal}"
                ) from None
            self.watched[name] = Watch(given)

    def mark_written(self, names: Iterable[str]) -> None:
        mark_written(self.watched[name].given for name in names if name in self.watched)

    def mark(self) -> Mark:
        with self.lock:
            return Mark(lib.fstep_get_mark(self.cdata), len(self.params))

    def rewind(self, mark: Mark) -> None:
        """Releases the tensors, groups and state that were added since the mark."""
        with self.lock:
            self.call(lib.fstep_rewind, mark.cdata)
            while len(self.params) > mark.tensors:
                self.watched.pop(self.params.popitem()[0], None)

    def groups(self, after: Any = ffi.NULL) -> list[Any]:
        """A pointer to each fstep_group, which `Group` takes."""
        found = []
        with self.lock:
            while after := lib.fstep_next_group(self.cdata, after):
                found.append(after)
        return found

    def check_gradients(self, table: TensorTable) -> None:
        """All that a step checks, but for the values."""
        error = ffi.new("fstep_error *")
        with self.lock:
            self.follow_torch()
            if lib.fstep_check_gradients(self.cdata, table.cdata, table.count, error):
                raise self.refusal(error, table)

    def refusal(self, error: Any, gradients: TensorTable) -> Error:
        """The exception for the fstep_error of a step."""
        failure = exception_for(error, gradients.describe)
        if error.reason == lib.FSTEP_SHAPE_MISMATCH:
            return InvalidArgument(f"{failure}, {self.params[text(error.subject)].shape}")
        return self.shortage(failure) if isinstance(failure, MemoryAllocationFailed) else failure

    def touch_deferred_state(self) -> None:
        """Gets the pages for deferred state from the system now, so that no step runs out."""
        with self.lock:
            if self.config.defer_state:
                self._arena.touch(self.used_bytes + self.deferred_bytes)

    def use_threads(self, threads: Threads) -> None:
        with self.lock:
            self._threads.append(threads)  # the old ones live until the core has let go of them
            lib.fstep_set_parallel_for(self.cdata, threads.parallel_for, threads.context)
            del self._threads[:-1]

    def bytes_at(self, pointer: Any, size: int) -> Array:
        """A writable view into the arena, which keeps the arena alive."""
        return self._arena.bytes_at(pointer, size)

    @property
    def threads(self) -> Threads:
        return self._threads[-1]

    @property
    def config(self) -> Any:
        return lib.fstep_get_config(self.cdata)

    @property
    def max_grad_norm(self) -> float | None:
        return float(self.config.max_grad_norm) or None

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self.call(lib.fstep_set_max_grad_norm, norm_to_c(norm))

    @property
    def backend(self) -> str:
        return key_of(BACKENDS, self.config.backend)

    @property
    def used_bytes(self) -> int:
        with self.lock:
            return int(lib.fstep_used_bytes(self.cdata))

    @property
    def deferred_bytes(self) -> int:
        with self.lock:
            return int(lib.fstep_deferred_bytes(self.cdata))


def _new_arena(need: Plan, config: Any, budget: int | None) -> Arena:
    budget = need.nbytes if budget is None else budget
    at_once = need.nbytes - (need.state_bytes if config.defer_state else 0)
    if at_once > budget:
        raise does_not_fit(need, at_once, budget)
    return Arena.private(budget, need.nbytes)
