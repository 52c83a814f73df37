"""What the learned results share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from attnlab import Config, Transformer, training


def models(task: Any, seeds: Sequence[int], config: dict[str, Any], settings: dict[str, Any]) -> list[Transformer]:
    """One trained model for each of the consecutive `seeds`, from one vmapped run."""
    starts = [Transformer(Config.for_task(task, **config), rngs=nnx.Rngs(seed)) for seed in seeds]
    return training.train(starts, task, **{"seed": seeds[0], "eval_every": 0, "log_every": 500} | settings)


def spread(axes: Any, x: Any, values: Any, label: str, **style: Any) -> None:
    """Draw the median of (points, seeds) values, and shade their range."""
    values = np.asarray(values, float)
    (line,) = axes.plot(x, np.median(values, 1), label=label, **style)
    axes.fill_between(x, values.min(1), values.max(1), color=line.get_color(), alpha=0.15, linewidth=0)
