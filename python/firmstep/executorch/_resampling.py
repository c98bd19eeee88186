"""Average pooling, upsampling and padding, and their gradients, one axis at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

Along = Callable[[Tensor, int], Tensor]


def _taps(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The columns that each row of a sparse matrix reads, and their weights.

    A row with fewer than the others reads its first again, with a weight of zero.
    """
    weights, columns = matrix.abs().topk(int(matrix.count_nonzero(1).max()))
    used = weights != 0
    return columns.where(used, columns[:, :1]), matrix.gather(1, columns)


def _separable(x: Tensor, shape: Sequence[int], along: Along, backward: bool = True) -> Tensor:
    """A linear map of images of this shape, or its gradient.

    `along(columns, axis)` is the map of the height (0) or the width (1), on one-pixel-wide images.
    Applied to the identity it yields its own matrix, so no rule of padding or rounding is restated.
    A product with that whole matrix would spread one NaN over the image.
    """
    leading = x.shape[:-2]
    x = x.reshape(-1, *x.shape[-2:]).permute(1, 2, 0)  # so that one index picks a long run
    for axis in (0, 1):
        size = shape[axis - 2]
        with _disable_current_modes():  # now, and not at every step
            matrix = along(torch.eye(size).view(size, 1, size, 1), axis).view(size, -1)
            sources, weights = _taps(matrix if backward else matrix.T)
            unread = ~weights.any(1).view(-1, 1, 1)
            sources, weights, has_gaps = sources.flatten(), weights[:, None], bool(unread.any())
        taps = x.contiguous().index_select(0, sources).view(len(weights), weights.shape[-1], -1)
        mapped = torch.bmm(weights, taps).view(len(weights), *x.shape[1:])
        x = (mapped.masked_fill(unread, 0) if has_gaps else mapped).transpose(0, 1)
    return x.permute(2, 0, 1).contiguous().view(*leading, *x.shape[:2])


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


def avg_pool(x: Tensor, *arguments: Any) -> Any:
    """Faster than ExecuTorch's kernel. A long axis would take too much memory to export."""
    if x.dtype != torch.float32 or max(x.shape[-2:]) > 256:
        return NotImplemented
    return _separable(x, x.shape, _averaging(*arguments), backward=False)


def avg_pool_backward(grad: Tensor, x: Tensor, *arguments: Any) -> Tensor:
    return _separable(grad, x.shape, _averaging(*arguments))


def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    def along(columns: Tensor, axis: int) -> Any:
        return aten._adaptive_avg_pool2d(columns, (grad.shape[axis - 2], 1))

    return _separable(grad, x.shape, along)


def _upsampling(upsample: Callable[..., Tensor], size: list[int], *rest: Any) -> Along:
    align_corners = [value for value in rest if isinstance(value, bool)]
    scales = [*rest[len(align_corners) :], None, None]
    return lambda x, axis: upsample(x, (size[axis], 1), *align_corners, scales[axis], None)


def upsample_backward(upsample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad, size, shape, *rest: _separable(
        grad, shape, _upsampling(upsample, size, *rest)
    )


def bicubic(x: Tensor, *arguments: Any) -> Tensor:
    return _separable(x, x.shape, _upsampling(aten.upsample_bicubic2d, *arguments), backward=False)


def replication_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    def along(columns: Tensor, axis: int) -> Any:
        return aten.replication_pad2d(columns, [0, 0, *(padding[2:], padding[:2])[axis]])

    return _separable(grad, x.shape, along)
