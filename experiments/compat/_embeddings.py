"""The old names and signatures of `common.embeddings`."""

from types import SimpleNamespace

import numpy as np
from matplotlib.axes import Axes

from attnlab import tasks
from attnlab.experiments.common import claims, embeddings, papers, plots
from attnlab.experiments.common.rows import Row, column
from attnlab.results import Run

PAPER = papers.UNIVERSAL
SPARSE, RANDOM, FULL, NONE = embeddings.SPARSE, embeddings.RANDOM, embeddings.FULLY_TRAINED, embeddings.NO_ATTENTION
PLAIN, NORMS, NO_RESIDUAL = embeddings.PLAIN, embeddings.NORMS, embeddings.NO_RESIDUAL
build = embeddings.build_model


def learn(
    run: Run[SimpleNamespace], task: tasks.Task, model: str, shape: str, variant: str, steps: int, seed: int
) -> Row:
    rate, examples = run.settings.rate, run.settings.examples
    return embeddings.train_and_score(task, model, shape, variant, seed, steps=steps, rate=rate, examples=examples)


def picked(rows: list[Row], name: str, **cell: object) -> np.ndarray:
    return column([row for row in rows if name in row], name, **cell)


def common_claims(run: Run[SimpleNamespace], rows: list[Row]) -> None:
    invariants = embeddings.Invariants.from_rows(rows)
    statement = "Weight arrays in the frozen layers that changed during training (zero by construction)"
    run.claim(statement, invariants.layer_weights_moved, "==", 0, "paper")
    claims.claim_invariants(run, invariants)


def by_width(axes: Axes, rows: list[Row], shapes: list[str]) -> None:
    plots.accuracy_by_width(axes, embeddings.WidthSweep.from_rows(rows, shapes))


def by_seed(axes: Axes, named: dict[str, tuple[str, np.ndarray]]) -> None:
    plots.accuracy_by_seed(axes, named)
