"""Measure how fast RACE and ANNA approach the angular attention that they both estimate, as tables are added."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from attnlab import results
from attnlab.attention import Anna, Kernel, Race
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

SHARP_RACE, SOFT_RACE, ANNA = "Race, sharpness 256", "Race, sharpness 1", "Anna"
# Each kernel is made from its numbers of tables and hashes.
KERNELS: dict[str, Callable[[int, int], Kernel]] = {
    SHARP_RACE: functools.partial(Race, sharpness=256),
    "Race, sharpness 4": Race,
    SOFT_RACE: functools.partial(Race, sharpness=1),
    ANNA: Anna,
}


@dataclasses.dataclass(frozen=True)
class Settings:
    kernels: list[str]  # names from `KERNELS`
    tables: list[int]  # numbers of hash tables
    hashes: int  # hashes per table
    length: int  # tokens
    dim: int  # dimension of the queries, keys and values
    repeats: int  # draws of the hyperplanes for each kernel and number of tables


def angular_attention(q: jax.Array, k: jax.Array, v: jax.Array, hashes: int) -> jax.Array:
    """Compute one head whose weights are proportional to (1 - angle / pi)^hashes, with a dense matrix."""
    q, k = (x[0, :, 0] / jnp.linalg.norm(x[0], axis=-1) for x in (q, k))
    weights = (1 - jnp.arccos(jnp.clip(q @ k.T, -1, 1)) / jnp.pi) ** hashes
    return (weights @ v[0, :, 0] / weights.sum(1, keepdims=True))[None, :, None]


def estimate(run: Run[Settings], kernel: str, tables: int) -> Row:
    settings = run.settings
    q, k, v = run.rng().standard_normal((3, 1, settings.length, 1, settings.dim), np.float32)
    exact, exact_cost = results.measure(
        functools.partial(angular_attention, hashes=settings.hashes), q, k, v, repeats=3
    )
    attend = jax.jit(lambda q, k, v, key: KERNELS[kernel](tables, settings.hashes)(q, k, v, rng=key))
    keys = jax.random.split(jax.random.key(run.rng(tables).integers(2**31)), settings.repeats)
    errors = [float(jnp.linalg.norm(attend(q, k, v, key) - exact) / jnp.linalg.norm(exact)) for key in keys]
    _, cost = results.measure(attend, q, k, v, keys[0], repeats=3)
    return {"error": errors, "seconds": cost.seconds, "dense_seconds": exact_cost.seconds}


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(estimate, grid(kernel=run.settings.kernels, tables=run.settings.tables))


def fit_exponents(run: Run[Settings], rows: list[Row], kernel: str) -> np.ndarray:
    """Return, for each draw, the exponent b with which the relative error falls as tables^-b."""
    return -np.polyfit(np.log(run.settings.tables), np.log(column(rows, "error", kernel=kernel)), 1)[0]


def judge(run: Run[Settings], rows: list[Row]) -> None:
    exponents = {kernel: fit_exponents(run, rows, kernel) for kernel in run.settings.kernels}
    source = "the paper's rate is 1/2; the tolerance of 0.1 is chosen here, and excludes the rates 1/3 and 1"
    for kernel, origin in ((SHARP_RACE, "paper"), (ANNA, "extension")):
        if kernel in exponents:
            statement = f"{kernel}: median distance of b from 1/2, where the error falls as tables^-b"
            run.claim(statement, median(abs(exponents[kernel] - 0.5)), "<=", 0.1, origin, source=source)
    if SOFT_RACE in exponents:
        statement = f"{SOFT_RACE}: median exponent b at which the error falls as tables^-b; soft buckets are biased"
        run.claim(statement, median(exponents[SOFT_RACE]), "<", 0.4, "control", source=source)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    by_tables, by_time = run.figure(2)
    for kernel in settings.kernels:
        errors, seconds = column(rows, "error", kernel=kernel), column(rows, "seconds", kernel=kernel)
        # ANNA's line lies on that of sharp RACE, so it is drawn thinner.
        linestyle, markersize = (":", 3) if kernel == ANNA else ("-", None)
        label = f"{kernel}: b = {np.median(fit_exponents(run, rows, kernel)):.2f}"
        plots.median_and_range(by_tables, settings.tables, errors, label, linestyle=linestyle, markersize=markersize)
        by_time.loglog(seconds, np.median(errors, 1), label=kernel, linestyle=linestyle, markersize=markersize)
    by_tables.set(xlabel="tables", xscale="log", yscale="log")
    by_tables.set_ylabel(f"relative error: median and range of {settings.repeats} draws")
    by_tables.set_title(f"Error with {settings.hashes} hashes, on {settings.length:,} tokens")
    by_tables.legend(title="fitted to tables^-b")
    dense_seconds = float(np.median(column(rows, "dense_seconds")))
    by_time.axvline(dense_seconds, linestyle="--", color="0.4", label="time of exact, dense attention")
    by_time.set(xlabel="seconds", ylabel="median relative error", title="Error against running time")
    by_time.legend(loc="lower left", fontsize=8)


LAPTOP = Settings(kernels=list(KERNELS), tables=[4, 16, 64, 256, 1024], hashes=3, length=4096, dim=16, repeats=6)
SMOKE = dataclasses.replace(LAPTOP, kernels=[SHARP_RACE], tables=[2, 8], length=32, repeats=2)
PAPER = dataclasses.replace(LAPTOP, length=2**15, dim=128, repeats=32)

EXPERIMENT = Experiment(
    name="race-accuracy",
    claim="With sharp buckets, RACE's error against exact angular attention falls as 1 / sqrt(tables), and so does "
    "ANNA's.",
    paper="Joshi et al., RACE attention (2510.04008)",
    differs="The paper bounds the error by hashes / sharpness plus sqrt(log n / tables). The tolerance of 0.1 on the "
    "exponent is this project's choice. The samples are draws of the hyperplanes, on one Gaussian input. The "
    "sharpness is fixed, whereas the paper trains it.",
    scales={
        "smoke": Scale("5 s", SMOKE, judged=False),
        "laptop": Scale("1 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
