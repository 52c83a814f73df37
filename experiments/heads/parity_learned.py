"""Train one-layer models on parity, and see how far above the bound heads * degree = n training first succeeds."""

import dataclasses
import math
from typing import Any

import numpy as np

from attnlab import Transformer, bounds, tasks, training
from attnlab.model import Polynomial
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, heat_map, median


@dataclasses.dataclass(frozen=True)
class Settings:
    bits: list[int]  # input lengths n, each with a grid of heads and degrees
    side: int  # the grid has heads and degrees from 1 to this
    seeds: int  # models to train at each size
    training: dict[str, Any]  # arguments of `training.train`


@dataclasses.dataclass(frozen=True)
class Measurements:
    accuracy: dict[int, np.ndarray]  # by bits, over all inputs, (heads, degrees, seeds)
    untrained: np.ndarray  # the accuracy of every model before training
    failed_certificates: int  # trained models below the bound whose certificate does not hold


def train_and_score(run: Run[Settings], bits: int, heads: int, degree: int) -> Row:
    seeds, strings = run.seeds(run.settings.seeds), bounds.bit_strings(bits)
    models = [bounds.random_model(seed, length=bits, heads=heads, readout=Polynomial(degree)) for seed in seeds]
    task = tasks.Symmetric(tuple(ones % 2 for ones in range(bits + 1)))
    options: dict[str, Any] = {"trainable": bounds.TRAINABLE, "seed": seeds[0], "eval_every": 0, "log_every": 1000}

    def accuracy(model: Transformer) -> float:
        return (bounds.last_logits(model, strings).argmax(1) == strings.sum(1) % 2).mean()

    untrained_accuracy = [accuracy(model) for model in models]
    trained = training.train(models, task, **(options | run.settings.training))
    certificates = [bounds.parity_certificate(model) for model in trained] if heads * degree < bits else []
    return {
        "seed": seeds,
        "accuracy": [accuracy(model) for model in trained],
        "untrained_accuracy": untrained_accuracy,
        "certified": [certificate.wrong_as_run and certificate.residual < 1e-12 for certificate in certificates],
    }


def measure(run: Run[Settings]) -> Measurements:
    settings, sides = run.settings, range(1, run.settings.side + 1)
    rows = run.sweep(train_and_score, grid(bits=settings.bits, heads=sides, degree=sides), parallel=True)
    shape = (settings.side, settings.side, -1)
    return Measurements(
        accuracy={bits: column(rows, "accuracy", bits=bits).reshape(shape) for bits in settings.bits},
        untrained=column(rows, "untrained_accuracy"),
        failed_certificates=sum(row["certified"].count(False) for row in rows),
    )


def judge(run: Run[Settings], measured: Measurements) -> None:
    sides = np.arange(1, run.settings.side + 1)
    products = np.outer(sides, sides)  # heads * degree
    below = np.concatenate([accuracy[products < bits] for bits, accuracy in measured.accuracy.items()])
    statement = (
        f"Of {below.size} trained models with heads * degree < n, those whose certificate of a wrong input fails"
    )
    run.claim(statement, measured.failed_certificates, "==", 0, "paper", judged=True, source="the paper's theorem")

    source = "computing parity means being right on all inputs"
    bits, accuracy = max(measured.accuracy.items(), key=lambda item: item[0])
    found = (accuracy[products >= bits] == 1).any(1)
    known = (
        f"training misses a solution that exists: some seed finds one at {found.sum()} of the {len(found)} sizes with "
        "heads * degree >= n, and the construction has one at each"
    )
    if (products == bits).any():
        statement = f"Median accuracy on {bits} bits, at each seed's best size with heads * degree = n"
        best = median(accuracy[products == bits].max(0))
        run.claim(statement, best, "==", 1, "extension", source=source, known=known)
    if (products > bits).any():
        statement = f"Median accuracy on {bits} bits, at each seed's worst size with heads * degree > n"
        worst = median(accuracy[products > bits].min(0))
        run.claim(statement, worst, "==", 1, "extension", source=source, known=known)
    statement = f"Of {measured.untrained.size} models of all sizes, those that are right on all inputs before training"
    run.claim(statement, (measured.untrained == 1).sum(), "==", 0, "control", source=source)


def draw(run: Run[Settings], measured: Measurements) -> None:
    side, sides = run.settings.side, range(1, run.settings.side + 1)
    for axes, (bits, accuracy) in zip(run.figure(len(measured.accuracy), 1.25), measured.accuracy.items(), strict=True):
        labels = [
            [f"{seeds.min():.2f} to {seeds.max():.2f}\n{(seeds == 1).sum()}/{len(seeds)} perfect" for seeds in row]
            for row in accuracy
        ]
        heat_map(axes, (accuracy == 1).mean(-1), sides, sides, labels)
        # The line runs just below the fewest heads that reach the bound. The row for h heads is centred on h - 1.
        fewest_heads = np.array([min(math.ceil(bits / degree), side + 1) for degree in sides])
        axes.stairs(fewest_heads - 1.5, np.arange(side + 1) - 0.5, baseline=None, color="C1", linewidth=2)
        axes.set(xlabel="degree of the read-out", ylabel="heads")
        axes.set_title(f"Accuracy on the parity of {bits} bits (chance: 0.5)\nAbove the line, heads * degree >= {bits}")


SMOKE = Settings(bits=[2], side=1, seeds=2, training={"steps": 5})
LAPTOP = Settings(bits=[4, 6], side=4, seeds=9, training={"steps": 8000, "learning_rate": 0.03})
PAPER = dataclasses.replace(
    LAPTOP, bits=[4, 8, 12], side=6, seeds=16, training={"steps": 200_000, "learning_rate": 0.03}
)

EXPERIMENT = Experiment(
    name="parity-learned",
    claim="Training finds one-layer models that compute the parity of n bits wherever they exist, which is from "
    "heads * degree = n on.",
    paper="Attention-based representations for multi-task computation (2608.04243)",
    differs="The paper trains no models. Here training draws every number of ones equally often, and accuracy is over "
    "all inputs, including those seen in training. If no seed is perfect at a size with heads * degree >= n, training "
    "has missed a solution that the construction shows to exist. The claims are about the longest input, and the "
    "figure has every size.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("3 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
