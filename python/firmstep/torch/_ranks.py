"""Lets the processes that train one model agree between the two halves of a step.

The ranks are those of FSDP2's mesh, of a ZeroRedundancyOptimizer, or of `process_group=`. Any other
optimizer stays on its own, since a collective that only some ranks call would hang.
"""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.errors import (
    Error,
    InvalidArgument,
    InvalidState,
    MemoryAllocationFailed,
    NonFiniteGradient,
)
from .._base.tensors import TensorTable
from .._optimizer.optimizer import StepInfo
from ..lowlevel import lib
from ._core import Core
from ._internals import is_sharded, local
from ._settings import ParamGroup


class Ranks:
    def __init__(self, process_group: Any = None, zero: Any = None) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise InvalidArgument(f"process_group must be a ProcessGroup, not {process_group!r}")
        #: Whether each rank holds other parameters, as under a ZeroRedundancyOptimizer.
        self.partitioned = zero is not None
        self._given = [group for group in [zero.process_group if zero else process_group] if group]
        #: Gathering over each of these in turn reaches every rank. Empty for a lone process.
        self.groups: list[Any] = self._given

    def look_for_mesh(self, groups: list[ParamGroup]) -> None:
        """Called after each edit, since accelerate gives an optimizer FSDP2's parameters late."""
        sharded: list[Any] = [p for group in groups for p in group["params"] if is_sharded(p)]
        if any(placement.is_partial() for p in sharded for placement in p.placements):
            raise InvalidArgument("a parameter with a Partial placement cannot be updated in place")
        meshes = {p.device_mesh: set(p.device_mesh.mesh.flatten().tolist()) for p in sharded}
        if meshes and not self.partitioned:
            widest = max(meshes, key=lambda mesh: len(meshes[mesh]))
            if not all(ranks <= meshes[widest] for ranks in meshes.values()):
                raise InvalidArgument(
                    "the parameters lie on unrelated meshes; give each its own optimizer"
                )
            self.groups = [*widest.get_all_groups(), *self._given]

    @property
    def is_alone(self) -> bool:
        """DistributedDataParallel leaves no mark, so any other process may share the model."""
        if self.groups:
            return self._size == 1 and self.groups is self._given
        return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.share(error)
            raise
        if self.groups and any(self._gather([False, 0, 0])[0]):
            raise self._refusals(None)[0]

    def share(self, error: Exception) -> None:
        """Tells the other ranks of a failure, in place of this rank's part in their agreement."""
        self._gather([True, 0, 0])
        self._refusals(error)

    def agree(
        self, core: Core, table: TensorTable, stepped: list[Tensor]
    ) -> tuple[StepInfo, float]:
        """Prepares the step. Returns whether every rank can apply it, and with what clip factor.

        It takes one small collective, and a second only when the step is refused.
        """
        failure, squares, safe_factor = None, math.nan, 0.0
        try:
            core.prepare(table)
            squares = self._share_of(core.report.sum_of_squares, stepped)
            safe_factor = core.report.safe_factor
        except Exception as error:
            failure = error
        failed, all_squares, safe_factors = self._gather([bool(failure), squares, safe_factor])
        squares = math.fsum(all_squares)
        norm = math.sqrt(squares) if self.groups else core.report.grad_norm
        factor = lib.fstep_clip_factor(core.handle.config.max_grad_norm, squares)
        if not any(failed) and factor <= min(safe_factors):
            return StepInfo(norm, True), factor
        if not any(failed) and factor > safe_factor:
            try:
                core.commit(table, factor)  # is refused, and names the tensor
            except Error as error:
                failure = error
        for refusal in self._refusals(failure):
            if not (core.handle.skips and isinstance(refusal, NonFiniteGradient)):
                raise refusal
        return StepInfo(norm, False), factor

    @property
    def _size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    def _share_of(self, squares: float, parameters: list[Tensor]) -> float:
        """This rank's part of the global sum of squares, in which each element counts once."""
        if self.partitioned or not parameters:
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
        for group in self.groups:
            rows = rows.to(_device_of(group))
            parts = [torch.empty_like(rows) for _ in range(group.size())]
            dist.all_gather(parts, rows, group)
            rows = torch.cat(parts)
        return rows.T.tolist()

    def _refusals(self, error: Exception | None) -> list[Exception]:
        """Every rank's error, each saying where it arose."""
        refusals = [_on_this_rank(error) if self.groups else error] if error else []
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, refusals, group)
            refusals = [refusal for part in parts for refusal in part]
        return refusals


def _device_of(group: Any) -> str:
    """The CPU if the group can send from there, which NCCL alone cannot."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def _on_this_rank(error: Exception) -> Exception:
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


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is constructing this optimizer, if one is.

    It passes only a share of the parameters and does not say so, so only the call stack shows it.
    """
    module = sys.modules.get("torch.distributed.optim")
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_code is module.ZeroRedundancyOptimizer.__init__.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
