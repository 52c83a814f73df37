"""Jobs side by side, one to a core. A small model gains almost nothing from a second core of its own."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import jax

# Each worker holds its own JAX, of about a GiB.
MOST = 8


def finished(jobs: Sequence[Callable[[], Any]], parallel: bool) -> Iterator[tuple[int, Any]]:
    """Each job's number and result, as it finishes. On an accelerator they run one after another."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    count = min(len(cores), len(jobs), MOST)
    if not parallel or count < 2 or jax.default_backend() != "cpu":
        yield from ((number, job()) for number, job in enumerate(jobs))
        return
    context = multiprocessing.get_context("spawn")
    shares, (alive, keep_alive) = context.SimpleQueue(), context.Pipe(duplex=False)
    for worker in range(count):
        shares.put(cores[worker::count])
    start = functools.partial(_start, shares, alive, jax.config.values["jax_enable_x64"])
    with ProcessPoolExecutor(count, context, start) as pool:
        try:
            futures = {pool.submit(job): number for number, job in enumerate(jobs)}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        except BaseException:
            keep_alive.close()
            raise


def _start(shares: Any, alive: Any, x64: bool) -> None:
    def watch() -> None:
        alive.poll(None)  # returns when the parent closes the pipe or dies, however it dies
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, shares.get())
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", x64)
