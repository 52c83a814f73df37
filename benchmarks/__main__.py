"""`make bench`."""

import dataclasses
import importlib.metadata
import sys
from pathlib import Path
from typing import Literal

import jax
import tyro

from attnlab import results
from attnlab.cli import display
from benchmarks import attention, training

BENCHMARKS = {"attention": attention.EXPERIMENT, "training": training.EXPERIMENT}


@dataclasses.dataclass
class Bench:
    """Time attnlab beside its peers, on the CPU. The exit status is 1 if a floor is missed."""

    only: Literal["attention", "training"] | None = None
    """One benchmark; by default all."""
    lengths: tuple[int, ...] = ()
    """For attention, in place of the powers of four from 1,024 to a million."""
    seed: int = 0
    out: Path = Path("results")

    def run(self) -> int:
        if not all(1 <= length <= attention.LONGEST[attention.ANNA] for length in self.lengths):
            raise ValueError(f"--lengths must lie between 1 and {attention.LONGEST[attention.ANNA]}")
        failed = False
        for name in [self.only] if self.only else BENCHMARKS:
            settings = {**BENCHMARKS[name].scales["laptop"].settings, "torch": importlib.metadata.version("torch")}
            if self.lengths and "lengths" in settings:
                settings["lengths"] = sorted(set(self.lengths))
            experiment = dataclasses.replace(BENCHMARKS[name], scales={"laptop": results.Scale("", settings)})
            with display.progress(experiment.name) as progress:
                result = results.reproduce(experiment, seed=self.seed, out=self.out, fresh=True, progress=progress)
            display.show(result)
            failed |= result.failed
        return int(failed)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(display.refusing(tyro.cli(Bench).run))
