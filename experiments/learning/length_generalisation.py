"""Train with several position encodings, and test on inputs longer than any seen in training."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from attnlab import constructions, tasks, training
from attnlab.model import Alibi, Ids, Learned, Rotary
from attnlab.results import Experiment, Row, Run, Scale, Stages, grid, median, plots

POSITIONS = {"learned": Learned(), "none": None, "rotary": Rotary(), "ALiBi": Alibi(), "random ids": Ids()}
HAND_BUILT, SHORTENED = "hand-built", "hand-built, without its last layer"
SOLVED = 0.95  # the whole-sequence accuracy that counts as solving a task
PARITY, ONE_HOP = "parity", "one hop"
SOLVING = "chosen here, as solving the task"


@dataclasses.dataclass(frozen=True)
class Settings:
    lengths: dict[str, list[int]]  # the training lengths for each task, PARITY or ONE_HOP
    factors: list[float]  # the test lengths, as increasing multiples of the longest training length, from 1
    positions: list[str]  # names from `POSITIONS`
    model: dict[str, Any]  # fields of `Config`
    training: dict[str, Any]  # arguments of `training.train`
    examples: int  # strings in each evaluation
    seeds: int = 6  # models to train in each setting


# The whole-sequence accuracy by task and position encoding, (test lengths, seeds). Hand-built models have one "seed".
Measurements = dict[tuple[str, str], np.ndarray]


def make_task(name: str, length: int) -> tasks.Task:
    return tasks.Parity(length) if name == PARITY else tasks.KHop(length, min_hops=1, max_hops=1)


def evaluation_lengths(settings: Settings, task: str) -> list[int]:
    return [int(factor * max(settings.lengths[task])) for factor in settings.factors]


def hand_built_accuracy(run: Run[Settings], task: str, length: int, layers_removed: int = 0) -> float:
    batch = make_task(task, length).sample(jax.random.key(run.seed), run.settings.examples)
    model = constructions.two_layer_parity() if task == PARITY else constructions.khop(length=length, hops=1)
    model = model.with_layers(model.config.layers - layers_removed)
    if task == PARITY:
        return float((model(batch.tokens)[:, -1].argmax(-1) == batch.targets[:, -1]).mean())
    # The construction does not read the first token, which gives k.
    return float((model(batch.tokens[:, 1:]).argmax(-1) == batch.targets[:, 1:]).all(1).mean())


def train_and_score(run: Run[Settings], task: str, positions: str) -> Row:
    settings, seeds, lengths = run.settings, run.seeds(run.settings.seeds), evaluation_lengths(run.settings, task)
    if positions in (HAND_BUILT, SHORTENED):
        removed = int(positions == SHORTENED)
        return {"length": lengths, "accuracy": [hand_built_accuracy(run, task, length, removed) for length in lengths]}
    mixed = tasks.MixedLengths(make_task(task, lengths[0]), tuple(settings.lengths[task]))
    config = settings.model | {"positions": POSITIONS[positions], "length": max(lengths)}
    models = training.train_seeds(mixed, seeds, config, **settings.training)
    scores = [
        training.evaluate(model, make_task(task, length), settings.examples, run.seed)
        for length in lengths
        for model in models
    ]
    return {
        "length": np.repeat(lengths, len(seeds)),
        "seed": list(seeds) * len(lengths),
        "accuracy": [score.sequence_accuracy for score in scores],
        "token_error": [score.error for score in scores],
        "baseline": [score.baseline for score in scores],
    }


def measure(run: Run[Settings]) -> Measurements:
    settings = run.settings
    cells = grid(task=settings.lengths, positions=[*settings.positions, HAND_BUILT, SHORTENED])
    rows = run.sweep(train_and_score, cells, parallel=True)
    return {(row["task"], row["positions"]): np.reshape(row["accuracy"], (len(settings.factors), -1)) for row in rows}


def judge(run: Run[Settings], accuracy: Measurements) -> None:
    settings = run.settings
    inputs = f"on {settings.examples:,} random strings of each task and length"
    lowest = min(accuracy[task, HAND_BUILT].min() for task in settings.lengths)
    statement = f"Lowest whole-sequence accuracy of the hand-built models, {inputs}"
    run.claim(statement, lowest, "==", 1, "extension", judged=True, source="the construction is exact")
    highest = max(accuracy[task, SHORTENED].max() for task in settings.lengths)
    statement = f"Highest whole-sequence accuracy of the hand-built models without their last layer, {inputs}"
    run.claim(statement, highest, "<", SOLVED, "control", judged=True, source=SOLVING)
    claim = functools.partial(run.claim, source=SOLVING)
    for task in settings.lengths:
        best = np.max([accuracy[task, positions] for positions in settings.positions], 0)
        quantity = f"{task.capitalize()}: median whole-sequence accuracy of each seed's best position encoding"
        claim(f"{quantity}, at the training length", median(best[0]), ">=", SOLVED, "control")
        # The lengths between the first longer one and the longest are only drawn.
        for index in sorted({1, len(best) - 1}) if len(best) > 1 else ():
            statement = f"{quantity}, at {settings.factors[index]} times the training length"
            known = "rotary positions and random ids carry one hop further" if (task, index) == (ONE_HOP, 1) else None
            claim(statement, median(best[index]), "<", SOLVED, "extension", known=known)


def draw(run: Run[Settings], accuracy: Measurements) -> None:
    settings = run.settings
    panels = run.figure(len(settings.lengths))
    for task, axes in zip(settings.lengths, panels, strict=True):
        lengths = evaluation_lengths(settings, task)
        for positions in settings.positions:
            plots.median_and_range(axes, lengths, accuracy[task, positions], positions)
        axes.plot(lengths, accuracy[task, HAND_BUILT], "k--", marker="", label="hand-built model")
        if task == PARITY:
            axes.axhline(0.5, linestyle=":", color="0.4", label="chance")
        axes.set(xlabel="tokens", xticks=lengths, ylabel="whole-sequence accuracy", ylim=(-0.03, 1.03))
        axes.set_title(f"{task.capitalize()}, trained on up to {max(settings.lengths[task])} tokens")
    plots.legend_on_right(panels[-1], f"position encoding\n(median and range\nof {settings.seeds} seeds)")


LAPTOP = Settings(
    lengths={ONE_HOP: [8, 12, 16], PARITY: [1, 2, 3, 4, 5, 6]},
    factors=[1, 1.5, 2, 3, 4],
    positions=list(POSITIONS),
    model={"width": 32, "layers": 2, "heads": 4, "mlp_width": 64},
    training={"steps": 3000, "learning_rate": 3e-3, "weight_decay": 0.1},
    examples=1024,
)
SMOKE = dataclasses.replace(
    LAPTOP, lengths={ONE_HOP: [4, 5]}, factors=[1], positions=["learned"], training={"steps": 2}, seeds=2
)
PAPER = dataclasses.replace(
    LAPTOP,
    lengths={ONE_HOP: list(range(8, 65, 8)), PARITY: list(range(1, 41))},
    model={"width": 128, "layers": 4, "heads": 8},
    training={"steps": 100_000, "learning_rate": 5e-4, "batch_size": 128},
)

EXPERIMENT = Experiment(
    name="length-generalisation",
    claim="Past the training length, hand-built models stay exact, and trained models fall below 95% with each of the "
    "tested position encodings.",
    paper="",
    differs="Training mixes several lengths. Learned positions past the training length are never trained. At the "
    "training length, test strings may repeat training strings, and for short parity inputs they do. The hand-built "
    "1-hop model is built anew for each test length. The hand-built parity model is the same for all lengths, and is "
    "not causal.",
    scales={
        "smoke": Scale("15 s", SMOKE, judged=False),
        "laptop": Scale("3 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
