"""Approximate softmax attention by a Taylor polynomial, and find the rank needed for each bound B on the entries."""

import dataclasses
import itertools
import math

import numpy as np

from attnlab import float64
from attnlab.attention import Linear, Softmax, Taylor
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

SEEDS = 6


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # tokens n
    dim: int  # dimension of the queries, keys and values
    shares: list[float]  # the bounds B, as multiples of sqrt(ln n), in increasing order; they must include 0.5
    degrees: list[int]  # even degrees of the polynomial
    errors: list[float]  # target errors; the claims about ranks use the first


@dataclasses.dataclass(frozen=True)
class Measurements:
    bounds: np.ndarray  # B for each share
    ranks: np.ndarray  # for each degree
    errors: np.ndarray  # the largest error of an output entry, (bounds, degrees, seeds)
    ranks_needed: dict[float, np.ndarray]  # by target error, (bounds, seeds); NaN if no degree is enough


def approximate(run: Run[Settings], degree: int, share: float) -> Row:
    length, dim = run.settings.length, run.settings.dim
    features, bound = Taylor(degree, 1 / dim), share * math.log(length) ** 0.5
    errors = []
    with float64():
        for seed in run.seeds(SEEDS):
            q, k, v = run.rng(seed).uniform(-1, 1, (3, 1, length, 1, dim))
            exact = Softmax(1 / dim)(bound * q, bound * k, v)
            errors.append(float(abs(Linear(features)(bound * q, bound * k, v) - exact).max()))
    return {"bound": bound, "rank": features.rank(dim), "seed": run.seeds(SEEDS), "error": errors}


def measure(run: Run[Settings]) -> Measurements:
    settings = run.settings
    rows = run.sweep(approximate, grid(degree=settings.degrees, share=settings.shares))
    ranks = column(rows, "rank", share=settings.shares[0])
    errors = np.array([column(rows, "error", share=share) for share in settings.shares])
    return Measurements(
        bounds=column(rows, "bound", degree=settings.degrees[0]),
        ranks=ranks,
        errors=errors,
        ranks_needed={
            target: np.fmin.reduce(np.where(errors <= target, ranks[:, None], np.nan), 1) for target in settings.errors
        },
    )


def sufficient_degree(bound: float, error: float) -> int:
    """Return an even degree that suffices by Taylor's theorem, for scores within `bound ** 2` and values within 1."""

    def relative_remainder(degree: int) -> float:
        return math.exp(bound**2) * bound ** (2 * degree + 2) / math.factorial(degree + 1)

    return next(degree for degree in itertools.count(2, 2) if relative_remainder(degree) <= error / (2 + error))


def judge(run: Run[Settings], measured: Measurements) -> None:
    settings, first_target = run.settings, run.settings.errors[0]
    ranks = measured.ranks_needed[first_target][settings.shares.index(0.5)]
    statement = f"Median rank needed for an error of {first_target:g} with entries up to sqrt(ln n) / 2, divided by n"
    source = "exact attention has rank n; the error and the factor 1/2 are chosen here"
    run.claim(statement, median(ranks / settings.length), "<", 1, "extension", source=source)

    ratios = []
    for target in settings.errors:
        for bound, errors in zip(measured.bounds, measured.errors, strict=True):
            sufficient = np.array(settings.degrees) >= sufficient_degree(bound, target)
            ratios.extend(errors[sufficient] / target)
    statement = f"Highest error divided by its target on {SEEDS} random inputs, at the degrees that provably suffice"
    run.claim(statement, np.max(ratios), "<=", 1, "extension", judged=True, source="Taylor's theorem")

    lowest = measured.errors[-1, measured.ranks < settings.length].min(0)
    statement = f"Median error of the best rank below the length n, with entries up to {settings.shares[-1]} sqrt(ln n)"
    run.claim(
        statement, median(lowest), ">", first_target, "control", judged=True, source="the error of the first claim"
    )


def draw(run: Run[Settings], measured: Measurements) -> None:
    settings = run.settings
    by_bound, by_degree = run.figure(2)
    for target, ranks in measured.ranks_needed.items():
        plots.median_and_range(by_bound, measured.bounds, ranks, f"for an error of {target:g}")
    by_bound.axhline(settings.length, linestyle="--", color="0.4", label="rank n")
    by_bound.axvline(math.log(settings.length) ** 0.5, linestyle=":", color="0.4", label="B = sqrt(ln n)")
    by_bound.set(
        xlabel="bound B on the entries", ylabel=f"rank needed: median and range of {SEEDS} seeds", yscale="log"
    )
    by_bound.set_title(f"Rank for n = {settings.length:,} tokens of dimension {settings.dim}")
    plots.legend_below(by_bound)

    for bound, errors in zip(measured.bounds[1::2], measured.errors[1::2], strict=True):
        plots.median_and_range(by_degree, settings.degrees, errors, f"B = {bound:.1f}")
    by_degree.set(xlabel="degree of the polynomial", xticks=settings.degrees, ylabel="largest error of an entry")
    by_degree.set(yscale="log", title=f"Error against softmax:\nmedian and range of {SEEDS} seeds")
    plots.legend_on_right(by_degree)


LAPTOP = Settings(
    length=1024,
    dim=4,
    shares=[0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1.25, 2],
    degrees=list(range(2, 21, 2)),
    errors=[1e-3, 1e-6, 1e-9],
)
SMOKE = dataclasses.replace(LAPTOP, length=64, shares=[0.125, 0.5, 2], degrees=[2])
PAPER = dataclasses.replace(LAPTOP, length=2**14, degrees=list(range(2, 33, 2)))

EXPERIMENT = Experiment(
    name="bounded-entries",
    claim="A polynomial approximates softmax attention on n tokens with a rank below n, as long as the entries of the "
    "queries and keys stay below about sqrt(log n).",
    paper="Alman and Song, Fast attention requires bounded entries (2302.13214)",
    differs="The polynomial is Taylor's, whereas the paper uses one of optimal degree. Entries are uniform between -B "
    "and B, and scores are q . k / dim. The paper's threshold has no constant, so testing at half and twice sqrt(ln n) "
    "is this project's choice. The paper's hardness result is about all algorithms, and cannot be measured.",
    scales={
        "smoke": Scale("5 s", SMOKE, judged=False),
        "laptop": Scale("40 s", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
