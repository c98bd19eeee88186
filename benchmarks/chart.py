"""Draws docs/speed.png from the tables of docs/performance.md, so that each figure stands once."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {"mlp": "2.4 k", "lora": "461 k", "mobilenet-v2": "3.5 M", "resnet-18": "11.7 M"}

#: Each comparison's section and column.
ROWS = {
    "NumPy AdamW / fused torch": ("NumPy", "Dict"),
    "NumPy AdamW / fused torch, both checked": ("NumPy", "Checked"),
    "NumPy AdamW / fused torch, both clipping": ("NumPy", "Clipping"),
    "NumPy SGD / fused torch": ("NumPy", "SGD"),
    "NumPy AdamW, int8 state / fused torch": ("Small state", "int8"),
    "torch AdamW / fused torch": ("PyTorch", "AdamW"),
    "torch AdamW / fused torch, both checked": ("PyTorch", "Checked"),
    "torch AdamW / fused torch, both clipping": ("PyTorch", "Clipping"),
    "torch AdamW / DeepSpeed CPUAdam": ("PyTorch", "DeepSpeed"),
    "AdamW / ONNX Runtime's AdamW": ("Against ONNX Runtime", "Gain"),
    "AdamW / ExecuTorch's SGD": ("ExecuTorch and sessions", "Gain"),
}


def column(page: str, section: str, heading: str) -> dict[str, float]:
    """By model, from the section's first table of models."""
    table = re.search(rf"^## {section}\n(?:.*\n)*?(\| Model .*\n(?:\|.*\n)+)", page, re.MULTILINE)
    assert table, section
    header, _, *rows = (
        [cell.strip(" *") for cell in line.split("|")[1:]] for line in table[1].splitlines()
    )
    return {row[0]: float(re.split(r"[x *]", row[header.index(heading)])[0]) for row in rows}


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    columns = [column(page, *place) for place in ROWS.values()]
    figure, axes = plt.subplots(figsize=(9, 4.6), layout="constrained")
    for (model, weights), marker in zip(MODELS.items(), "osD^", strict=True):
        points = [(ratios[model], row) for row, ratios in enumerate(columns) if model in ratios]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=weights, zorder=2)
    axes.axvspan(0.5, 1, color="mistyrose")
    axes.set(xscale="log", xlim=(0.5, 50), xlabel="times faster; in the red band the peer wins")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(ROWS)), ROWS)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(title="weights", loc="lower right")
    figure.savefig(DOCS / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
