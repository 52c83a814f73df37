"""attnlab: a JAX testbed in which results of transformer theory run."""

from attnlab import attention, constructions, results, tasks, universal
from attnlab.model import Config, Transformer, load, save

__all__ = ["Config", "Transformer", "attention", "constructions", "load", "results", "save", "tasks", "universal"]
