"""Find out why a machine with one head to a layer does not learn two hops when only its embeddings are trained.

It could lack a solution, or width, or a second head. The first is tested by encoding fully trained targets in it, and
the other two by machines of about the same larger width, with one wide head and with two narrow ones.
"""

import dataclasses
import functools

import numpy as np

from attnlab import Transformer, float64, tasks, universal
from attnlab.experiments.universal.helpers import embeddings
from attnlab.experiments.universal.helpers.embeddings import FULLY_TRAINED, MODELS, RANDOM, SPARSE, Budget
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, select

MIN_ACCURACY = 0.99


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # tokens in a string, including the one that gives k
    one_head: str  # a target class, as layers x heads x head dimension
    wide_head: str  # the same with a larger head
    two_heads: str  # the same with two heads
    budget: Budget
    seeds: int


def train_and_score(run: Run[Settings], shape: str, model: str, seed: int) -> Row:
    task, budget = tasks.KHop(run.settings.length, min_hops=2, max_hops=2), run.settings.budget
    trained = embeddings.train(run, task, model, embeddings.target_class(task, shape), seed, budget)
    row = embeddings.score(trained, task, seed, budget)
    if model == FULLY_TRAINED and shape == run.settings.one_head:
        with float64():
            config = dataclasses.replace(trained.config, dtype="float64")
            target = Transformer.from_weights(config, trained.weights())
            programs = [universal.encode(target, embeddings.build(config, kind, seed)) for kind in (SPARSE, RANDOM)]
            row["encoded"] = min(embeddings.score(program, task, seed, budget)["accuracy"] for program in programs)
    return row


def shapes(settings: Settings) -> list[str]:
    return list(dict.fromkeys([settings.one_head, settings.wide_head, settings.two_heads]))


def measure(run: Run[Settings]) -> list[Row]:
    cells = grid(shape=shapes(run.settings)[::-1], model=MODELS, seed=run.seeds(run.settings.seeds))
    return run.sweep(train_and_score, cells, parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    claim = functools.partial(run.claim, source="the paper's 100%, less one point, as in universal-khop")

    def machines(shape: str) -> np.ndarray:
        return np.array([column(rows, "accuracy", shape=shape, model=model) for model in (SPARSE, RANDOM)])

    for shape, heads in ((settings.one_head, "one head"), (settings.wide_head, "one wider head")):
        statement = f"Median accuracy of the better machine with {heads}, after training its embeddings"
        claim(statement, median(machines(shape).max(0)), "<", MIN_ACCURACY, "extension")
    statement = "Median accuracy of the worse machine with two heads, after training its embeddings"
    worse = machines(settings.two_heads).min(0)
    known = "each machine stops a few points short in about one seed in five; universal-khop has more seeds"
    claim(statement, median(worse), ">=", MIN_ACCURACY, "extension", known=known)
    statement = "Median gain of that machine over the better one with one wider head"
    gain = median(worse - machines(settings.wide_head).max(0))
    run.claim(statement, gain, ">", 0, "extension", source="no gain; this claim was added after the run")
    encoded = column(rows, "encoded", shape=settings.one_head, model=FULLY_TRAINED)
    statement = "Accuracy of both machines with one head when the best fully trained target is encoded in them"
    claim(statement, encoded.max(), ">=", MIN_ACCURACY, "control")


def draw(run: Run[Settings], rows: list[Row]) -> None:
    (axes,) = run.figure(1, 2)
    groups = {shape: select(rows, shape=shape) for shape in shapes(run.settings)}
    embeddings.draw_seeds(axes, groups, "accuracy", MIN_ACCURACY)
    axes.set(ylabel="accuracy of each seed", title="Two hops, by class (layers x heads x head dimension)")


LAPTOP = Settings(
    length=24, one_head="3x1x8", wide_head="3x1x32", two_heads="3x2x8", budget=Budget(steps=3000, rate=0.02), seeds=9
)
SMOKE = Settings(8, "1x1x2", "1x1x2", "1x1x2", Budget(2, 0.02, examples=16), seeds=1)
PAPER = dataclasses.replace(LAPTOP, budget=Budget(100_000, 0.005, 0.003))

EXPERIMENT = Experiment(
    name="universal-gap",
    claim="With one head to a layer, training only a machine's embeddings does not find two hops, although the machine "
    "can express them. A second head closes most of the gap, and a wider head does not.",
    paper="Fixed universal transformers (2605.31423)",
    differs="The task and the budget are those of two hops in universal-khop, and the paper does not ask this "
    "question. The learning rate was chosen for two heads, on other seeds. With one head a fully trained model often "
    "stalls too, as the figure shows. Longer training was not tried.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("5 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
