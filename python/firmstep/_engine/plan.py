"""Where every byte of a program's arena goes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._base.files import FilePath
from .._base.sizes import format_size
from .._base.tensors import format_name, format_shape
from .._optimizer.plan import Plan, plan, sum_bytes
from .._settings import ALGORITHMS
from ..lowlevel import lib
from .checkpoint_size import checkpoint_bytes
from .image import Image
from .plan_notes import plan_notes

_LISTED = 10  # the largest layers get a row each
_LISTED_TENSORS = 30


def optimizer_plan(weights: Mapping[str, Any], settings: Mapping[str, Any]) -> Plan:
    """`settings` are those of `firmstep.plan`, with the algorithm as "optimizer"."""
    others = {key: value for key, value in settings.items() if key != "optimizer"}
    return plan(weights, settings["optimizer"], **others)


def optimizer_plan_of(image: Image, settings: Mapping[str, Any]) -> Plan:
    """To accumulate, an engine also needs room to copy its buffers, in case a step is refused."""
    need = optimizer_plan({t.name: t.sizes for t in image.with_role("weight")}, settings)
    if not need.accumulation_bytes:
        return need
    sums = sum_bytes(floats_to_accumulate(image))
    nbytes = need.nbytes - need.accumulation_bytes + sums
    return replace(need, nbytes=nbytes, accumulation_bytes=sums)


def floats_to_accumulate(image: Image) -> int:
    return sum(tensor.nbytes() for tensor in image.state_tensors) // 4


@dataclass(frozen=True)
class ProgramPlan:
    """The size of a program's arena, to the byte. `str(plan)` shows where the bytes go."""

    nbytes: int
    parts: dict[str, int]
    """Bytes by kind. They add up to `nbytes`."""
    program_bytes: int
    """The read-only program, with its frozen weights, which lies outside the arena."""
    optimizer: Plan = field(repr=False, compare=False)
    image: Image = field(repr=False, compare=False)

    @property
    def trained(self) -> list[str]:
        """The names of the weights that are trained."""
        return [tensor.name for tensor in self.image.with_role("weight")]

    @property
    def checkpoint_bytes(self) -> int:
        """What `optimizer.save` writes, before any properties of your own."""
        return checkpoint_bytes(self.image, self.image.notes["settings"])

    def plot(self, path: FilePath) -> None:
        """Draws the arena over the course of a step, as PNG, SVG or PDF. It needs matplotlib."""
        from .picture import draw

        draw(self.image, self.parts, path)

    def __str__(self) -> str:
        header, optimizer = self.image.header, self.optimizer
        fewest, most = header.routines[lib.FSTEP_TRAINING].fewest_rows, header.most_rows
        rows = f"{fewest} to {most} rows" if fewest < most else f"{most} row{'s' * (most > 1)}"
        if layer := self.image.notes.get("fixed rows"):
            rows = f"exactly {rows}, as {format_name(str(layer))} needs"
        lines = [
            f"{ALGORITHMS[optimizer.algorithm].title} with {optimizer.state_dtype} state: "
            f"{optimizer.weights:,} weights in {optimizer.tensors:,} tensors, batches of {rows}",
            *_table({**self.parts, "total": self.nbytes}),
            *self.by_layer(),
            *self._trained(),
            "Outside the arena",
            *_table(self._outside()),
        ]
        return "\n".join(lines)

    def _trained(self) -> Iterator[str]:
        """An ONNX file does not say which tensors are weights, so its user must see our choice."""
        if "onnx source" not in self.image.notes:
            return
        weights = self.image.with_role("weight")
        shapes = {format_name(x.name): format_shape(x.sizes) for x in weights[:_LISTED_TENSORS]}
        width = max(map(len, shapes))
        yield "Trained"
        yield from (f"  {name:{width}}  {shape}" for name, shape in shapes.items())
        if rest := weights[_LISTED_TENSORS:]:
            yield f"  {len(rest):,} more"

    def by_layer(self) -> Iterator[str]:
        if not (facts := plan_notes(self.image)):
            return
        weights, activations = facts["weights by layer"], facts["activations by layer"]
        per_weight = 8 + self.optimizer.state_bytes / self.optimizer.weights  # with its gradient
        sizes = {
            layer: (round(per_weight * weights.get(layer, 0)), 4 * activations.get(layer, 0))
            for layer in weights | activations
        }
        ranked = sorted(sizes, key=lambda layer: -sum(sizes[layer]))
        rows = [(format_name(layer), *sizes[layer]) for layer in sizes if layer in ranked[:_LISTED]]
        if rest := [sizes[layer] for layer in ranked[_LISTED:]]:
            trained, live = map(sum, zip(*rest, strict=True))
            rows.append((f"{len(rest):,} more", trained, live))
        width = max([len("By layer"), *(len(row[0]) for row in rows)])
        yield f"{'By layer':{width + 2}}  weights and their state  activations at the peak"
        for name, trained, live in rows:
            yield f"  {name:{width}}  {format_size(trained):>23}  {format_size(live):>23}"

        layers = list(map(format_name, facts["recomputed layers"]))
        what = ", ".join(layers[:3]) + (f" and {len(layers) - 3:,} more" if layers[3:] else "")
        if what or facts["extra work"] >= 0.01:
            what = what or "only elementwise values"
            yield f"Recomputed: {what}, for about {facts['extra work']:.0%} more work"
        if facts["runs in slices"]:
            yield "The batch runs in slices."

    def _outside(self) -> dict[str, int]:
        rows = self.image.header.most_rows
        inputs = self.image.with_role("input")
        return {
            "program and frozen weights": self.program_bytes,
            "your batch": sum(tensor.nbytes(rows) for tensor in inputs),
            "a checkpoint": self.checkpoint_bytes,
        }


def _table(rows: Mapping[str, int]) -> list[str]:
    return [f"  {name:26}  {n:>15,} B  {format_size(n):>10}" for name, n in rows.items()]


def plan_of(image: Image) -> ProgramPlan:
    optimizer = optimizer_plan_of(image, image.notes["settings"])
    parts = {
        "weights": 4 * optimizer.weights,
        "buffers": sum(tensor.nbytes() for tensor in image.with_role("buffer", "counter")),
        "gradients": 4 * optimizer.weights,
        "moments": optimizer.state_bytes,
        "sum of gradients": optimizer.accumulation_bytes,
        "activations and scratch": 4 * (image.work_size - optimizer.weights),
    }
    total = lib.fstep_engine_bytes(image.header) + optimizer.nbytes
    parts["names, shapes and padding"] = total - sum(parts.values())
    parts = {name: nbytes for name, nbytes in parts.items() if nbytes}
    return ProgramPlan(total, parts, image.header.size, optimizer, image)
