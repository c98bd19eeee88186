"""Resize, to the nearest element or along straight lines."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...._base.tensors import Array
from ...graph import Node
from ...layers.resampling import interpolate, nearest
from ...layers.support import require
from ...limits import check_table
from ...shapes import most
from .table import Call, operator

#: Where the result's elements i lie in the input, given both lengths and the scale.
_SOURCES: dict[str, Callable[[Array, int, int, float], Array]] = {
    "half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, old, new, scale: ((i + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda i, old, new, scale: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, old, new, scale: i / scale,
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize", tensors=1)
def _resize(
    x: Node,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    call: Call,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    transform = coordinate_transformation_mode
    require(call.opset >= 11, "it before opset 11")
    require(mode in ("nearest", "linear"), f"the mode {mode}")
    require(not antialias, "antialiasing")
    require(transform in _SOURCES, f"the coordinates {transform}")
    require(keep_aspect_ratio_policy == "stretch", "keeping the aspect ratio")
    for axis, given in zip(axes or range(x.rank), sizes or scales, strict=True):
        old = most(x.shape[axis])
        new, scale = (given, given / old) if sizes else (int(np.float32(old * given)), given)
        if scale == 1:
            continue
        require(transform != "align_corners" or sizes or new == old * scale, "an uneven scale here")
        check_table(new)
        sources = _SOURCES[transform](np.arange(new), old, new, scale)
        if mode == "linear":
            x = interpolate(x, axis, sources)
        else:  # a source that is a whole number, or a half, must not be missed by a hair
            x = nearest(x, axis, _ROUNDINGS[nearest_mode](sources.round(9)).clip(0))
    return x
