"""Train on parity with its chain of thought, the running sums, and with the answer alone."""

import dataclasses
from typing import Any

import jax
import numpy as np

from attnlab import tasks, training
from attnlab.model import Rotary
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

CHAIN, ANSWER, UNLIMITED = "with the chain", "answer alone", "answer alone, endless data"
NEAR_CHANCE = "chosen here, as near the chance level of 0.5"
SOLVING = "chosen here, as solving the task"


@dataclasses.dataclass(frozen=True)
class Settings:
    bits: list[int]  # input lengths, in increasing order
    shown: list[str]  # the kinds of training data to compare: CHAIN, ANSWER and UNLIMITED
    strings: int  # size of the training set, except with unlimited data
    model: dict[str, Any]  # fields of `Config`
    training: dict[str, Any]  # arguments of `training.train`
    examples: int  # strings in each evaluation
    seeds: int = 6  # models to train in each setting


Measurements = dict[str, np.ndarray]  # the accuracy by kind of training data, (bits, seeds)


def train_and_score(run: Run[Settings], bits: int, shown: str) -> Row:
    settings, task = run.settings, tasks.RunningSums(bits, modulus=2, chain=shown == CHAIN)
    options = settings.training | {"examples": None if shown == UNLIMITED else settings.strings}
    seeds = run.seeds(settings.seeds)
    models = training.train_seeds(task, seeds, settings.model | {"positions": Rotary(100)}, **options)
    test = task.sample(jax.random.key(run.seed), settings.examples)
    # The model generates its own chain, and only the last token is scored.
    answers = [model.generate(test.tokens[:, : task.prompt], task.length - bits)[:, -1] for model in models]
    return {"seed": seeds, "accuracy": [(answer == test.targets[:, -1]).mean() for answer in answers]}


def measure(run: Run[Settings]) -> Measurements:
    settings = run.settings
    longest_first = run.sweep(train_and_score, grid(bits=settings.bits[::-1], shown=settings.shown), parallel=True)
    return {shown: column(longest_first[::-1], "accuracy", shown=shown) for shown in settings.shown}


def judge(run: Run[Settings], accuracy: Measurements) -> None:
    settings = run.settings
    limited = f"{settings.strings} strings"
    statement = f"Median accuracy at each seed's worst length, after training on {limited} with the chain of thought"
    run.claim(statement, median(accuracy[CHAIN].min(0)), ">=", 0.95, "extension", source=SOLVING)
    for shown, data, origin in ((ANSWER, limited, "extension"), (UNLIMITED, "unlimited data", "control")):
        if shown in accuracy:
            statement = f"Median accuracy on {settings.bits[-1]} bits, after training on {data} with answers alone"
            run.claim(statement, median(accuracy[shown][-1]), "<", 0.6, origin, source=NEAR_CHANCE)


def draw(run: Run[Settings], accuracy: Measurements) -> None:
    settings = run.settings
    (axes,) = run.figure(1, 1.5)
    for shown, values in accuracy.items():
        label = "answer alone, unlimited data" if shown == UNLIMITED else f"{shown}, {settings.strings} strings"
        plots.median_and_range(axes, settings.bits, values, label)
    axes.axhline(0.5, linestyle=":", color="0.4", label="chance")
    axes.set(xscale="log", xlabel="input bits", ylabel="accuracy of the generated answer")
    axes.set_title(f"Learning parity: median and range of {settings.seeds} seeds")
    plots.label_x_ticks(axes, settings.bits)
    axes.legend()


LAPTOP = Settings(
    bits=[4, 8, 16, 32],
    shown=[CHAIN, ANSWER, UNLIMITED],
    strings=256,
    model={"width": 32, "layers": 2, "heads": 2, "mlp_width": 64},
    training={"steps": 2000, "learning_rate": 5e-3, "weight_decay": 0.1, "batch_size": 16},
    examples=1024,
)
SMOKE = dataclasses.replace(LAPTOP, bits=[2], shown=[CHAIN], training={"steps": 2}, examples=16, seeds=2)
PAPER = dataclasses.replace(
    LAPTOP,
    bits=[8, 16, 32, 64, 128, 256],
    model={"width": 128, "layers": 2, "heads": 4},
    training={"steps": 50_000, "learning_rate": 1e-3, "weight_decay": 0.1},
)

EXPERIMENT = Experiment(
    name="cot-parity",
    claim="With a chain of thought, the same small training set is enough to learn parity at every tested length; "
    "with the answer alone it is not.",
    paper="Joshi et al., A theory of learning with autoregressive chain of thought (2503.07932)",
    differs="The paper's theorems are about classes of next-token functions, and give no numbers for a transformer, so "
    "the thresholds are this project's choice. Test strings are sampled like the training strings. At 4 and 8 bits "
    "the training set contains most of the possible strings, so the accuracy there is mostly on training examples.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("2 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
