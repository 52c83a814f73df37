"""Train two softmax layers on 1-hop induction with unit-length queries and keys, then replace softmax by ANNA.

This is the paper's method. The temperature is swept on a seed that is not judged. Each layer's tables and hashes are
then chosen on a validation sample, without further training.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from attnlab import Transformer, tasks, training
from attnlab.attention import Anna, Softmax
from attnlab.experiments.anna.helpers.anna_sizes import score_kernel
from attnlab.experiments.anna.helpers.cross_polytope import CrossPolytope
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots, select

PAPER_ERROR, PAPER_STEPS = 0.1, 400_000
# A sized model is also scored with this many times the most tables, to show how much of its error is sampling noise.
MORE_TABLES = 4
SIGNS, POLYTOPES = "signs", "cross-polytopes"


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # tokens in a string
    width: int  # width of the model and of its MLPs
    scales: list[float]  # of the cosines in training, which are inverse temperatures
    tables: list[int]  # numbers of hash tables, in increasing order
    hashes: list[int]  # numbers of hashes per table, in increasing order
    polytopes: list[list[int]]  # the hashes and axes of cross-polytope kernels, which have the most tables
    steps: list[int]  # a shorter training, and that of the claims
    learning_rate: float
    examples: int  # strings in each evaluation
    seeds: int  # models to train


def compare_hashes(run: Run[Settings], model: Transformer, task: tasks.Task, seed: int) -> Row:
    """Score both families of hashes, with the same size in both layers."""
    settings, tables = run.settings, run.settings.tables[-1]
    families: dict[str, list[Any]] = {
        SIGNS: [Anna(tables, hashes) for hashes in settings.hashes],
        POLYTOPES: [CrossPolytope(tables, hashes, axes) for hashes, axes in settings.polytopes],
    }
    row: Row = {}
    for family, kernels in families.items():
        scores = [score_kernel(model.with_attention(kernel), task, settings.examples, seed) for kernel in kernels]
        row |= {f"{name} of {family}": column(scores, name) for name in ("error", "keys_attended")}
    return row | {
        "error_with_one_table": training.evaluate(model.with_attention(Anna(1, 1)), task, settings.examples, seed).error
    }


def train_and_score(run: Run[Settings], scale: float, steps: int, seed: int, compare: bool = False) -> Row:
    settings = run.settings
    task = tasks.KHop(settings.length, min_hops=1, max_hops=1)
    config = {"width": settings.width, "layers": 2, "heads": 1, "mlp_width": settings.width}
    options = {"steps": steps, "learning_rate": settings.learning_rate}
    (model,) = training.train_seeds(task, [seed], config | {"attention": Softmax(scale, cosine=True)}, **options)
    choices: dict[str, Any] = {"tables": settings.tables, "hashes": settings.hashes}
    sized = training.size_for_length(
        model.with_attention(Anna()), task, **choices, examples=settings.examples, seed=seed
    )
    row = score_kernel(sized.model, task, settings.examples, seed)
    row["sizes"] = ", ".join(f"{kernel.tables} x {kernel.hashes}" for kernel in sized.kernels.values())
    larger = [Anna(MORE_TABLES * settings.tables[-1], kernel.hashes) for kernel in sized.kernels.values()]
    row["error_with_more_tables"] = training.evaluate(model.with_attention(larger), task, settings.examples, seed).error
    row["softmax_error"] = training.evaluate(model, task, settings.examples, seed).error
    return row | (compare_hashes(run, model, task, seed) if compare else {})


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    settings, (tuning_seed, *seeds) = run.settings, run.seeds(1 + run.settings.seeds)
    *shorter, steps = settings.steps
    tuning = run.sweep(train_and_score, grid(scale=settings.scales, steps=[steps], seed=[tuning_seed]), parallel=True)
    scale = [min(tuning, key=lambda row: row["error"])["scale"]]
    cells = grid(scale=scale, steps=[steps], seed=seeds, compare=[True])
    cells += [cell for fewer in shorter for cell in grid(scale=scale, steps=[fewer], seed=seeds)]
    return tuning, run.sweep(train_and_score, cells, parallel=True)


def error_ratio(row: Row) -> float:
    """Return the error of cross-polytopes over that of signs which attend to as many keys, as a mean over the sizes."""
    keys, errors = row[f"keys_attended of {SIGNS}"][::-1], row[f"error of {SIGNS}"][::-1]
    of_signs = np.interp(row[f"keys_attended of {POLYTOPES}"], keys, errors, np.nan, np.nan)
    ratios = np.divide(row[f"error of {POLYTOPES}"], of_signs)
    return float(np.nanmean(ratios)) if np.isfinite(ratios).any() else np.nan


def too_few_tables(settings: Settings, rows: list[Row]) -> str | None:
    """Return the number of tables as the cause of a high error, if more of them meet the paper's."""
    error, tables = np.median(column(rows, "error_with_more_tables")), settings.tables[-1]
    if error > PAPER_ERROR:
        return None
    return (
        f"{tables} tables estimate these models' attention too roughly: with {MORE_TABLES * tables} tables of the same "
        f"hashes, the median error is {error:.3f}. The paper's wider model and longer training were not tried"
    )


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    steps = run.settings.steps[-1]
    rows, sharpest = select(measured[1], steps=steps), max(measured[0], key=lambda row: row["scale"])
    claim = functools.partial(run.claim, source="the paper's error at its best size")
    statement = f"Median error under ANNA after {steps:,} steps, with each layer's best tables and hashes"
    origin = "paper" if steps >= PAPER_STEPS else "extension"
    judged = run.judged and np.median(column(rows, "softmax_error")) <= PAPER_ERROR
    known = None if origin == "paper" else too_few_tables(run.settings, rows)
    claim(statement, median(column(rows, "error")), "<=", PAPER_ERROR, origin, judged=bool(judged), known=known)
    statement = "Median error under ANNA with one table of one hash"
    claim(statement, median(column(rows, "error_with_one_table")), ">", PAPER_ERROR, "control")
    run.claim(
        "Median share of the keys attended, with each layer's best tables and hashes",
        median(column(rows, "keys_attended")),
        "<",
        0.5,
        "extension",
        source="chosen here, as skipping most keys",
        known=f"only the error chose the scale. On the tuning seed, the scale {sharpest['scale']:g} has an "
        f"error of {sharpest['error']:.2f} with {sharpest['keys_attended']:.0%} of the keys",
    )
    statement = "Median ratio of the errors of cross-polytopes and of signs, at equal tables and keys attended"
    run.claim(statement, median(list(map(error_ratio, rows))), "<", 1, "extension", source="equal errors")


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (tuning, rows), settings = measured, run.settings
    by_scale, by_steps, by_keys = panels = run.figure(3, 1.1)
    labels = {
        "error": "ANNA, sized for each layer",
        "softmax_error": "softmax",
        "error_with_more_tables": f"ANNA with {MORE_TABLES * settings.tables[-1]} tables",
    }
    for name, label in labels.items():
        by_scale.plot(settings.scales, column(tuning, name), label=label)
        plots.median_and_range(by_steps, settings.steps, [column(rows, name, steps=n) for n in settings.steps], label)
    by_scale.plot(settings.scales, column(tuning, "keys_attended"), "--", label="share of the keys attended")
    by_scale.set(xlabel="scale of the cosines in training", title="The temperature, on a seed that is not judged")
    by_steps.set(xlabel="training steps", xticks=settings.steps, title=f"At the scale {rows[0]['scale']:g}")
    trained = select(rows, steps=settings.steps[-1])
    for family, style in ((SIGNS, "oC0"), (POLYTOPES, "sC2")):
        keys, errors = (column(trained, f"{name} of {family}").ravel() for name in ("keys_attended", "error"))
        by_keys.plot(keys, errors, style, alpha=0.6, label=family)
    by_keys.set(xlabel="share of the keys attended", title=f"{settings.tables[-1]} tables: each size and seed")
    for axes in panels:
        axes.axhline(PAPER_ERROR, color="0.4", linestyle=":", label="the paper")
        axes.set(ylabel="error", ylim=(-0.02, 1.02))
        axes.legend(fontsize=8)


