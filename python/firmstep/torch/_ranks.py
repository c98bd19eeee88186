"""Lets the processes that train one model agree between the two halves of a step.

The ranks are those of the wrapper: the mesh of FSDP2's parameters, or the process group of a
ZeroRedundancyOptimizer or a DistributedDataParallel. Any other optimizer stays on its own, since
a collective that only some ranks call would hang.
"""

import gc
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._base.errors import Error, InvalidArgument, InvalidState, MemoryAllocationFailed
from .._base.tensors import TensorTable
from .._optimizer.optimizer import StepInfo
from ..lowlevel import lib
from ._binding import Binding
from ._settings import ParamGroup
from ._tensors import is_sharded, local


class Ranks:
    def __init__(self, groups: list[ParamGroup], zero: Any) -> None:
        #: Gathering over each of these in turn reaches every rank. Empty for a lone process.
        self.groups: list[Any] = []
        self._partitioned = zero is not None
        self._ddp: Callable[[], Any] = lambda: None
        self._settled = False
        if zero is not None:
            self.groups = [zero.process_group]
        self.look_for_mesh(groups)

    def look_for_mesh(self, groups: list[ParamGroup]) -> None:
        if not self.groups and (mesh := _widest_mesh(groups)) is not None:
            self.groups = mesh.get_all_groups()

    def look_for_wrapper(self, groups: list[ParamGroup]) -> None:
        """Waits for the first step, since a model may be wrapped after its optimizer is made.
        accelerate then puts FSDP2's parameters in the place of the original ones."""
        if not self._settled:
            self.look_for_mesh(groups)
            self._settled = True
            if not self.groups and (ddp := _ddp_around(groups)):
                self._ddp, self.groups = weakref.ref(ddp), [ddp.process_group]

    @property
    def _talking(self) -> bool:
        # Under Join, a rank that has run out of data answers only DDP's own collectives.
        ddp = self._ddp()
        return bool(self.groups) and not (ddp and ddp._join_config.enable)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.share(error)
            raise
        if self._talking and any(self._gather([False, 0, 0])[0]):
            raise self._refusals(None)[0]

    def share(self, error: Exception) -> None:
        """Tells the other ranks of a failure, in place of this rank's part in their agreement."""
        if self._talking:
            self._gather([True, 0, 0])
            self._refusals(error)

    def step(self, binding: Binding, table: TensorTable, chosen: list[int]) -> StepInfo:
        """One small collective, and a second only when the step is refused."""
        core, parameters = binding.core, [binding.members[index].parameter for index in chosen]
        try:
            failure, squares, safe_factor = None, math.nan, 0.0
            try:
                report = core.prepare(table)
                squares = self._share_of(report.sum_of_squares, parameters)
                safe_factor = report.safe_factor
            except Exception as error:
                failure = error
            failed, all_squares, safe_factors = self._gather([bool(failure), squares, safe_factor])
            squares = math.fsum(all_squares) if self._talking else squares * self._size
            factor = lib.fstep_clip_factor(core.max_grad_norm or 0, squares)
            if not any(failed) and factor <= min(safe_factors):
                binding.commit(table, factor)
                return StepInfo(math.sqrt(squares), True)
            if not any(failed) and factor > safe_factor:
                try:
                    core.commit(table, factor)  # is refused, and names the tensor
                except Error as error:
                    failure = error
            refusals = self._refusals(failure)
            if hard := [refusal for refusal in refusals if not core.skips(refusal)]:
                raise hard[0] from failure
            return StepInfo(math.sqrt(squares), False)
        finally:
            core.abort()

    @property
    def _size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    def _share_of(self, squares: float, parameters: list[Tensor]) -> float:
        """This rank's part of the global sum of squares, in which each element counts once."""
        if self._partitioned or not parameters:
            return squares
        size = self._size
        weights = [_shards(parameter) / size for parameter in parameters]
        usual = max(weights)
        squares *= usual
        for parameter, weight in zip(parameters, weights, strict=True):
            if weight != usual:  # the core gives only the total, so these are read again
                norm = torch.linalg.vector_norm(local(parameter.grad), dtype=torch.float64)
                squares -= (usual - weight) * float(norm) ** 2
        return max(squares, 0.0)

    def _gather(self, values: list[float]) -> list[list[float]]:
        """For each value, that of every rank, in the same order on all."""
        rows = torch.tensor([values], dtype=torch.float64, device="cpu")
        for group in self.groups if self._talking else ():
            parts = [torch.empty_like(rows) for _ in range(group.size())]
            dist.all_gather(parts, rows, group)
            rows = torch.cat(parts)
        return rows.T.tolist()

    def _refusals(self, error: Exception | None) -> list[Error]:
        """Every rank's error, each saying where it arose."""
        refusals = [_on_this_rank(error)] if error else []
        for group in self.groups if self._talking else ():
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, refusals, group)
            refusals = [refusal for part in parts for refusal in part]
        return refusals


def _on_this_rank(error: Exception) -> Error:
    message = f"on rank {dist.get_rank()}: {error}"
    if isinstance(error, MemoryAllocationFailed):
        return MemoryAllocationFailed(message, error.required, error.available)
    return type(error)(message) if isinstance(error, Error) else InvalidState(message)


def _shards(parameter: Any) -> int:
    """Into how many different parts the ranks have cut this parameter."""
    if not is_sharded(parameter):
        return 1
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def _widest_mesh(groups: list[ParamGroup]) -> Any:
    sharded = [p for group in groups for p in group["params"] if is_sharded(p)]
    if any(placement.is_partial() for p in sharded for placement in p.placements):
        raise InvalidArgument("a parameter with a Partial placement cannot be updated in place")
    meshes = {p.device_mesh: set(p.device_mesh.mesh.flatten().tolist()) for p in sharded}
    widest = max(meshes, key=lambda mesh: len(meshes[mesh]), default=None)
    if not all(ranks <= meshes[widest] for ranks in meshes.values()):
        raise InvalidArgument("the parameters lie on unrelated meshes; give each its own optimizer")
    return widest


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is constructing this optimizer, if one is. It tells the
    optimizer nothing, yet gives it only a share of the parameters."""
    module = sys.modules.get("torch.distributed.optim")
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_code is module.ZeroRedundancyOptimizer.__init__.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _ddp_around(groups: list[ParamGroup]) -> Any:
    """DistributedDataParallel leaves no mark on its parameters, so only the heap can tell."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    ours = {id(parameter) for group in groups for parameter in group["params"]}
    gc.collect()  # a discarded wrapper must be gone on every rank alike
    found = [
        wrapper
        for wrapper in gc.get_objects()
        if issubclass(type(wrapper), DistributedDataParallel)
        and not ours.isdisjoint(map(id, getattr(wrapper, "_module_parameters", ())))
    ]
    return found[0] if len({id(wrapper.process_group) for wrapper in found}) == 1 else None
