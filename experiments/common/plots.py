"""Drawing code that several experiments share. No measurement depends on it, so editing it keeps cached cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from attnlab.experiments.common.anna_sizes import SizeGrid
from attnlab.experiments.common.embeddings import FULLY_TRAINED, NO_ATTENTION, RANDOM, SPARSE, WidthSweep
from attnlab.experiments.common.training import Keywords
from attnlab.results import heat_map

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MODEL_COLOURS = {SPARSE: "C0", RANDOM: "C1", FULLY_TRAINED: "C2"}


def median_and_range(axes: Axes, x: ArrayLike, values: ArrayLike, label: str, **style: object) -> None:
    """Plot the median of `values`, which are (points, seeds), with a dot for each seed, and shade their range.

    For six to eight seeds the range is the median's 95% interval. `style` goes to `axes.plot`.
    """
    table = np.asarray(values, float)
    options: Keywords = {"label": label, **style}
    (line,) = axes.plot(x, np.median(table, 1), **options)
    axes.fill_between(x, table.min(1), table.max(1), color=line.get_color(), alpha=0.15, linewidth=0)
    if style.get("marker") != "":  # a curve without markers has too many points for dots
        axes.scatter(np.repeat(x, table.shape[1]), table.ravel(), s=7, color=line.get_color(), alpha=0.5, linewidth=0)


def label_x_ticks(axes: Axes, ticks: Sequence[float]) -> None:
    """Put the x ticks at just these values, written as plain numbers, also on a logarithmic axis."""
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xticks([], minor=True)


def legend_on_right(axes: Axes, title: str | None = None) -> None:
    """Put the legend outside the axes, on their right."""
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title=title)


def legend_below(axes: Axes, columns: int = 2, gap: float = 0.19) -> None:
    """Put the legend under the axes. The gap, which holds the x label, is a share of their height."""
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -gap), ncols=columns, fontsize=8)


def size_grid(panels: Sequence[Axes], grid: SizeGrid, note: str) -> None:
    """Draw ANNA's error and its share of keys attended, by tables and hashes, on two panels."""
    error_axes, keys_axes = panels
    errors = grid.errors.T  # (hashes, tables, seeds)
    labels = [[f"{np.median(seeds):.4f}\n{seeds.min():.3f}-{seeds.max():.3f}" for seeds in row] for row in errors]
    heat_map(error_axes, np.minimum(np.median(errors, -1) / grid.baseline, 1), grid.tables, grid.hashes, labels)
    error_axes.set_title(
        f"Error: median and range of {len(grid.errors)} seeds\n({note}; trivial guess: {grid.baseline:.2f})"
    )
    heat_map(keys_axes, grid.keys_attended.mean(0).T, grid.tables, grid.hashes, "{:.0%}")
    keys_axes.set_title("Share of the keys that a query attends to")
    for axes in panels:
        axes.set(xlabel="tables", ylabel="hashes per table")


def accuracy_by_width(axes: Axes, sweep: WidthSweep) -> None:
    """Plot each model's accuracy against the width of the universal transformer for its shape."""
    for model, accuracy in sweep.accuracy.items():
        median_and_range(axes, sweep.widths, accuracy, model)
    axes.axhline(float(np.median(sweep.no_attention)), color="0.4", linestyle="--", linewidth=1, label=NO_ATTENTION)
    axes.axhline(sweep.baseline, color="0.4", linestyle=":", linewidth=1, label="best trivial guess")
    axes.set(xlabel="width of the machine (the fixed universal transformer)", xticks=sweep.widths)
    axes.set_ylabel("accuracy: median and range of seeds")
    legend_below(axes, columns=3, gap=0.15)


def accuracy_by_seed(axes: Axes, lines: Mapping[str, tuple[str, np.ndarray]]) -> None:
    """Plot a line of dots for each label in `lines`, which gives the model and the accuracy of each seed."""
    for label, (model, accuracy) in reversed(list(lines.items())):
        axes.plot(accuracy, [label] * len(accuracy), "o", color=MODEL_COLOURS[model], alpha=0.7)
    axes.set_xlabel("accuracy of each seed")
    axes.tick_params(axis="y", labelsize=8)
