"""The error of guesses, and the least error that a trivial guess makes."""

from typing import Any

import numpy as np

from attnlab.tasks.mixed import MixedLengths
from attnlab.tasks.task import Batch, Task


def is_regression(targets: Any) -> bool:
    return targets.dtype.kind not in "biu"


def counted(task: Task, batch: Batch) -> np.ndarray:
    """The positions in the task's main error."""
    return np.asarray(task.counted(batch) if hasattr(task, "counted") else batch.mask, bool)


def error(guesses: Any, targets: Any, where: Any) -> float:
    """The share of wrong classes, or the mean squared error, at the positions `where`. NaN if there are none."""
    guesses, targets = np.broadcast_to(guesses, targets.shape)[where], np.asarray(targets)[where]
    if not targets.size:
        return float("nan")
    return float(np.mean((guesses.astype(float) - targets) ** 2 if is_regression(targets) else guesses != targets))


def baseline(task: Task, batch: Batch) -> tuple[str, float]:
    """The name and the error of the best trivial guess on `batch`: a constant, or one of the task's shortcuts."""
    where = counted(task, batch)
    targets = np.asarray(batch.targets)[where]
    if not targets.size:
        return "", float("nan")
    guesses = {"a constant": targets.mean(0, float) if is_regression(targets) else np.bincount(targets).argmax()}
    if isinstance(task, MixedLengths):
        guesses |= task.guesses(batch)
    elif hasattr(task, "shortcuts"):
        guesses |= task.shortcuts(batch.tokens)
    errors = {name: error(guess, batch.targets, where) for name, guess in guesses.items()}
    return min(errors.items(), key=lambda named: named[1])
