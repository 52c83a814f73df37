"""`attnlab list` and `attnlab reproduce`."""

import dataclasses
import importlib
import pkgutil
from pathlib import Path
from typing import Literal

import tyro
from rich.table import Column

from attnlab import _checks, results
from attnlab.cli import display
from attnlab.results.experiment import SCALES


def catalogue() -> dict[str, results.Experiment]:
    """The `EXPERIMENT` of each file in experiments/, by name. Files that start with _ are helpers."""
    package = importlib.import_module("attnlab.experiments")
    modules = sorted(module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."))
    found = [importlib.import_module(module).EXPERIMENT for module in modules if "._" not in module]
    return {experiment.name: experiment for experiment in found}


@dataclasses.dataclass
class List:
    """Show every result: its name, its claim, and its time at each scale on two CPU cores."""

    def run(self) -> int:
        table = display.table(Column("name", no_wrap=True), "claim", *SCALES)
        for name, experiment in catalogue().items():
            table.add_row(name, experiment.claim, *(experiment.scales[scale].time for scale in SCALES))
        display.console().print(table)
        return 0


@dataclasses.dataclass
class Reproduce:
    """Run results and judge their claims. The exit status is 1 if a claim fails."""

    names: tyro.conf.Positional[tuple[str, ...]] = ()
    """The results to run, from `attnlab list`; all if none is named."""
    scale: Literal["smoke", "laptop", "paper"] = "laptop"
    """smoke takes seconds, laptop suits two cores, and paper is for an accelerator."""
    seed: int = 0
    """The seed of all data and weights."""
    out: Path = Path("results")
    """Each result is written to a folder of its name in here."""
    fresh: bool = False
    """Measure again the cells that an earlier run finished."""

    def run(self) -> int:
        known = catalogue()
        for name in self.names:
            _checks.known("result", name, known)
        failed = False
        for name in dict.fromkeys(self.names or known):
            with display.progress(name) as progress:
                result = results.reproduce(
                    known[name], self.scale, self.seed, self.out, fresh=self.fresh, progress=progress
                )
            display.show(result)
            failed |= result.failed
        return int(failed)
