"""Operators that ExecuTorch lacks, gets wrong or runs slowly, in terms of others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import binary_cross_entropy
from torch.utils._python_dispatch import _disable_current_modes

from . import _reductions, _resampling
from ._convolution import convolution, convolution_backward
from ._resampling import upsample_backward

aten = torch.ops.aten


def _tiled_max_pool(
    x: Tensor,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """For windows that tile the image, three times as fast as ExecuTorch's kernel."""
    if list(stride or kernel) != list(kernel) or any(padding) or max(dilation) > 1 or ceil_mode:
        return NotImplemented
    *_, height, width = x.shape
    rows, columns = kernel[0], kernel[-1]

    def windows(image: Tensor) -> Tensor:
        whole = image[..., : height - height % rows, : width - width % columns]
        tiles = whole.reshape(-1, rows, width // columns, columns).transpose(1, 2)
        return tiles.reshape(*image.shape[:-2], height // rows, width // columns, -1)

    with _disable_current_modes():
        pixels = windows(torch.arange(height * width).view(height, width))
        corners, offsets = pixels[..., 0].clone(), pixels[0, 0].clone()
    values = windows(x)
    best = values.argmax(-1)
    return values.amax(-1), offsets.index_select(0, best.flatten()).view(best.shape) + corners


def _max_pool(xnnpack: bool) -> Callable[..., Any]:
    calling_kernel = False

    def pool(x: Tensor, *arguments: Any) -> Any:
        nonlocal calling_kernel
        if calling_kernel or not x.is_floating_point():
            return NotImplemented
        if xnnpack and (tiled := _tiled_max_pool(x, *arguments)) is not NotImplemented:
            return tiled
        # ExecuTorch's kernel passes over a NaN, so it only finds the places, with NaN as largest.
        calling_kernel = True
        _, places = aten.max_pool2d_with_indices(x.masked_fill(x.isnan(), torch.inf), *arguments)
        calling_kernel = False
        return x.flatten(-2).gather(-1, places.flatten(-2)).view(places.shape), places

    return pool


def _max_pool_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    # ExecuTorch's own kernel adds into an output that it never clears.
    indices = arguments[-1]
    zeros = x.new_zeros(x.flatten(-2).shape)
    return zeros.scatter_add(-1, indices.flatten(-2), grad.flatten(-2)).view(x.shape)


def _adaptive_max_pool(x: Tensor, size: list[int]) -> Any:
    (height, spare_rows), (width, spare_columns) = map(divmod, x.shape[-2:], size)
    if spare_rows or spare_columns:
        return NotImplemented
    return aten.max_pool2d_with_indices(x, (height, width))


def _constant_pad(x: Tensor, padding: list[int], value: float = 0) -> Any:
    """The gradient of padding is negative padding, which ExecuTorch refuses."""
    if min(padding, default=0) >= 0:
        return NotImplemented
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        start = max(-before, 0)
        x = x.narrow(-axis, start, x.shape[-axis] - start + min(after, 0))
    rest = [max(amount, 0) for amount in padding]
    return aten.constant_pad_nd(x, rest, value) if any(rest) else x.clone()


def _expand(x: Tensor, shape: list[int], **_: Any) -> Any:
    """`@` expands its operands even if they have the shape, and ExecuTorch copies them slowly."""
    return x.view(shape) if list(x.shape) == list(shape) else NotImplemented


def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    """ReLU's. ExecuTorch's `where` takes twice as long if it must broadcast a zero."""
    return torch.where(x <= threshold, grad.new_zeros(grad.shape), grad)


def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any) -> Any:
    """Eager refuses a probability outside [0, 1]. Here that becomes an index out of range."""
    outside = ((x < 0) | (x > 1) | (target < 0) | (target > 1)).any()
    zero = target.new_zeros(1).index_select(0, outside.long().view(1)).view(())
    return binary_cross_entropy(x, target + zero, *rest)


def _unless_plain_2d(decomposition: Callable[..., Any], transposed: int) -> Callable[..., Any]:
    def choose(*arguments: Any) -> Any:
        plain = arguments[0].dim() == 4 and not arguments[transposed]
        return NotImplemented if plain else decomposition(*arguments)

    return choose


def decompositions(xnnpack: bool) -> dict[Any, Callable[..., Any]]:
    """PyTorch's table for the core operator set, with the additions that training needs."""
    forward: Callable[..., Any] = convolution
    backward: Callable[..., Any] = convolution_backward
    if not xnnpack:  # ExecuTorch's own kernels need less memory than matrix products
        forward, backward = _unless_plain_2d(forward, 6), _unless_plain_2d(backward, 7)
    norms = [aten.native_batch_norm, aten._native_batch_norm_legit, aten.linalg_vector_norm]
    norms += [aten.native_layer_norm, aten.native_group_norm]
    return {
        **core_aten_decompositions(),
        **get_decompositions(norms),
        **({aten.avg_pool2d.default: _resampling.avg_pool} if xnnpack else {}),
        aten.sum.dim_IntList: _reductions.total,
        aten.mean.default: _reductions.mean,
        aten.mean.dim: _reductions.mean,
        aten.cumsum.default: _reductions.cumsum,
        aten.var_mean.correction: _reductions.var_mean,
        aten.var.correction: lambda *args, **kwargs: _reductions.var_mean(*args, **kwargs)[0],
        aten.native_group_norm_backward.default: _reductions.group_norm_backward,
        aten.binary_cross_entropy.default: _binary_cross_entropy,
        aten.max_pool2d_with_indices.default: _max_pool(xnnpack),
        aten.convolution.default: forward,
        aten.convolution_backward.default: backward,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
        aten.adaptive_max_pool2d_backward.default: _max_pool_backward,
        aten.avg_pool2d_backward.default: _resampling.avg_pool_backward,
        aten._adaptive_avg_pool2d_backward.default: _resampling.adaptive_avg_pool_backward,
        aten.upsample_nearest2d_backward.default: upsample_backward(aten.upsample_nearest2d),
        aten.upsample_bilinear2d_backward.default: upsample_backward(aten.upsample_bilinear2d),
        aten.upsample_bicubic2d_backward.default: upsample_backward(aten.upsample_bicubic2d),
        aten.replication_pad2d_backward.default: _resampling.replication_pad_backward,
        aten.threshold_backward.default: _threshold_backward,
        aten.upsample_bicubic2d.default: _resampling.bicubic,
        aten.expand.default: _expand,
        aten.constant_pad_nd.default: _constant_pad,
        aten.adaptive_max_pool2d.default: _adaptive_max_pool,
        aten.empty_like.default: lambda x, dtype=None, **_: x.new_zeros(x.shape, dtype=dtype),
        aten.new_empty_strided.default: lambda x, shape, strides, **_: x.new_zeros(shape),
    }
