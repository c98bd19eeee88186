"""What `plan`, `inspect` and `compile` say about a program."""

from typing import Any

from .._base.sizes import format_size
from .._base.tensors import format_name
from .._engine.module import NOISE_COUNT
from .._engine.program import Program
from .._formats.labels import listed
from ._output import tensor_lines


def plan_data(program: Program) -> dict[str, Any]:
    plan, weights = program.plan, program.image.with_role("weight")
    return {
        "nbytes": plan.nbytes,
        "parts": plan.parts,
        "program_bytes": plan.program_bytes,
        "batch_size": program.image.header.most_rows,
        "trainable": {tensor.name: tensor.sizes for tensor in weights},
    }


def describe(program: Program, path: str) -> tuple[dict[str, Any], str]:
    image, notes = program.image, program.image.notes
    schema = program.schema
    tensors = {
        "inputs": image.with_role("input"),
        "outputs": image.with_role("output"),
        "params": image.with_role("weight"),
        "buffers": [t for t in image.with_role("buffer", "counter") if t.name != NOISE_COUNT],
    }
    rows = image.header.most_rows
    facts = {
        "batch_size": rows,
        "loss": notes.get("loss"),
        **notes["settings"],
        "budget": notes.get("budget"),
        "arena_bytes": program.plan.nbytes,
        **{key: value for key, value in schema._asdict().items() if key not in ("loss", "origin")},
    }
    data = {"file": path, "format": "program", "bytes": image.header.size, **facts}
    lines = [
        f"{format_name(path)}: firmstep program, {format_size(image.header.size)}, checksum correct"
    ]
    for key, value in facts.items():
        if value is not None:
            lines.append(f"  {key} = {listed(value) if isinstance(value, list) else repr(value)}")
    for title, group in tensors.items():
        data[title] = {t.name: {"dtype": t.dtype.name, "shape": t.shape(rows)} for t in group}
        lines += tensor_lines("parameters" if title == "params" else title, data[title])
    return data, "\n".join(lines)
