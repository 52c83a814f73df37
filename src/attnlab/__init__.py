"""attnlab: a JAX testbed in which results of transformer theory run."""

from attnlab import attention, bounds, constructions, mpc, results, tasks, training, universal
from attnlab.model import Config, Transformer, load, load_gpt2, save

__all__ = [
    "Config",
    "Transformer",
    "attention",
    "bounds",
    "constructions",
    "load",
    "load_gpt2",
    "mpc",
    "results",
    "save",
    "tasks",
    "training",
    "universal",
]
