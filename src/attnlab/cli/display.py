"""Progress bars, verdict tables and error messages."""

import contextlib
import datetime
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from attnlab.results import Result, sweeps
from attnlab.training import Score

COLOURS = {"holds": "green", "fails": "bold red", "not judged": "yellow"}


def console(stderr: bool = False) -> Console:
    """Markup is off, so that names and paths are printed as they are. Logs get wide lines."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = max(made.width, 120)
    return made


def table(*columns: str | Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


@contextlib.contextmanager
def progress(name: str) -> Iterator[sweeps.Progress]:
    """A bar on a terminal; elsewhere a plain line every ten seconds at most."""
    out = console(stderr=True)
    cell = TextColumn("{task.description}", markup=False)
    columns = (TextColumn(name, markup=False), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), cell)
    bar = Progress(*columns, console=out, transient=True, refresh_per_second=2)
    task, last = bar.add_task("", total=None), -float("inf")

    def update(done: int, total: int, label: str) -> None:
        nonlocal last
        if out.is_terminal:
            if done == 0:
                bar.reset(task)
            bar.update(task, completed=done, total=total, description=label)
        elif done < total and time.monotonic() - last > 10:
            last = time.monotonic()
            out.print(f"{name}: {done + 1}/{total} {label}")

    with bar if out.is_terminal else contextlib.nullcontext():
        yield update


@contextlib.contextmanager
def training_progress(steps: int, models: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar with the loss and the time left on a terminal; elsewhere a plain line for each evaluation."""
    out = console(stderr=True)
    bar = Progress(BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), console=out, transient=True)
    task, error, last = bar.add_task("compiling", total=steps), "", -math.inf
    records: list[dict[str, Any]] = []
    before: dict[str, Any] = {}

    def report(record: dict[str, Any]) -> None:
        nonlocal records, error, last, before
        records = [*records, record][-models:]
        if record["model"] < models - 1 or jax.process_index():
            return
        if "error" in record:
            error = f"  error {sum(each['error'] for each in records) / models:.4g}"
        text = f"loss {sum(each['loss'] for each in records) / models:.4g}{error}"
        if before:  # the first record's time is mostly compiling
            pace = (record["seconds"] - before["seconds"]) / (record["step"] - before["step"])
            text += f"  {datetime.timedelta(seconds=round(pace * (steps - record['step'])))} left"
        before = before or record
        bar.update(task, completed=record["step"], description=text)
        if not out.is_terminal and ("error" in record or record["step"] == steps or time.monotonic() - last > 10):
            last = time.monotonic()
            out.print(f"step {record['step']}/{steps}  {text}")

    with bar if out.is_terminal and not jax.process_index() else contextlib.nullcontext():
        yield report


def show_scores(scores: Sequence[Score]) -> None:
    """One row for each group. Several models' errors stand side by side."""
    first, names = scores[0], ("error", "error_all", "sequence_accuracy")
    rows = table("group", "positions", "error", "over all positions", "sequences right", "baseline", "its guess")
    for group, score in [*first.groups.items(), ("all", first)]:
        each = [other.groups[group] for other in scores] if isinstance(group, int) else scores
        errors = (" ".join(f"{getattr(one, name):.4f}" for one in each) for name in names)
        rows.add_row(str(group), f"{score.positions:,}", *errors, f"{score.baseline:.4f}", score.guess)
    console().print(rows)


def show(result: Result) -> None:
    out = console()
    reused = f"; {result.reused_cells} cells kept from an earlier run, --fresh redoes them"
    out.print(f"\n{result.name} ({result.seconds:.0f} s{reused if result.reused_cells else ''})", style="bold")
    verdicts = table("claim", *(Column(name, no_wrap=True) for name in ("origin", "expected", "measured", "verdict")))
    for claim in result.claims:
        verdict = Text(claim.verdict, COLOURS[claim.verdict])
        verdicts.add_row(claim.statement, claim.origin, claim.expected, claim.shown, verdict)
    out.print(verdicts)
    out.print(f"Figure, table and result.json: {result.folder}", soft_wrap=True)


def refusing(command: Callable[[], int]) -> int:
    """Run a command, and turn a refusal into one line and the exit status 2."""
    try:
        status = command()
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except ValueError as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        complain("stopped")
        return 130


def complain(message: Any) -> None:
    print("attnlab:", " ".join(str(message).split()), file=sys.stderr)
