"""Generators of labelled data, and their exact labellers."""

from attnlab.tasks.khop import KHop, khop_labels, khop_sources
from attnlab.tasks.task import Batch, Task

__all__ = ["Batch", "KHop", "Task", "khop_labels", "khop_sources"]
