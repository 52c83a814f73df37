"""Check that one layer computes a symmetric Boolean function exactly when heads * degree reaches its threshold degree.

A symmetric function depends only on the number of ones, and its threshold degree is how often it changes value.
"""

import dataclasses
import functools

import numpy as np

from attnlab import bounds, constructions, float64, tasks
from attnlab.model import Learned, Polynomial
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, heat_map

THEOREM = "the paper's theorem"


@dataclasses.dataclass(frozen=True)
class Settings:
    bits: int  # input length
    random: int  # random symmetric functions, in addition to the four named ones


def make_functions(run: Run[Settings]) -> dict[str, np.ndarray]:
    bits = run.settings.bits
    ones = np.arange(bits + 1)
    functions = {"AND": ones == bits, "majority": 2 * ones > bits, "exactly 3": ones == 3, "0 mod 3": ones % 3 == 0}
    for number in range(run.settings.random):
        # A random function starts with 0 and ends with 1, so that it is not constant.
        functions[f"random {number + 1}"] = np.r_[0, run.rng(number).integers(0, 2, bits - 1), 1]
    return {name: values.astype(int) for name, values in functions.items()}


def extreme_shapes(product: int) -> set[tuple[int, int]]:
    """Return the (heads, degree) with this product that have one head or degree 1. A product of 0 has none."""
    return {(1, product), (product, 1)} if product else set()


def check_function(run: Run[Settings], function: str) -> Row:
    values, bits = make_functions(run)[function].tolist(), run.settings.bits
    strings, threshold = bounds.bit_strings(bits), constructions.threshold_degree(values)
    truth = np.take(values, strings.sum(1))

    def readout_exists(heads: int, degree: int) -> bool:
        return bounds.best_readout(bounds.random_model(run.seed, length=bits, heads=heads), truth, degree).exists

    wrong = failed_certificates = readouts_below = 0
    for heads, degree in extreme_shapes(threshold):
        model = constructions.symmetric(values, heads, degree)
        wrong += not bounds.verify(model, functools.partial(tasks.symmetric_labels, values=values), bits).holds
    for heads, degree in extreme_shapes(threshold - 1):
        readouts_below += readout_exists(heads, degree)
        for seed in run.seeds():
            model = bounds.random_model(seed, length=bits, heads=heads, positions=Learned(), readout=Polynomial(degree))
            certificate = bounds.symmetric_certificate(model, values)
            failed_certificates += not (certificate.wrong_as_run and certificate.residual < 1e-12)
    return {
        "threshold_degree": threshold,
        "least_degree": next((degree for degree in range(1, bits + 1) if readout_exists(1, degree)), None),
        "wrong": wrong,
        "escaped": failed_certificates,
        "readouts_below": readouts_below,
    }


def measure(run: Run[Settings]) -> list[Row]:
    with float64():
        return run.sweep(check_function, grid(function=make_functions(run)), parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    statement = (
        "Shown for these weights: models whose heads * degree is the threshold degree that are wrong on any input, for "
        f"{len(rows)} functions of {run.settings.bits} bits"
    )
    run.claim(statement, column(rows, "wrong").sum(), "==", 0, "paper", source=THEOREM)
    statement = (
        "Proved for all weights: below the threshold degree, a model is wrong on some input. "
        "Random models, one below it, whose certificate of a wrong input fails"
    )
    run.claim(statement, column(rows, "escaped").sum(), "==", 0, "paper", source=THEOREM)
    statement = (
        "Read-outs on random heads that a linear program finds one below the threshold degree, plus the functions "
        "whose lowest read-out degree is not that degree"
    )
    differing = sum(row["least_degree"] != row["threshold_degree"] for row in rows)
    run.claim(statement, column(rows, "readouts_below").sum() + differing, "==", 0, "control", source=THEOREM)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    # Both panels are drawn from the bottom up, so the order is reversed.
    functions, wrong = make_functions(run), column(rows, "wrong").sum()
    names = list(functions)[::-1]
    table, degrees = run.figure(2)
    heat_map(table, [functions[name] for name in names], range(run.settings.bits + 1), names, "{}")
    table.set(xlabel="number of ones", title="Values of the functions")
    degrees.barh(names, column(rows, "threshold_degree")[::-1], color="0.8", label="threshold degree")
    degrees.plot(
        column(rows, "least_degree").astype(float)[::-1], names, linestyle="", label="lowest, by linear program"
    )
    degrees.set(xlabel="heads * degree", title=f"Size needed (built there: {wrong} wrong models)")
    degrees.legend(loc="upper right")


SMOKE, LAPTOP, PAPER = Settings(bits=3, random=0), Settings(bits=12, random=4), Settings(bits=18, random=16)

EXPERIMENT = Experiment(
    name="symmetric-functions",
    claim="One attention layer can compute a symmetric function if and only if heads * degree reaches the function's "
    "threshold degree.",
    paper="Attention-based representations for multi-task computation (2608.04243)",
    differs="The weights are float64. Each value of heads * degree is tested in two ways: with one head, and with "
    "degree 1.",
    scales={"smoke": Scale("15 s", SMOKE), "laptop": Scale("30 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
