"""Train a universal transformer on balanced parentheses, with only its embeddings free to change."""

import dataclasses
import functools

from attnlab import tasks
from attnlab.experiments.universal.helpers import embeddings
from attnlab.experiments.universal.helpers.embeddings import FULLY_TRAINED, MODELS, RANDOM, SPARSE, Budget
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, select

MIN_ACCURACY = 0.995


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # brackets in a string
    shape: str  # the target class, as layers x heads x head dimension
    shallow: str  # a class with one layer
    others: list[str]  # further classes, which are only measured
    budget: Budget
    seeds: int  # models to train in each setting


def train_and_score(run: Run[Settings], shape: str, model: str, seed: int) -> Row:
    task, budget = tasks.Dyck(run.settings.length), run.settings.budget
    trained = embeddings.train(run, task, model, embeddings.target_class(task, shape), seed, budget)
    return embeddings.score(trained, task, seed, budget)


def shapes(settings: Settings) -> list[str]:
    return list(dict.fromkeys([settings.shape, *settings.others, settings.shallow]))


def measure(run: Run[Settings]) -> list[Row]:
    cells = grid(shape=shapes(run.settings), model=MODELS, seed=run.seeds(run.settings.seeds))
    return run.sweep(train_and_score, cells, parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    claim = functools.partial(run.claim, source="the paper's 100%, less half a point")
    accuracy = {model: median(column(rows, "worst_group", shape=run.settings.shape, model=model)) for model in MODELS}
    # A machine that fails says nothing about fixed layers if the fully trained model fails too.
    judged = run.judged and accuracy[FULLY_TRAINED].value >= MIN_ACCURACY
    for model in (SPARSE, RANDOM):
        statement = f"Median accuracy of the {model} on its worst kind of string"
        claim(statement, accuracy[model], ">=", MIN_ACCURACY, "paper", judged=judged)
    shallow = [column(rows, "worst_group", shape=run.settings.shallow, model=model) for model in (SPARSE, RANDOM)]
    statement = "Median accuracy of the better machine with only one layer, on its worst kind of string"
    claim(statement, median(list(map(max, *shallow))), "<", MIN_ACCURACY, "control")


def draw(run: Run[Settings], rows: list[Row]) -> None:
    (axes,) = run.figure(1, 2)
    groups = {shape: select(rows, shape=shape) for shape in shapes(run.settings)}
    embeddings.draw_seeds(axes, groups, "worst_group", MIN_ACCURACY)
    axes.set_ylabel("accuracy on the worst kind of string")
    axes.set_title(f"{run.settings.length} brackets, by class (layers x heads x head dimension)")


LAPTOP = Settings(
    length=24,
    shape="3x2x8",
    shallow="1x4x8",
    others=["3x1x4"],
    budget=Budget(steps=4000, rate=0.03, examples=4096),
    seeds=9,
)
SMOKE = dataclasses.replace(
    LAPTOP, length=8, shape="1x1x2", shallow="1x1x2", others=[], budget=Budget(2, 0.03, examples=16), seeds=1
)
PAPER = dataclasses.replace(
    LAPTOP, length=60, shape="2x4x24 no residual", others=["3x2x8"], budget=Budget(100_000, 0.005, 0.003, examples=4096)
)

EXPERIMENT = Experiment(
    name="universal-dyck",
    claim="A sparse or random universal transformer learns balanced parentheses when only its embeddings are trained.",
    paper="Fixed universal transformers (2605.31423)",
    differs="The read-out stays fixed too, and a random machine has twice the least width. The class and the rate were "
    "chosen on other seeds, and a claim is judged only if the fully trained model reaches the bound. There are three "
    "kinds of string, and the claims are about the worst: balanced ones, ones with unequal counts, and hard negatives. "
    "Hard negatives are a quarter of the strings, and have equal counts and the right first and last bracket. The "
    "strings that are scored are sampled like the training strings, and may repeat them.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("6 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
