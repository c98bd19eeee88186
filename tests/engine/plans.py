"""Plans one traced model in many ways, and compares what the plans compute."""

import importlib
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

import firmstep
from engine.checker import Checker
from firmstep._base.budget import parse_budget
from firmstep._compiler import build, schedule
from firmstep._compiler.memory import Layout, LocalMemory
from firmstep._compiler.place import Block
from firmstep._compiler.stages import Member, Stage, find_stages
from firmstep._engine.inputs import Inputs
from firmstep.lowlevel import lib

_compile = importlib.import_module("firmstep._compiler.compile")
_SMALL_SCALE = {"LIGHT": 8, "WORTH_THREADS": 40, "PER_CALL": 1, "_TINY": 16, "_CACHE": 1024}


@contextmanager
def small_scale():
    """Makes the compiler treat a tiny model as it would a large one."""
    modules = [m for name, m in sys.modules.items() if name.startswith("firmstep._compiler.")]
    with ExitStack() as stack:
        for name, value in _SMALL_SCALE.items():
            owners = [module for module in modules if name in vars(module)]
            assert owners, name
            for module in owners:
                stack.enter_context(mock.patch.object(module, name, value))
        yield


class _PlainScheduler:
    """One step after another, just as they were lowered, with new memory for every buffer."""

    def __init__(self, steps, *_):
        self.stages = [Stage([Member(step)]) for step in steps]
        buffers = (access.buffer for step in steps for access in step.operands)
        self.buffers = {b: Block(b.size, 0, 0) for b in buffers if b.region == "work"}

    def schedule(self, limit):
        ends = np.cumsum([0, *(buffer.size for buffer in self.buffers)]).tolist()
        no_local = [LocalMemory({}, 0, 1, 1)] * len(self.stages)
        offsets, size = dict(zip(self.buffers, ends, strict=False)), ends[-1] + ends[-1] % 2
        return Layout(self.stages, no_local, self.buffers, {}, 1, offsets, size)


class Planner:
    """Tracing takes longer than planning, so it is done once."""

    def __init__(self, model, batch, **options):
        self.batch = batch
        with (
            mock.patch.object(_compile, "build", wraps=build.build) as spy,
            mock.patch.object(build, "Scheduler", _PlainScheduler),
        ):
            self.plain = firmstep.compile(model, batch, **options)
        self._model, self._fewest, _, self._notes = spy.call_args.args
        self._expected = {}

    def plan(self, budget=None, threads=8, **settings):
        budget = None if budget is None else parse_budget(budget)
        notes = {**self._notes, "budget": budget}
        notes["settings"] = {**notes["settings"], **settings}
        return firmstep.Program(build.build(self._model, self._fewest, threads, notes))

    def smallest(self, slicing, threads=8):
        """With this way of slicing, whether or not the compiler would choose it."""
        usual = schedule.Scheduler.schedule
        with (
            mock.patch.object(schedule, "find_stages", lambda x, _: find_stages(x, slicing)),
            mock.patch.object(schedule.Scheduler, "schedule", lambda self, _: usual(self, 0)),
        ):
            return self.plan(None, threads)

    def keeping(self, keep, threads=8):
        """It recomputes all the forward values but those for which `keep()` is true."""

        def recompute(passes, _):
            return usual(passes, {buffer for buffer in passes.writers if keep()})

        usual = schedule.recompute
        with mock.patch.object(schedule, "recompute", recompute):
            return self.plan(None, threads)

    def refusal(self, budget=0, threads=8, **settings):
        try:
            self.plan(budget, threads, **settings)
        except firmstep.MemoryAllocationFailed as error:
            return error
        raise AssertionError(f"{budget} bytes are enough")

    def assert_same_bits(self, program, rows, threads, backend=None):
        rows = max(rows, self._fewest[0])
        actual = _bits(program, self.batch, rows, threads, backend)
        expected = _bits(self.plain, self.batch, rows, threads, None)
        assert [name for name in expected if actual[name] != expected[name]] == []

    def assert_same_formulas(self, program, rows, threads):
        """Returns what the checker saw the program do."""
        checker, rows = Checker(program.image.data), max(rows, self._fewest[0])
        for kind in range(lib.FSTEP_ROUTINES):
            if (kind, rows) not in self._expected:
                self._expected[kind, rows] = Checker(self.plain.image.data).run(kind, rows)
            assert np.array_equal(checker.run(kind, rows, threads), self._expected[kind, rows])
        return checker.seen


def _bits(program, batch, rows, threads, backend):
    batch = [x[:rows] for x in batch]
    arena = np.full(program.plan.nbytes // 4 + 16, np.nan, np.float32)
    module = program.session(arena=arena, threads=threads, backend=backend).module
    module.forward_backward(*batch)  # so that the buffers and the noise have moved on
    loss, gradients = module.forward_backward(*batch)
    found = {name: x.tobytes() for name, x in {**gradients, **module.buffers}.items()}
    used = [batch[n] for n in Inputs(program.image, lib.FSTEP_PREDICTION, True).numbers]
    others = {"loss": loss, "evaluation": module.evaluate(*batch), "output": module.predict(*used)}
    return found | {name: np.asarray(x).tobytes() for name, x in others.items()}
