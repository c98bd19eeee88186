"""A compiled model: its plan, its file, and the sessions that train it."""

from functools import cached_property
from typing import Any

from .._base.arena import Arena
from .._base.arguments import choose
from .._base.budget import parse_budget
from .._base.errors import MemoryAllocationFailed
from .._base.files import FilePath
from .._base.sizes import format_shortfall
from .._base.threads import thread_pool
from .._formats.schema import KEY, Schema
from .._optimizer.algorithms import OPTIMIZERS
from ..lowlevel import lib
from .image import Image
from .module import Module
from .plan import ProgramPlan, optimizer_plan_of, plan_of
from .session import ProgramSession

_SIZING = ("optimizer", "state_dtype", "accumulate", "amsgrad", "momentum")


class Program:
    """What `compile` and `load_program` give. It never changes, and may serve many sessions."""

    def __init__(self, image: Image) -> None:
        self.image = image

    @cached_property
    def plan(self) -> ProgramPlan:
        return plan_of(self.image)

    @property
    def schema(self) -> Schema:
        """The `columns`, `label` and `classes` of the data that `firmstep train` was given."""
        return Schema.parse(self.image.notes.get(KEY), self.image.origin)

    def save(self, path: FilePath) -> None:
        """Writes one .fprog file. Whenever power fails, `path` is the whole old file or the new."""
        self.image.write(path, self.image.section("state"))

    def save_c_folder(self, path: FilePath, **settings: Any) -> None:
        """Writes a folder of C that builds by itself: this program, and the runtime that it needs.

        `settings` are those of `session`, and the device then trains as that session would.
        """
        from .c_folder import write_c_folder

        write_c_folder(self.session(threads=1, **settings), self.image, path)

    def session(
        self,
        *,
        budget: int | str | None = None,
        arena: Any = None,
        threads: int | None = None,
        backend: str | None = None,
        **settings: Any,
    ) -> ProgramSession:
        """A session that starts from the program's weights, with everything in one arena.

        Args:
            budget: A cap on the arena. None is the one that the program was compiled for, if any.
            arena: A writable buffer to live in, of at least `plan.nbytes`.
            threads, backend: As for an optimizer. Neither changes a result.
            settings: `optimizer`, `accumulate`, and the optimizer's keywords, such as `lr`.
                Those that `compile` was given are the defaults.
        """
        image, compiled = self.image, self.image.notes["settings"]
        if settings.get("optimizer", compiled["optimizer"]) != compiled["optimizer"]:
            # Only these settings mean the same to another optimizer.
            compiled = {k: v for k, v in compiled.items() if k in ("state_dtype", "accumulate")}
        settings = compiled | settings
        need = optimizer_plan_of(image, {k: v for k, v in settings.items() if k in _SIZING})
        engine_bytes = lib.fstep_engine_bytes(image.header)
        cap = image.notes.get("budget") if budget is None else parse_budget(budget)
        whole = _arena_for(engine_bytes + need.nbytes, cap, arena)

        first, rest = whole.split(engine_bytes)
        first.occupy()
        try:
            pool = thread_pool(threads)
            module = Module(image, first, pool, backend)
            del settings["optimizer"]
            kind: Any = choose("optimizer", need.algorithm, OPTIMIZERS)
            accumulate = settings.pop("accumulate", 1)
            helpers = 1 if image.notes.get("trains on one thread") else pool
            optimizer = kind(
                module.parameters, arena=rest, threads=helpers, backend=backend, **settings
            )
            return ProgramSession(
                module, optimizer, accumulate, settings.get("nonfinite") == "skip"
            )
        except BaseException:
            first.vacate()
            raise

    def __repr__(self) -> str:
        weights = self.image.with_role("weight")
        return f"<firmstep.Program: {len(weights)} trained tensors, {self.plan.nbytes:,} bytes>"


def _arena_for(required: int, budget: int | None, buffer: Any) -> Arena:
    given = None if buffer is None else Arena.borrow(buffer, budget)
    available = given.budget if given else required if budget is None else budget
    if available < required:
        needed, has = format_shortfall(required, available)
        what = "the budget is" if available == budget else "the arena has"
        raise MemoryAllocationFailed(
            f"training needs {needed} with these settings, but {what} {has}; "
            "give it more, or compile for this budget and these settings",
            required,
            available,
        )
    return given or Arena.private(required, required)


def load_program(path: FilePath) -> Program:
    """Opens and verifies a .fprog file. The frozen weights of a large one stay in the file."""
    program = Program(Image.read(path))
    try:
        list(program.plan.by_layer())  # reads every note and name, so that a bad one shows now
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as cause:
        raise program.image.corrupt(f"its notes or names are wrong ({cause})") from None
    return program
