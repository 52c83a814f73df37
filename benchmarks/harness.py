"""What the benchmarks share."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def apart(function: Callable[..., dict[str, Any]], **arguments: Any) -> dict[str, Any]:
    """Call `function` in a process of its own, so that no contender's threads or memory are charged to another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, **arguments).result()
