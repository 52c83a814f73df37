"""Train a universal transformer on k-hop, with only its embeddings free to change."""

import dataclasses
import functools

from attnlab import tasks
from attnlab.experiments.universal.helpers import embeddings
from attnlab.experiments.universal.helpers.embeddings import FULLY_TRAINED, MODELS, RANDOM, SPARSE, Budget
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, select

MIN_ACCURACY = 0.99


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # tokens in a string, including the one that gives k
    shapes: list[str]  # the target class for one hop, two hops and so on, as layers x heads x head dimension
    shallow: str  # a class with too few layers for two hops
    budget: Budget
    seeds: list[int]  # models to train for each of the shapes, and then for the shallow one


def train_and_score(run: Run[Settings], hops: int, shape: str, model: str, seed: int) -> Row:
    task, budget = tasks.KHop(run.settings.length, min_hops=hops, max_hops=hops), run.settings.budget
    trained = embeddings.train(run, task, model, embeddings.target_class(task, shape), seed, budget)
    return embeddings.score(trained, task, seed, budget)


def cases(settings: Settings) -> list[tuple[int, str]]:
    return [*enumerate(settings.shapes, 1), (2, settings.shallow)]


def measure(run: Run[Settings]) -> list[Row]:
    seeds = run.seeds(max(run.settings.seeds))
    cells = [
        grid(hops=[hops], shape=[shape], model=MODELS, seed=seeds[:count])
        for (hops, shape), count in zip(cases(run.settings), run.settings.seeds, strict=True)
    ]
    return run.sweep(train_and_score, [cell for group in cells for cell in group], parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    claim = functools.partial(run.claim, source="the paper's 100%, less one point")
    for hops, shape in enumerate(run.settings.shapes, 1):
        accuracy = {model: median(column(rows, "accuracy", hops=hops, shape=shape, model=model)) for model in MODELS}
        # A machine that fails says nothing about fixed layers if the fully trained model fails too.
        judged = run.judged and accuracy[FULLY_TRAINED].value >= MIN_ACCURACY
        for model in (SPARSE, RANDOM):
            statement = f"Median accuracy of the {model} on {hops}-hop"
            claim(statement, accuracy[model], ">=", MIN_ACCURACY, "paper" if hops < 3 else "extension", judged=judged)
    shallow = [column(rows, "accuracy", hops=2, shape=run.settings.shallow, model=model) for model in (SPARSE, RANDOM)]
    statement = "Median accuracy on 2-hop of the better machine with only one layer"
    claim(statement, median(list(map(max, *shallow))), "<", MIN_ACCURACY, "control")


def draw(run: Run[Settings], rows: list[Row]) -> None:
    (axes,) = run.figure(1, 2)
    groups = {f"{hops}-hop\n{shape}": select(rows, hops=hops, shape=shape) for hops, shape in cases(run.settings)}
    embeddings.draw_seeds(axes, groups, "accuracy", MIN_ACCURACY)
    axes.set(
        ylabel="accuracy of each seed", title="Machines train only their embeddings (layers x heads x head dimension)"
    )


LAPTOP = Settings(
    length=24,
    shapes=["2x4x8 no residual", "3x2x8", "4x2x4"],
    shallow="1x4x8",
    budget=Budget(steps=3000, rate=0.02),
    seeds=[9, 21, 6, 6],
)
SMOKE = dataclasses.replace(
    LAPTOP, length=8, shapes=["1x1x2"], shallow="1x1x2", budget=Budget(2, 0.02, examples=16), seeds=[1, 1]
)
PAPER = dataclasses.replace(
    LAPTOP, length=100, shapes=["2x4x24 no residual", "3x2x16", "4x2x8"], budget=Budget(100_000, 0.005, 0.003)
)

EXPERIMENT = Experiment(
    name="universal-khop",
    claim="A sparse or random universal transformer learns one and two hops when only its embeddings are trained, and "
    "is tried on three.",
    paper="Fixed universal transformers (2605.31423)",
    differs="The read-out stays fixed too, and there are no norms; the paper trains the read-out, and uses norms for "
    "deeper tasks. A random machine has twice the least width. The classes and rates were chosen on other seeds, and "
    "a claim is judged only if the fully trained model of its class reaches the bound. Two hops have 21 seeds, since "
    "the first 9 left the interval too wide. Accuracy leaves out the positions that have no answer. At laptop scale "
    "strings have 23 letters.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("13 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
