"""Draws which part of the arena holds what, from the start of a step to its end."""

import itertools
import os
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from .._base.errors import InvalidArgument
from .._base.files import FilePath, expand, replacing
from .._base.sizes import format_size
from .image import Image

_COLOURS = {
    "weights, moments and tables": "#b8bcc4",
    "activations": "#4c8fd1",
    "slices": "#8fd0b5",
    "gradients": "#e8904a",
}


def draw(image: Image, parts: Mapping[str, int], path: FilePath) -> None:
    kind = os.path.splitext(expand(path))[1][1:].lower()
    if kind not in ("png", "svg", "pdf"):
        raise InvalidArgument(f"a picture's name ends in .png, .svg or .pdf, unlike {path}")
    if not (facts := image.notes.get("plan")):
        raise InvalidArgument(f"{image.origin} has no notes on its plan")
    total = sum(parts.values())
    fixed = total - parts["gradients"] - parts.get("activations and scratch", 0)
    unit, unit_name = (1 << 20, "MiB") if total >= 4 << 20 else (1 << 10, "KiB")
    work = sum(facts["stage times"]) or 1
    # The optimizer's update comes last, and gets a nominal share of the time.
    edges = [0, *(95 * t / work for t in itertools.accumulate(facts["stage times"])), 100]

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.axhspan(0, fixed / unit, color=next(iter(_COLOURS.values())))
    for what, offset, size, first, last in facts["blocks"]:
        corner = edges[first], (fixed + 4 * offset) / unit
        width, height = edges[last + 1] - edges[first], 4 * size / unit
        axes.add_patch(Rectangle(corner, width, height, fc=_COLOURS[what], ec="white", lw=0.3))
    if budget := image.notes.get("budget"):
        axes.axhline(budget / unit, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 100), ylim=(0, 1.03 * total / unit), ylabel=f"arena, {unit_name}")
    axes.set(
        xlabel="% of a step: forward, backward, update", title=f"An arena of {format_size(total)}"
    )
    handles = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=130)
