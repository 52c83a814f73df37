"""The one style of all figures. matplotlib is imported only when one is drawn."""

import io
from contextlib import AbstractContextManager
from typing import Any

# Okabe and Ito's colours, which the colour-blind can tell apart. The markers do the same in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")


def style() -> AbstractContextManager[None]:
    import matplotlib
    from matplotlib.rcsetup import cycler

    settings: Any = {
        "axes.prop_cycle": cycler(color=COLOURS, marker=MARKERS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.titlesize": 11,
        "grid.color": "0.92",
        "legend.frameon": False,
        "legend.fontsize": 9,
        "lines.markersize": 4.5,
        "savefig.dpi": 150,
    }
    return matplotlib.rc_context(settings)


def blank(panels: int, aspect: float) -> tuple[Any, list[Any]]:
    """A figure and its axes, side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.9 * aspect * panels, 3.9), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def render(figure: Any, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind)
    return content.getvalue()
