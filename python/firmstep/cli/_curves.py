"""Draws the figures of each epoch."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .._base.files import replacing
from .._session.position import Epoch


def draw(epochs: Sequence[Epoch], path: Path) -> None:
    measured = [epoch for epoch in epochs if epoch.validation_loss is not None]
    classified = [epoch for epoch in epochs if epoch.accuracy is not None]
    panels = 2 if classified else 1
    figure = Figure((5 * panels, 3.6), dpi=150, layout="constrained")
    losses, *others = figure.subplots(1, panels, squeeze=False)[0]
    losses.plot([e.number for e in epochs], [e.loss for e in epochs], ".-", label="training")
    if measured:
        values = [e.validation_loss for e in measured]
        losses.plot([e.number for e in measured], values, ".-", label="validation")
    losses.set_title("Loss")
    losses.legend(frameon=False)
    for axes in others:
        axes.plot([e.number for e in classified], [e.accuracy for e in classified], "C1.-")
        axes.set_title("Validation accuracy")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in figure.axes:
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:])
