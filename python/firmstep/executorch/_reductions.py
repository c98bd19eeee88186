"""Sums, means and variances that stay accurate on data far from zero.

ExecuTorch adds float32 terms one after another, so a long sum drifts, and its layer and group
norms take a variance as the difference of two large numbers.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import native_group_norm_backward

Dims = list[int] | None

_LONGEST_FLOAT32_SUM = 128


def _terms(x: Tensor, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in dims) if dims and x.dim() else x.numel()


def _would_drift(x: Tensor, dims: Dims, dtype: torch.dtype | None) -> bool:
    return (dtype or x.dtype) == torch.float32 and _terms(x, dims) > _LONGEST_FLOAT32_SUM


def _wide_mean(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return x.sum(dims, keepdim, dtype=torch.float64) / _terms(x, dims)


def total(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not _would_drift(x, dims, dtype):
        return NotImplemented
    return x.sum(dims, keepdim, dtype=torch.float64).float()


def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _wide_mean(x, dims, keepdim).float() if _would_drift(x, dims, dtype) else NotImplemented


def cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    if not _would_drift(x, [dim], dtype):
        return NotImplemented
    return x.cumsum(dim, dtype=torch.float64).float()


def var_mean(
    x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Every normalization comes down to this. It magnifies the least error in the mean."""
    centre = _wide_mean(x, dims, keepdim=True).to(x.dtype)
    deviations = x - centre
    freedom = max(_terms(x, dims) - (1 if correction is None else correction), 0)
    variance = (deviations * deviations).sum(dims, keepdim) / freedom
    return variance, centre.view(variance.shape)


def group_norm_backward(grad: Tensor, x: Tensor, centre: Tensor, *rest: Any) -> Any:
    """torch's formula subtracts the mean only after it has summed, so give it centred data."""
    deviations = (x.reshape(*centre.shape, -1) - centre[..., None]).view(x.shape)
    return native_group_norm_backward(grad, deviations, torch.zeros_like(centre), *rest)
