"""Train one softmax layer on Match2 with unit-length queries and keys, then replace softmax by ANNA.

This is the paper's method. The error is measured for each number of tables and hashes, without further training.
Cross-polytope hashes are scored beside the signs, one to a table; with one axis they would be signs.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

from attnlab import tasks, training
from attnlab.attention import Softmax
from attnlab.experiments.anna.helpers.anna_sizes import score_kernel, score_sizes
from attnlab.experiments.anna.helpers.cross_polytope import CrossPolytope
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, heat_map, median

TASK = tasks.Match2(length=32, modulus=37)
MAX_ERROR = 0.002
SCALE = 0.1  # of the cosines in training
POLYTOPES = " of cross-polytopes"  # the end of their columns' names


@dataclasses.dataclass(frozen=True)
class Settings:
    tables: list[int]  # numbers of hash tables; the claims need 1 and 8
    hashes: list[int]  # numbers of hashes per table; the claims need 1
    axes: list[int]  # of the cross-polytopes, which have each number of tables
    mlp_width: int  # hidden units of the MLP
    training: dict[str, Any]  # arguments of `training.train`
    examples: int  # strings in each evaluation
    seeds: int  # models to train


def train_and_score(run: Run[Settings], seed: int) -> Row:
    settings = run.settings
    config = {"width": 64, "layers": 1, "heads": 1, "mlp_width": settings.mlp_width, "positions": None}
    (model,) = training.train_seeds(
        TASK, [seed], config | {"attention": Softmax(SCALE, cosine=True)}, **settings.training
    )
    sizes = itertools.product(settings.tables, settings.hashes)
    kernels = [CrossPolytope(tables, 1, axes, run.seed) for tables in settings.tables for axes in settings.axes]
    polytopes = [
        dataclasses.asdict(kernel) | score_kernel(model.with_attention(kernel), TASK, settings.examples, seed)
        for kernel in kernels
    ]
    return {
        "softmax_error": training.evaluate(model, TASK, settings.examples, seed).error,
        **score_sizes(model, TASK, sizes, settings.examples, data_seed=seed, hash_seed=run.seed),
        **{f"{name}{POLYTOPES}": column(polytopes, name) for name in ("tables", "axes", "error", "keys_attended")},
    }


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(train_and_score, grid(seed=run.seeds(run.settings.seeds)), parallel=True)


def by_size(settings: Settings, rows: list[Row], name: str) -> np.ndarray:
    """Return a score of the signs, which is (seeds, tables, hashes)."""
    return column(rows, name).reshape(len(rows), len(settings.tables), -1)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings, source = run.settings, "the paper reports an error of 0; the allowance is chosen here"
    errors = by_size(settings, rows, "error")[:, :, settings.hashes.index(1)]
    statement = "Median error after softmax is replaced by ANNA with 8 tables of 1 hash"
    run.claim(statement, median(errors[:, settings.tables.index(8)]), "<=", MAX_ERROR, "paper", source=source)
    statement = "Median error after softmax is replaced by ANNA with only 1 table of 1 hash"
    run.claim(statement, median(errors[:, settings.tables.index(1)]), ">", MAX_ERROR, "control", source=source)

    # A seed at which no size is accurate enough counts as attending to all keys.
    signs, polytopes = (
        np.where(column(rows, f"error{family}") <= MAX_ERROR, column(rows, f"keys_attended{family}"), 1).min(1)
        for family in ("", POLYTOPES)
    )
    run.claim(
        f"Median share of the keys attended, at each seed's sparsest size with an error of at most {MAX_ERROR:g}",
        median(signs),
        "<",
        0.5,
        "extension",
        source="chosen here, as skipping most keys",
        known=f"the softmax that ANNA imitates is nearly flat: at the scale {SCALE}, its weights differ by "
        f"at most {np.expm1(2 * SCALE):.0%}. "
        f"Cross-polytopes skip most keys at that error in {(polytopes < 0.5).sum()} of {len(rows)} seeds",
    )


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings, baseline = run.settings, rows[0]["baseline"][0]
    error_axes, keys_axes = run.figure(2, 1.45)
    errors = by_size(settings, rows, "error").T
    labels = [[f"{np.median(seeds):.4f}\n{seeds.min():.3f}-{seeds.max():.3f}" for seeds in row] for row in errors]
    heat_map(error_axes, np.minimum(np.median(errors, -1) / baseline, 1), settings.tables, settings.hashes, labels)
    note = f"paper: 0 with 8 or more tables; trivial guess: {baseline:.2f}"
    error_axes.set_title(f"Error: median and range of {len(rows)} seeds\n({note})")
    heat_map(keys_axes, by_size(settings, rows, "keys_attended").mean(0).T, settings.tables, settings.hashes, "{:.0%}")
    keys_axes.set_title("Share of the keys that a query attends to")
    for axes in (error_axes, keys_axes):
        axes.set(xlabel="tables", ylabel="hashes per table")

    (axes,) = run.figure(name="hashes")
    for family, label, style in (("", "signs", "oC0"), (POLYTOPES, "cross-polytopes", "sC2")):
        keys, errors = (np.median(column(rows, f"{name}{family}"), 0) for name in ("keys_attended", "error"))
        axes.plot(keys, errors, style, alpha=0.7, label=label)
    axes.axhline(MAX_ERROR, color="0.4", linestyle=":", label="allowance")
    axes.set_yscale("symlog", linthresh=1e-4)
    axes.set(xlabel="share of the keys attended", ylabel="error", ylim=(0, 1), title="The median seed at each size")
    axes.legend()


LAPTOP = Settings(
    tables=[1, 2, 4, 8, 16],
    hashes=[1, 2, 4],
    axes=[2, 4, 16],
    mlp_width=128,
    training={"steps": 6000, "learning_rate": 0.01},
    examples=1024,
    seeds=6,
)
SMOKE = dataclasses.replace(LAPTOP, tables=[1, 8], hashes=[1], axes=[2], training={"steps": 5}, examples=16, seeds=1)
PAPER = dataclasses.replace(LAPTOP, mlp_width=256, training={"steps": 20_000, "learning_rate": 0.01})

EXPERIMENT = Experiment(
    name="anna-match2",
    claim="A one-layer model trained with softmax still solves Match2 when ANNA with 8 tables of 1 hash replaces it.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="At laptop scale the model trains for 6,000 steps; the paper uses 20,000.",
    scales={
        "smoke": Scale("15 s", SMOKE, judged=False),
        "laptop": Scale("3 min", LAPTOP),
        "paper": Scale("9 min", PAPER),
    },
    run=Stages(measure, judge, draw),
)
