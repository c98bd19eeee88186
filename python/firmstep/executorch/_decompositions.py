"""Operators that ExecuTorch lacks, gets wrong or runs slowly, in terms of others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.utils._python_dispatch import _disable_current_modes

from ._convolution import convolution, convolution_backward

aten = torch.ops.aten

Along = Callable[[Tensor, int], Tensor]


def _max_pool(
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


def _separable(x: Tensor, shape: Sequence[int], along: Along, backward: bool = True) -> Tensor:
    """A linear map of images of this shape, or its gradient, as two matrix products.

    `along(columns, axis)` is the map of the height (0) or the width (1), on one-pixel-wide images.
    Applied to the identity it yields its own matrix, so no rule of padding or rounding is restated.
    """
    for axis in (1, 0):
        size = shape[axis - 2]
        with _disable_current_modes():  # now, and not at every step
            matrix = along(torch.eye(size).view(size, 1, size, 1), axis).view(size, -1)
            matrix = matrix.T.contiguous() if backward else matrix
        x = (x @ matrix).mT.contiguous()
    return x


def _averaging(
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Along:
    def along(columns: Tensor, axis: int) -> Tensor:
        k, s, p = (values[axis % len(values)] for values in (kernel, stride or kernel, padding))
        share = divisor and (divisor, 1)[axis]
        return torch.nn.functional.avg_pool2d(
            columns, (k, 1), (s, 1), (p, 0), ceil_mode, count_padding, share
        )

    return along


def _avg_pool(x: Tensor, *arguments: Any) -> Any:
    """Ten times as fast as ExecuTorch's kernel, for as long as the matrices are small.

    A product spreads a NaN over its whole image, so it is not for data, whose holes may be masked.
    """
    if not x.requires_grad or max(x.shape[-2:]) > 256:
        return NotImplemented
    return _separable(x, x.shape, _averaging(*arguments), backward=False)


def _avg_pool_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    return _separable(grad, x.shape, _averaging(*arguments))


def _adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    def along(columns: Tensor, axis: int) -> Any:
        return aten._adaptive_avg_pool2d(columns, (grad.shape[axis - 2], 1))

    return _separable(grad, x.shape, along)


def _upsampling(upsample: Callable[..., Tensor], size: list[int], *rest: Any) -> Along:
    align_corners = [value for value in rest if isinstance(value, bool)]
    scales = [*rest[len(align_corners) :], None, None]
    return lambda x, axis: upsample(x, (size[axis], 1), *align_corners, scales[axis], None)


def _upsample_backward(upsample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad, size, shape, *rest: _separable(
        grad, shape, _upsampling(upsample, size, *rest)
    )


def _bicubic(x: Tensor, *arguments: Any) -> Tensor:
    return _separable(x, x.shape, _upsampling(aten.upsample_bicubic2d, *arguments), backward=False)


def _replication_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    def along(columns: Tensor, axis: int) -> Any:
        return aten.replication_pad2d(columns, [0, 0, *(padding[2:], padding[:2])[axis]])

    return _separable(grad, x.shape, along)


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
    from_torch = [aten.native_batch_norm, aten._native_batch_norm_legit]
    pools = {aten.max_pool2d_with_indices.default: _max_pool, aten.avg_pool2d.default: _avg_pool}
    return {
        **core_aten_decompositions(),
        **get_decompositions(from_torch),
        **(pools if xnnpack else {}),
        aten.convolution.default: forward,
        aten.convolution_backward.default: backward,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
        aten.adaptive_max_pool2d_backward.default: _max_pool_backward,
        aten.avg_pool2d_backward.default: _avg_pool_backward,
        aten._adaptive_avg_pool2d_backward.default: _adaptive_avg_pool_backward,
        aten.upsample_nearest2d_backward.default: _upsample_backward(aten.upsample_nearest2d),
        aten.upsample_bilinear2d_backward.default: _upsample_backward(aten.upsample_bilinear2d),
        aten.upsample_bicubic2d_backward.default: _upsample_backward(aten.upsample_bicubic2d),
        aten.replication_pad2d_backward.default: _replication_pad_backward,
        aten.threshold_backward.default: _threshold_backward,
        aten.upsample_bicubic2d.default: _bicubic,
        aten.expand.default: _expand,
        aten.constant_pad_nd.default: _constant_pad,
        aten.adaptive_max_pool2d.default: _adaptive_max_pool,
        aten.empty_like.default: lambda x, dtype=None, **_: x.new_zeros(x.shape, dtype=dtype),
        aten.new_empty_strided.default: lambda x, shape, strides, **_: x.new_zeros(shape),
    }
