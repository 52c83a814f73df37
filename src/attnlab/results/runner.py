"""Run an experiment and store its result."""

import dataclasses
import importlib.metadata
import inspect
import os
import platform
import shutil
import time
from pathlib import Path
from typing import Any

import jax

from attnlab.results import figures, files
from attnlab.results.claims import Claim
from attnlab.results.experiment import Experiment, Progress, Run, digest

FORMAT, VERSION = "attnlab-result", 1


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run found, and where it is. `seconds` includes the cells that an earlier run finished."""

    name: str
    folder: Path
    claims: tuple[Claim, ...]
    seconds: float
    reused_cells: int

    @property
    def failed(self) -> bool:
        return any(claim.verdict == "fails" for claim in self.claims)


def reproduce(
    experiment: Experiment,
    scale: str = "laptop",
    seed: int = 0,
    out: str | os.PathLike[str] = "results",
    *,
    fresh: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Run `experiment`, and write result.json, table.csv and the figure to `out/name`.

    Cells that a run with the same code, settings, seed and device finished are reused, unless `fresh`.
    `progress(done, total, next cell)` is called as a sweep goes on.
    """
    if scale not in experiment.scales:
        raise ValueError(f"{experiment.name} has the scales {', '.join(experiment.scales)}, not {scale!r}")
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    folder, settings = Path(out).expanduser() / experiment.name, experiment.scales[scale].settings
    setup = {"name": experiment.name, "scale": scale, "seed": seed, "settings": settings, **machine()}
    cells = folder / "cells" / digest([setup, _sources(experiment), jax.dtypes.canonicalize_dtype(float).name])
    if fresh:
        shutil.rmtree(cells, ignore_errors=True)
    files.write(cells / "setup.json", files.as_json(setup))  # also finds out early if `out` cannot be written

    start = time.perf_counter()
    run = Run(settings, seed, cells, progress)
    with figures.style():
        experiment.run(run)
        drawn = {f"figure.{kind}": figures.render(run.drawn, kind) for kind in ("png", "pdf") if run.drawn}
    if not run.claims:
        raise ValueError(f"{experiment.name} stated no claim: call run.claim")
    seconds = time.perf_counter() - start + run.reused_seconds

    about = {name: getattr(experiment, name) for name in ("claim", "paper", "differs")}
    claims = [dataclasses.asdict(claim) for claim in run.claims]
    record = {"format": FORMAT, "version": VERSION, **setup, **about, "seconds": seconds, "claims": claims}
    contents = {"table.csv": files.as_csv(run.rows), **drawn, "result.json": files.as_json(record)}
    # result.json goes first and comes back last, so it never stands beside another run's table or figure.
    for name in ("result.json", "figure.png", "figure.pdf"):
        (folder / name).unlink(missing_ok=True)
    for name, content in contents.items():
        files.write(folder / name, content)
    return Result(experiment.name, folder, tuple(run.claims), seconds, run.reused_cells)


def machine() -> dict[str, Any]:
    """The versions and the device that a measurement was made with."""
    packages = {name: importlib.metadata.version(name) for name in ("attnlab", "jax", "jaxlib", "flax", "numpy")}
    device = jax.devices()[0]
    kind = device.device_kind if device.platform != "cpu" else f"{platform.machine()} CPU, {os.cpu_count()} cores"
    return {"versions": {"python": platform.python_version(), **packages}, "device": kind}


def _sources(experiment: Experiment) -> list[str]:
    """What a cell's value depends on: the library, the experiment's file, and helpers such as `_x.py` beside it."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    function = inspect.unwrap(getattr(experiment.run, "func", experiment.run))
    own = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
    # Code with no file, as in a notebook, may have changed unseen, so its cells are never reused.
    texts = [own.read_text("utf-8", "replace") if own.is_file() else os.urandom(8).hex()]
    paths += sorted(own.parent.glob("_*.py")) if own.is_file() else []
    return texts + [path.read_text("utf-8", "replace") for path in paths]
