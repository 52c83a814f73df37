"""Check both sides of the bound for parity: one layer computes it on n bits exactly when heads * degree >= n.

At or above the bound, a hand-built model is run on every input. Below it, a certificate gives a counterexample for
each random model. On both sides, a linear program decides whether any read-out on random heads computes parity.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from attnlab import bounds, constructions, float64
from attnlab.model import Learned, Polynomial
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, heat_map, select

THEOREM = "the paper's theorem"
SHAPES = ("one head", "sqrt(n) heads", "n heads")
ROUNDING = "exact in real numbers; the allowance for rounding is chosen here"


@dataclasses.dataclass(frozen=True)
class Settings:
    bits: list[int]  # input lengths n, each with a grid of heads and degrees
    side: int  # the grid has heads and degrees from 1 to this
    largest: list[dict[str, Any]]  # further models to run on every input: bits, heads, degree, and optionally dtype
    exact_bits: list[int]  # input lengths that are checked in exact arithmetic, in increasing order


def parity(strings: np.ndarray) -> np.ndarray:
    return strings.sum(1) % 2


def check_construction(run: Run[Settings], bits: int, heads: int, degree: int, dtype: str = "float64") -> Row:
    return {"verified": bounds.verify(constructions.parity(bits, heads, degree, dtype=dtype), parity, bits).holds}


def check_size(run: Run[Settings], bits: int, heads: int, degree: int) -> Row:
    exists = bounds.best_readout(bounds.random_model(run.seed, length=bits, heads=heads), parity, degree).exists
    if heads * degree >= bits:
        return {"readout_exists": exists, **check_construction(run, bits, heads, degree)}
    models = [
        bounds.random_model(seed, length=bits, heads=heads, positions=Learned(), readout=Polynomial(degree))
        for seed in run.seeds()
    ]
    certificates = [bounds.parity_certificate(model) for model in models]
    return {
        "readout_exists": exists,
        "residual": np.max([certificate.residual for certificate in certificates]),
        "escaped": sum(not certificate.wrong_as_run for certificate in certificates),
    }


def check_exactly(run: Run[Settings], bits: int, shape: str) -> Row:
    heads = dict(zip(SHAPES, (1, math.isqrt(bits), bits), strict=True))[shape]
    weights = constructions.exact_symmetric([ones % 2 for ones in range(bits + 1)], heads, math.ceil(bits / heads))
    margins = [weights.score(ones) if ones % 2 else -weights.score(ones) for ones in range(bits + 1)]
    return {"heads": heads, "wrong_counts": sum(margin <= 0 for margin in margins), "precision": weights.precision()}


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row], list[Row]]:
    settings, sides = run.settings, range(1, run.settings.side + 1)
    with float64():
        rows = run.sweep(check_size, grid(bits=settings.bits, heads=sides, degree=sides), parallel=True)
        largest = run.sweep(check_construction, settings.largest)
    cells = [{"bits": bits, "shape": shape} for shape in SHAPES for bits in settings.exact_bits]
    return rows, largest, run.sweep(check_exactly, cells)


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row], list[Row]]) -> None:
    rows, largest, exact = measured
    enough = [row for row in rows if row["heads"] * row["degree"] >= row["bits"]]
    too_small = [row for row in rows if row["heads"] * row["degree"] < row["bits"]]
    above, below = "heads * degree >= n", "heads * degree < n"
    most_bits = max(model["bits"] for model in run.settings.largest)
    statement = (
        f"Shown for these weights: models with {above} that are wrong on any input, for n up to {most_bits} in floats "
        f"and {run.settings.exact_bits[-1]} in exact arithmetic"
    )
    wrong = (~column(enough + largest, "verified")).sum() + np.count_nonzero(column(exact, "wrong_counts"))
    run.claim(statement, wrong, "==", 0, "paper", source=THEOREM)
    statement = (
        f"Proved for all weights: with {below}, a weighted mean of the margins is zero. "
        "Its largest relative size on random models"
    )
    run.claim(statement, column(too_small, "residual").max(), "<", 1e-12, "paper", source=ROUNDING)
    run.check("each of those models is wrong on its counterexample", not column(too_small, "escaped").any())
    statement = f"Sizes at which a linear program finds a read-out on random heads with {below}, or none with {above}"
    wrong = column(too_small, "readout_exists").sum() + sum(not row["readout_exists"] for row in enough)
    run.claim(statement, wrong, "==", 0, "control", source=THEOREM)


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row], list[Row]]) -> None:
    settings, sides = run.settings, range(1, run.settings.side + 1)
    rows, _, exact = measured
    *panels, precision = run.figure(len(settings.bits) + 1, 1.05)
    for axes, bits in zip(panels, settings.bits, strict=True):
        verified = [[row.get("verified") for row in select(rows, bits=bits, heads=heads)] for heads in sides]
        shades = [[0 if holds is None else 0.7 for holds in row] for row in verified]
        names = {None: "proved\nimpossible", True: "built,\nverified", False: "built,\nwrong"}
        labels = [[names[holds] for holds in row] for row in verified]
        heat_map(axes, shades, sides, sides, labels)
        axes.set(xlabel="degree of the read-out", ylabel="heads", title=f"Parity of {bits} bits")
    for shape in SHAPES:
        precision.plot(settings.exact_bits, column(exact, "precision", shape=shape), label=shape)
    for dtype, mantissa_bits, linestyle in (("float64", 53, "--"), ("float32", 24, ":")):
        precision.axhline(mantissa_bits, color="0.4", linestyle=linestyle, linewidth=1, label=dtype)
    precision.set(xlabel="input bits n", ylabel="significant bits that suffice")
    precision.set_title("Precision with heads * degree = n")
    precision.legend()


FLOAT32_MODEL = {"bits": 8, "heads": 2, "degree": 4, "dtype": "float32"}
SMOKE = Settings(bits=[3], side=2, largest=[FLOAT32_MODEL], exact_bits=[4, 9])
LAPTOP = Settings(
    bits=[4, 8, 12],
    side=4,
    largest=[FLOAT32_MODEL, {"bits": 20, "heads": 2, "degree": 10}],
    exact_bits=[4, 9, 16, 25, 36, 49, 64],
)
PAPER = dataclasses.replace(LAPTOP, bits=[6, 12, 18], side=6, exact_bits=[16, 36, 64, 100, 144])

EXPERIMENT = Experiment(
    name="parity-heads",
    claim="One attention layer with a polynomial read-out can compute the parity of n bits if and only if "
    "heads * degree >= n.",
    paper="Attention-based representations for multi-task computation (2608.04243)",
    differs="The paper works with real numbers. Here numbers are rounded, and a bound on the rounding error gives the "
    "precision that suffices.",
    scales={"smoke": Scale("15 s", SMOKE), "laptop": Scale("40 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
