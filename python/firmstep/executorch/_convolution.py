"""Convolutions of any rank and kind, and their gradients, as matrix products.

XNNPACK convolves only with fixed weights but multiplies any matrices, and ExecuTorch's own
backward kernel is slow and takes only plain two-dimensional convolutions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Axis(NamedTuple):
    """One spatial axis of a plain convolution."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int

    def sources(self, backward: bool) -> list[int]:
        """For each position and tap, the position read; one past the end stands for zero."""
        positions, size = (self.inputs, self.outputs) if backward else (self.outputs, self.inputs)
        table = [size] * (positions * self.taps)
        for output in range(self.outputs):
            for tap in range(self.taps):
                pixel = output * self.stride - self.padding + tap * self.dilation
                if 0 <= pixel < self.inputs:
                    position, source = (pixel, output) if backward else (output, pixel)
                    table[position * self.taps + tap] = source
        return table


def _axes(
    inputs: Sequence[int], outputs: Sequence[int], weight: Tensor, *geometry: list[int]
) -> list[_Axis]:
    each = (values * len(inputs) if len(values) == 1 else values for values in geometry)
    return list(map(_Axis, inputs, outputs, weight.shape[2:], *each))


def _channels_last(x: Tensor, groups: int) -> Tensor:
    """[batch, channels, *space] as [groups, batch, *space, channels of one group]."""
    return torch.unflatten(x, 1, (groups, -1)).movedim((1, 2), (0, -1))


def _patches(x: Tensor, axes: list[_Axis], groups: int, backward: bool = False) -> Tensor:
    """[groups, batch and positions, taps (last axis first) and channels]."""
    x = _channels_last(x, groups).flatten(0, 1)
    for axis in axes:
        sources = axis.sources(backward)
        x = x.movedim(1, -2)
        if max(sources) == x.shape[-2]:
            x = torch.nn.functional.pad(x, (0, 0, 0, 1))
        if sources != list(range(x.shape[-2])):
            x = x.index_select(-2, torch.tensor(sources))
        x = torch.unflatten(x, -2, (-1, axis.taps)).flatten(-2)
    return x.reshape(groups, -1, x.shape[-1])


def _apply(x: Tensor, weight: Tensor, axes: list[_Axis], groups: int, backward: bool) -> Tensor:
    """The plain convolution or, with `backward`, its transpose."""
    taps = range(weight.dim(), 2, -1)
    channels = (1, 2) if backward else (2, 1)
    matrix = torch.unflatten(weight, 0, (groups, -1)).permute(0, *taps, *channels).flatten(1, -2)
    product = _patches(x, axes, groups, backward) @ matrix
    space = [axis.inputs if backward else axis.outputs for axis in axes]
    result = product.view(groups, len(x), *space, -1).movedim((0, -1), (1, 2))
    return result.flatten(1, 2).contiguous()


def _weight_gradient(x: Tensor, grad: Tensor, axes: list[_Axis], groups: int) -> Tensor:
    product = _channels_last(grad, groups).flatten(1, -2).mT @ _patches(x, axes, groups)
    taps_reversed = product.view(grad.shape[1], *(axis.taps for axis in reversed(axes)), -1)
    return taps_reversed.permute(0, *range(len(axes) + 1, 0, -1)).contiguous()


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = geometry
    with torch.utils._python_dispatch._disable_current_modes():
        shapes = (torch.empty(tensor.shape, device="meta") for tensor in (x, weight))
        result = torch.ops.aten.convolution(*shapes, None, *geometry).shape
    inputs, outputs = (result[2:], x.shape[2:]) if transposed else (x.shape[2:], result[2:])
    axes = _axes(inputs, outputs, weight, stride, padding, dilation)
    y = _apply(x, weight, axes, groups, transposed)
    return y if bias is None else y + bias.view(-1, *[1] * (y.dim() - 2))


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *geometry: Any
) -> tuple[Tensor | None, ...]:
    stride, padding, dilation, transposed, _, groups, wanted = geometry
    source, result = (grad, x) if transposed else (x, grad)
    axes = _axes(source.shape[2:], result.shape[2:], weight, stride, padding, dilation)
    return (
        _apply(grad, weight, axes, groups, not transposed) if wanted[0] else None,
        _weight_gradient(source, result, axes, groups) if wanted[1] else None,
        grad.flatten(2).sum(2).sum(0) if wanted[2] else None,
    )
