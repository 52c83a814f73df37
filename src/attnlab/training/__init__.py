"""One training loop for any model on any task, and evaluation."""

from attnlab.training.evaluation import Score, evaluate
from attnlab.training.loop import train
from attnlab.training.settings import Settings

__all__ = ["Score", "Settings", "evaluate", "train"]
