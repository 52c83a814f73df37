"""Train a universal transformer on balanced parentheses, with only its embeddings and read-out free to change."""

import dataclasses
import functools

import numpy as np

from attnlab import tasks
from attnlab.experiments.common import claims, embeddings, papers, plots
from attnlab.experiments.common.embeddings import FULLY_TRAINED, NO_ATTENTION, NO_RESIDUAL, NORMS, PLAIN, RANDOM, SPARSE
from attnlab.experiments.common.rows import Row, column, select
from attnlab.results import Experiment, Run, Scale, Stages, grid, median

MIN_ACCURACY = 0.995


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # brackets in a string
    shapes: list[str]  # target classes, as layers x heads x head dimension, from the narrowest machine to the widest
    variants: list[str]  # variants of the machines that are also trained, at the middle shape
    steps: int  # training steps
    rate: float  # learning rate; fully trained models use a third of it
    examples: int  # strings in each evaluation
    seeds: int  # models to train in each setting
    judged: bool  # whether this scale is large enough to judge the claims


@dataclasses.dataclass(frozen=True)
class Measurements:
    by_width: embeddings.WidthSweep
    worst_kind_accuracy: dict[str, np.ndarray]  # by machine, for each seed at the widest shape
    variant_accuracy: dict[tuple[str, str, int], np.ndarray]  # by machine, variant and width, for each seed
    invariants: embeddings.Invariants


def train_and_score(run: Run[Settings], model: str, shape: str, variant: str, seed: int) -> Row:
    settings = run.settings
    task = tasks.Dyck(settings.length)
    return embeddings.train_and_score(
        task, model, shape, variant, seed, steps=settings.steps, rate=settings.rate, examples=settings.examples
    )


def measure(run: Run[Settings]) -> Measurements:
    settings, seeds = run.settings, run.seeds(run.settings.seeds)
    widest, middle = settings.shapes[-1], settings.shapes[len(settings.shapes) // 2]
    cases = [(model, shape, PLAIN) for shape in settings.shapes[::-1] for model in (RANDOM, SPARSE, FULLY_TRAINED)]
    cases += [(model, middle, variant) for variant in settings.variants for model in (RANDOM, SPARSE)]
    cases += [(NO_ATTENTION, widest, PLAIN)]
    cells = []
    for model, shape, variant in cases:
        cells += grid(model=[model], shape=[shape], variant=[variant], seed=seeds)
    rows = run.sweep(train_and_score, cells, parallel=True)

    worst_kind_accuracy, variant_accuracy = {}, {}
    for model in (SPARSE, RANDOM):
        worst_kind_accuracy[model] = column(rows, "worst_group", model=model, shape=widest, variant=PLAIN)
        for variant in (PLAIN, *settings.variants):
            runs = select(rows, model=model, shape=middle, variant=variant)
            variant_accuracy[model, variant, runs[0]["width"]] = column(runs, "accuracy")
    by_width = embeddings.WidthSweep.from_rows(rows, settings.shapes)
    return Measurements(by_width, worst_kind_accuracy, variant_accuracy, embeddings.Invariants.from_rows(rows))


def judge(run: Run[Settings], measured: Measurements) -> None:
    claim = functools.partial(run.claim, judged=run.settings.judged, source="the paper's 100%, less half a point")
    width = measured.by_width.widths[-1]
    for model, kind in ((SPARSE, "sparse"), (RANDOM, "random")):
        statement = f"Median accuracy of the {kind} universal transformer of width {width}, on its worst kind of string"
        claim(statement, median(measured.worst_kind_accuracy[model]), ">=", MIN_ACCURACY, "paper")
    statement = "Median accuracy without attention layers"
    claim(statement, median(measured.by_width.no_attention), "<", MIN_ACCURACY, "control")
    claims.claim_invariants(run, measured.invariants)
    if run.settings.variants:
        known = "some seeds or all stop short; whether the width or the training is the cause is not tested"
        for (model, variant, width), accuracy in measured.variant_accuracy.items():
            statement = f"Median accuracy of the narrower {model}, {variant}, of width {width}"
            claim(statement, median(accuracy), ">=", MIN_ACCURACY, "extension", known=known)


def draw(run: Run[Settings], measured: Measurements) -> None:
    by_width, by_variant = run.figure(2, 1.45)
    plots.accuracy_by_width(by_width, measured.by_width)
    by_width.set_title(f"{run.settings.length} brackets, with a residual path and no norms")
    lines = {
        f"{model}, {variant}\nwidth {width}": (model, accuracy)
        for (model, variant, width), accuracy in measured.variant_accuracy.items()
    }
    plots.accuracy_by_seed(by_variant, lines)
    by_variant.set_title("Balanced parentheses: norms and the residual path")


LAPTOP = Settings(
    length=24,
    shapes=["2x1x4", "3x1x4", "3x2x2"],
    variants=[NORMS, NO_RESIDUAL],
    steps=1500,
    rate=0.03,
    examples=4096,
    seeds=6,
    judged=True,
)
SMOKE = dataclasses.replace(LAPTOP, shapes=["1x1x2"], variants=[], steps=5, examples=64, seeds=1, judged=False)
PAPER = dataclasses.replace(LAPTOP, length=60, shapes=["2x4x4", "2x4x12", "2x4x24"], steps=100_000, rate=0.003)

EXPERIMENT = Experiment(
    name="universal-dyck",
    claim="A sparse or random universal transformer learns balanced parentheses when only its embeddings and read-out "
    "are trained.",
    paper=papers.UNIVERSAL,
    differs="There are three kinds of string, and the claims are about the worst: balanced ones, ones with unequal "
    "counts, and hard negatives. Hard negatives are a quarter of the strings, and have equal counts and the right "
    "first and last bracket. Test strings are sampled like the training strings, and may repeat them.",
    scales={"smoke": Scale("20 s", SMOKE), "laptop": Scale("8 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
