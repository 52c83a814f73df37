"""Train transformers of several depths on k-hop, and see how many hops each depth solves."""

import dataclasses
import functools
from typing import Any

import numpy as np

from attnlab import tasks, training
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, heat_map, median, plots

SOLVED = 0.05  # an error below this counts as solving a number of hops
# The errors in the paper's table, by depth and then by hops.
PAPER_ERRORS = {
    2: {1: 0.010, 2: 0.140, 4: 0.423, 8: 0.658, 16: 0.737},
    3: {1: 0.003, 2: 0.008, 4: 0.150, 8: 0.456, 16: 0.706},
    4: {1: 0.001, 2: 0.003, 4: 0.015, 8: 0.216, 16: 0.612},
    5: {1: 0.001, 2: 0.001, 4: 0.003, 8: 0.037, 16: 0.414},
    6: {1: 0.000, 2: 0.000, 4: 0.002, 8: 0.006, 16: 0.062},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    depths: list[int]  # consecutive numbers of layers, which must include 2
    task: dict[str, Any]  # arguments of `tasks.KHop`
    model: dict[str, Any]  # fields of `Config`
    training: dict[str, Any]  # arguments of `training.train`
    examples: int  # strings in each evaluation
    as_paper: bool  # whether this is the paper's setting, so that its table applies
    seeds: int = 6  # models to train at each depth
    # Depths 1 and 2 also train on one hop over this many letters, where a hop goes far back. Zero leaves that out.
    many_letters: int = 0


@dataclasses.dataclass(frozen=True)
class Measurements:
    errors: dict[int, np.ndarray]  # by depth, (seeds, hops), from one hop upwards
    baseline: list[float]  # the error of the best trivial guess for each number of hops
    far_errors: dict[int, np.ndarray]  # by depth, for each seed, on one hop over many letters


def train_and_score(run: Run[Settings], depth: int, far: bool) -> Row:
    settings, seeds = run.settings, run.seeds(run.settings.seeds)
    task, options = tasks.KHop(**settings.task), settings.training
    if far:
        task = dataclasses.replace(task, letters=settings.many_letters, min_hops=1, max_hops=1)
        options = options | {"steps": max(options["steps"] // 2, 1)}
    models = training.train_seeds(task, seeds, settings.model | {"layers": depth}, **options)
    hops, scores = range(1, task.max_hops + 1), []
    for seed, model in zip(seeds, models, strict=True):
        by_hops = training.evaluate(model, task, settings.examples, seed).groups
        scores += [by_hops[k] for k in hops]
    return {
        "seed": np.repeat(seeds, len(hops)),
        "hops": list(hops) * len(seeds),
        "error": [score.error for score in scores],
        "error_all": [score.error_all for score in scores],
        "baseline": [score.baseline for score in scores],
        "paper_error": [PAPER_ERRORS[depth].get(k) if settings.as_paper and not far else None for k in hops]
        * len(seeds),
    }


def measure(run: Run[Settings]) -> Measurements:
    depths, seeds = run.settings.depths, run.settings.seeds
    far_depths = [2, 1] if run.settings.many_letters else []
    cells = [{"depth": depth, "far": False} for depth in depths[::-1]]  # slowest first
    rows = run.sweep(train_and_score, cells + [{"depth": depth, "far": True} for depth in far_depths], parallel=True)
    return Measurements(
        errors={depth: column(rows, "error", depth=depth, far=False).reshape(seeds, -1) for depth in depths},
        baseline=np.reshape(rows[0]["baseline"], (seeds, -1)).mean(0).tolist(),
        far_errors={depth: column(rows, "error", depth=depth, far=True).ravel() for depth in far_depths},
    )


def hops_solved(errors: np.ndarray) -> int:
    """Return the largest k such that the errors for 1 to k hops are all below `SOLVED`."""
    return int(np.cumprod(errors < SOLVED).sum())


def judge(run: Run[Settings], measured: Measurements) -> None:
    claim = functools.partial(run.claim, source="chosen here, as solving the task")

    def errors_with(layers_beyond_log: int) -> np.ndarray:
        """Return (depths, seeds) errors, each on the k for which the depth is log2 k + `layers_beyond_log`."""
        hops = {depth: 2 ** (depth - layers_beyond_log) for depth in measured.errors}
        return np.array([measured.errors[d][:, k - 1] for d, k in hops.items() if 1 <= k <= len(measured.baseline)])

    statement = "Median error with log2 k + 2 layers, at the depth where it is highest"
    claim(statement, median(errors_with(2).max(0)), "<", SOLVED, "paper" if run.settings.as_paper else "extension")
    if (too_few := errors_with(0)).size:
        statement = "Median error with log2 k layers, at the depth where it is lowest"
        claim(statement, median(too_few.min(0)), ">=", SOLVED, "control")
    if run.settings.as_paper:
        excess = [
            ours[:, k - 1] - theirs for d, ours in measured.errors.items() for k, theirs in PAPER_ERRORS[d].items()
        ]
        statement = "Median of the largest amount by which an error exceeds its entry in the paper's table"
        source = "chosen here, as the error that counts as solving the task"
        claim(statement, median(np.max(excess, 0)), "<", SOLVED, "paper", source=source)
    if measured.far_errors:
        task = f"1-hop over {run.settings.many_letters} letters"
        claim(f"Median error at depth 2 on {task}", median(measured.far_errors[2]), "<", SOLVED, "extension")
        source = "chosen here, as ten times the error that counts as solving the task"
        claim(f"Median error at depth 1 on {task}", median(measured.far_errors[1]), ">=", 0.5, "control", source=source)


def draw_beside_paper(run: Run[Settings], measured: Measurements) -> None:
    depths, hops = run.settings.depths, list(PAPER_ERRORS[2])
    tables = {
        f"Median error of {run.settings.seeds} seeds": [
            np.median(measured.errors[depth], 0)[np.subtract(hops, 1)] for depth in depths
        ],
        "The paper's error": [np.array(list(PAPER_ERRORS[depth].values())) for depth in depths],
    }
    for axes, (title, errors) in zip(run.figure(2, name="beside-paper"), tables.items(), strict=True):
        heat_map(axes, errors, hops, depths, "{:.3f}")
        axes.set(xlabel="hops k", ylabel="layers", title=title)


def draw(run: Run[Settings], measured: Measurements) -> None:
    settings = run.settings
    hops = np.arange(1, len(measured.baseline) + 1)
    table, curves = run.figure(2, 1.3 if len(hops) < 9 else 2.2)
    medians = [np.median(errors, 0) for errors in measured.errors.values()]
    heat_map(table, medians, hops, settings.depths, "{:.2f}" if settings.as_paper else "{:.3f}")
    # The heat map's coordinates count from its first column and row.
    k = np.linspace(0.5, hops[-1] + 0.5, 100)
    table.plot(k - 1, np.log2(k) + 2 - settings.depths[0], "--", color="C1", marker="", label="log2 k + 2 layers")
    table.set(xlabel="hops k", ylabel="layers", title=f"Median error of {settings.seeds} seeds")
    table.legend(loc="upper left")

    for depth, errors in measured.errors.items():
        plots.median_and_range(curves, hops, errors.T, "1 layer" if depth == 1 else f"{depth} layers")
    for depth, errors in measured.far_errors.items():
        label = f"depth {depth}, {settings.many_letters} letters: each seed"
        curves.plot(np.full(len(errors), 0.9), errors, "x" if depth == 1 else "+", color="k", label=label)
    curves.plot(hops, measured.baseline, ":", color="0.4", marker="", label="best trivial guess")
    curves.axhline(SOLVED, linestyle="--", color="0.4", linewidth=1, label="threshold for solved")
    curves.set(xlabel="hops k", xticks=hops, ylabel="error at positions with an answer")
    solved = ", ".join(str(hops_solved(errors)) for errors in medians)
    curves.set_title(f"Median and range of the seeds\nHops solved at each depth: {solved}")
    plots.legend_on_right(curves)
    if settings.as_paper:
        draw_beside_paper(run, measured)


LAPTOP = Settings(
    depths=[1, 2, 3],
    task={"length": 24, "min_hops": 1, "max_hops": 4},
    model={"width": 48, "heads": 4, "mlp_width": 96},
    training={"steps": 6000, "learning_rate": 5e-3, "weight_decay": 0.1},
    examples=4096,
    as_paper=False,
    many_letters=16,
)
SMOKE = dataclasses.replace(LAPTOP, depths=[2], training={"steps": 5}, examples=64, seeds=2, many_letters=0)
PAPER = dataclasses.replace(
    LAPTOP,
    depths=list(PAPER_ERRORS),
    task={"length": 100, "max_hops": 16},
    model={"width": 128, "heads": 4, "activation": "gelu_tanh"},
    training={"steps": 100_000, "learning_rate": 1e-4, "schedule": "constant", "warmup": 0},
    as_paper=True,
    many_letters=0,
)

EXPERIMENT = Experiment(
    name="khop-depth",
    claim="A trained transformer solves k hops with log2 k + 2 layers, and one layer does not solve one hop.",
    paper="Sanford, Hsu and Telgarsky, Transformers, parallel computation, and logarithmic depth (2402.09268)",
    differs="There is no dropout; the paper's table has dropout on even in evaluation. At laptop scale the strings "
    "have 24 tokens, and the models manage with a layer fewer than the bound, as they do on 100. That scale stops at 3 "
    "layers and 4 hops, which cannot tell logarithmic depth from linear; the paper's scale goes to 16 hops. Over the "
    "paper's 4 letters a hop is short, so one layer gets most 1-hop answers right. Depths 1 and 2 are therefore also "
    "trained on one hop over 16 letters, for half the steps.",
    scales={
        "smoke": Scale("30 s", SMOKE, judged=False),
        "laptop": Scale("6 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
