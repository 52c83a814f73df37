"""What the results on trained ANNA share."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from attnlab import Transformer, training
from attnlab.attention import Anna
from attnlab.results import Run, heat_map

PAPER = "Fast attention mechanisms: a tale of parallelism (2509.09001)"


def scores(run: Run, model: Transformer, task: Any, sizes: Sequence[Sequence[int]], seed: int) -> dict[str, Any]:
    """For each (tables, hashes): the error on fresh data, and the share of the visible keys that get weight."""
    tokens, columns = task.sample(jax.random.key(seed), 16).tokens, []
    visible = np.tri(task.length, dtype=bool) | (not model.config.causal)
    for tables, hashes in sizes:
        hashed = model.with_attention(Anna(tables, hashes, run.seed))
        score = training.evaluate(hashed, task, run.settings.examples, seed)
        share = (np.asarray(hashed.trace(tokens).maps)[..., visible] > 0).mean()
        columns.append((tables, hashes, score.error, share, score.baseline))
    names = ("tables", "hashes", "error", "keys_attended", "baseline")
    return {name: list(column) for name, column in zip(names, zip(*columns, strict=True), strict=True)}


def grid(run: Run, rows: list[dict[str, Any]], note: str) -> dict[tuple[int, int], float]:
    """Draw a sweep over the settings' tables and hashes, and return its median errors."""
    s, (left, right) = run.settings, run.figure(2, 1.45)
    errors, shares = (
        np.reshape([row[name] for row in rows], (len(rows), len(s.tables), -1)).T for name in ("error", "keys_attended")
    )
    labels = [[f"{np.median(e):.4f}\n{e.min():.3f}-{e.max():.3f}" for e in row] for row in errors]
    heat_map(left, np.minimum(np.median(errors, -1) / rows[0]["baseline"][0], 1), s.tables, s.hashes, labels)
    heat_map(right, shares.mean(-1), s.tables, s.hashes, "{:.0%}")
    left.set_title(
        f"Error: median and range of {len(rows)} seeds\n{note}; a trivial guess has {rows[0]['baseline'][0]:.2f}"
    )
    right.set_title("Keys attended to")
    for axes in (left, right):
        axes.set(xlabel="tables", ylabel="hashes")
    return {(s.tables[t], s.hashes[h]): float(error) for (h, t), error in np.ndenumerate(np.median(errors, -1))}
