"""Draws which part of the arena holds what, from the start of a step to its end."""

import itertools
import os
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from .._base.errors import InvalidArgument
from .._base.files import FilePath, expand, replacing
from .._base.sizes import format_size
from .._base.tensors import format_name
from .image import Image
from .plan_notes import plan_notes

_LOOKS = {  # a colour and a legend
    "fixed": ("#c9ccd2", "weights and moments"),
    "activations": ("#8dbbe8", "activations"),
    "slices": ("#9fdabf", "scratch for a few rows"),
    "gradients": ("#f0a160", "gradients"),
}
_UPDATE = 95  # the optimizer comes last, and gets a nominal share of the time
_LETTERS_ACROSS, _LINES_HIGH = 150, 30


def draw(image: Image, parts: Mapping[str, int], path: FilePath) -> None:
    kind = os.path.splitext(expand(path))[1][1:].lower()
    if kind not in ("png", "svg", "pdf"):
        raise InvalidArgument(f"a picture's name ends in .png, .svg or .pdf, unlike {path}")
    if not (facts := plan_notes(image)):
        raise InvalidArgument(f"{image.origin} has no notes on its plan")
    total = sum(parts.values())
    fixed = total - parts["gradients"] - parts.get("activations and scratch", 0)
    unit, unit_name = (1 << 20, "MiB") if total >= 4 << 20 else (1 << 10, "KiB")
    work = sum(facts["stage times"]) or 1
    edges = [0, *(_UPDATE * t / work for t in itertools.accumulate(facts["stage times"])), 100]
    budget = image.notes.get("budget") or 0
    shows_budget = 0 < budget <= 2 * total

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(
        title=f"An arena of {format_size(total)}",
        xlabel="the course of a step, in % of its work",
        ylabel=unit_name,
        xlim=(0, 100),
        ylim=(0, 1.08 * max(total, budget * shows_budget) / unit),
    )
    axes.spines[["top", "right"]].set_visible(False)
    _box(axes, Rectangle((0, 0), 100, fixed / unit), "fixed")
    for what, offset, size, first, last, *layer in facts["blocks"]:
        corner = edges[first], (fixed + 4 * offset) / unit
        box = Rectangle(corner, edges[last + 1] - edges[first], 4 * size / unit)
        _box(axes, box, what, "".join(layer))
    axes.axvline(_UPDATE, color="grey", linestyle=":", linewidth=1)
    axes.text(97.6, 0.6 * total / unit, "update", rotation=90, ha="center", color="grey")
    if shows_budget:
        axes.axhline(budget / unit, color="black", linestyle="--", linewidth=1)
        axes.text(1, 1.005 * budget / unit, f"budget: {format_size(budget)}", va="bottom")
    handles = [Patch(color=colour, label=label) for colour, label in _LOOKS.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=130)


def _box(axes: Axes, box: Rectangle, kind: str, layer: str = "") -> None:
    """It bears its layer's name, if there is room."""
    box.set(facecolor=_LOOKS[kind][0], edgecolor="white", linewidth=0.5)
    axes.add_patch(box)
    name = format_name(layer.removeprefix("layer "))
    is_wide = box.get_width() / 100 * _LETTERS_ACROSS > len(name)
    if name and is_wide and box.get_height() * _LINES_HIGH > axes.get_ylim()[1]:
        x, y = box.get_center()
        axes.text(x, y, name, ha="center", va="center", size=7, parse_math=False)
