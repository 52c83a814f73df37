"""Find the fewest bits with which the constructions for k-hop, Match2 and parity are right, at each length.

A model is rounded to 1, 2, 3, ... bits until it is right on a set of hard and random strings. Each smaller precision
has a counterexample, so the result is a lower bound for these weights.
"""

import dataclasses
import functools

import numpy as np

from attnlab import Transformer, bounds, constructions, float64, tasks
from attnlab.bounds import Reference
from attnlab.experiments.programs.helpers import compiled
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots

KHOP, MATCH2, PARITY = "k-hop", "Match2", "parity"
FLOATS, FIXED = "floats", "fixed point"
LETTERS, HOPS = 4, 2


@dataclasses.dataclass(frozen=True)
class Settings:
    problems: list[str]
    formats: list[str]
    lengths: list[int]  # in increasing order
    strings: int  # at each length


def pose(problem: str, length: int, count: int, rng: np.random.Generator) -> tuple[Transformer, Reference, np.ndarray]:
    """Return the model, its labeller, and strings whose letters range from evenly spread to nearly all the same."""
    rare = rng.random((count, length)) < np.geomspace(1 / length, 1, count)[:, None]
    if problem == KHOP:
        strings = rare * rng.integers(0, LETTERS, rare.shape)
        return constructions.khop(LETTERS, length, HOPS), functools.partial(tasks.khop_labels, hops=HOPS), strings
    if problem == MATCH2:  # As in the paper, the modulus grows with the length.
        strings = rare * rng.integers(0, length, rare.shape)
        return constructions.match2(length, length), functools.partial(tasks.match2_labels, modulus=length), strings
    ones = np.linspace(0, length, count).round()[:, None]
    return constructions.two_layer_parity(), tasks.parity_labels, rng.permuted(1 * (np.arange(length) < ones), axis=1)


def find_precision(run: Run[Settings], problem: str, format: str, length: int) -> Row:
    model, labels, strings = pose(problem, length, run.settings.strings, run.rng(problem, length))
    least = bounds.least_precision(model, labels, length, fixed_point=format == FIXED, search=strings)
    return {"least_bits": least.bits}


def measure(run: Run[Settings]) -> list[Row]:
    cells = grid(length=run.settings.lengths[::-1], format=run.settings.formats, problem=run.settings.problems)
    with float64():
        return run.sweep(find_precision, cells, parallel=True)[::-1]


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    run.check("each model is right at some precision", all(row["least_bits"] for row in rows))
    lengths = f"{settings.lengths[0]} to {settings.lengths[-1]:,} tokens"
    for format in settings.formats:
        bits = [column(rows, "least_bits", problem=problem, format=format) for problem in settings.problems]
        exponent = max(compiled.log_exponent(settings.lengths, each) for each in bits)
        statement = f"In {format}, from {lengths}: largest exponent b of a model's bits, fitted as log(length)^b"
        run.claim(statement, exponent, "<", compiled.LOGARITHMIC, "extension", source=compiled.HALFWAY)
        statement = f"In {format}, from {lengths}: fewest bits that any of the models gains"
        gain = min(each[-1] - each[0] for each in bits)
        run.claim(statement, gain, ">", 0, "control", source="a constant precision gains no bit")


def draw(run: Run[Settings], rows: list[Row]) -> None:
    lengths = run.settings.lengths
    for axes, format in zip(run.figure(len(run.settings.formats)), run.settings.formats, strict=True):
        for problem in run.settings.problems:
            axes.plot(lengths, column(rows, "least_bits", problem=problem, format=format), label=problem)
        axes.plot(lengths, np.log2(lengths), ":", color="0.4", marker="", label="log2 of the length")
        axes.set(xscale="log", xlabel="tokens", ylabel="fewest bits", ylim=(0, None), title=f"Rounded to {format}")
        plots.label_x_ticks(axes, lengths)
        axes.legend()


SMOKE = Settings([MATCH2], [FLOATS], lengths=[2, 4], strings=4)
# No length is a power of two, at which the parity model's fractions i / n would be exact in few bits.
LAPTOP = Settings([KHOP, MATCH2, PARITY], [FLOATS, FIXED], lengths=[15, 60, 250, 1000], strings=32)
PAPER = dataclasses.replace(LAPTOP, lengths=[15, 60, 250, 1000, 4000, 16_000], strings=256)

EXPERIMENT = Experiment(
    name="precision-length",
    claim="The constructions for k-hop, Match2 and parity need a number of bits that is logarithmic in the length.",
    paper="",
    differs="Their theorems assume such a precision. Here it is measured for one set of weights each, on hard and "
    "random strings, so it is a lower bound for those weights and says nothing of others. Scores inside attention are "
    "not rounded. Fixed point has half of its bits after the point. Match2's modulus is the length. Its model writes "
    "tokens as bytes, so from 256 on its width grows, and its bits do not.",
    scales={
        "smoke": Scale("5 s", SMOKE, judged=False),
        "laptop": Scale("5 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