LAPTOP = Settings(
    length=100,
    width=32,
    scales=[1.5, 2, 3, 5],
    tables=[32, 96],
    hashes=[2, 3, 4, 6, 8],
    polytopes=[[1, 4], [1, 8], [1, 16], [1, 32]],
    steps=[3000, 12_000],
    learning_rate=0.01,
    examples=256,
    seeds=6,
)
SMOKE = Settings(
    8, 8, [2], tables=[1], hashes=[1], polytopes=[[1, 2]], steps=[2], learning_rate=0.01, examples=4, seeds=1
)
PAPER = dataclasses.replace(
    LAPTOP, width=128, tables=[4, 8, 16, 32, 64, 96], steps=[40_000, PAPER_STEPS], learning_rate=1e-3, examples=1024
)

EXPERIMENT = Experiment(
    name="anna-induction",
    claim="A two-layer model trained with softmax has an error of about 0.1 on 1-hop induction when ANNA, at its best "
    "size, replaces softmax.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="Attention is causal, and the hashes are signs; the paper's may be cross-polytopes, which are compared. "
    "The strings have the paper's 100 tokens. At laptop scale training takes 12,000 steps and not 400,000, so the "
    "claims are extensions. The error under ANNA is judged only if the error under softmax meets the bound.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("14 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
