"""Predict what a treated unit would have done: with weights on other units, a state-space model, and a transformer.

The error is the root mean square distance from the unit's noise-free path after the treatment, or on real
data from what was observed.
"""

import dataclasses
from typing import Any

import numpy as np

from attnlab import training
from attnlab.experiments.beyond_transformers.helpers import (
    counterfactuals,
    proposition_99,
    simulated_panels,
    state_space,
)
from attnlab.experiments.beyond_transformers.helpers.simulated_panels import LARGE, SMALL, Sample, Shape
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, select

# The sizes of the shocks and of the noise, and whether the state carries over from one period to the next.
STRONG, WEAK, NO_TREND = "strong trend, heavy noise", "weak trend, heavy noise", "no trend, heavy noise"
REGIMES = {
    STRONG: (SMALL, LARGE, True),
    WEAK: (LARGE, LARGE, True),
    NO_TREND: (LARGE, LARGE, False),
    "strong trend, light noise": (SMALL, SMALL, True),
    "weak trend, light noise": (LARGE, SMALL, True),
}
REAL, SMALL_PANELS = "Proposition 99", "small panels"
EXACT, INFLATED = "time-aware, exact EM", "time-aware, the authors' EM"
ORDINARY, ROBUST, TUNED, MEAN = "ordinary", "robust, ridge 0.1", "robust, best ridge", "mean of the donors"
TRANSFORMER, NO_HISTORY, ORACLE = "transformer", "transformer, history hidden", "smoother, true parameters"
SHUFFLED = ", time shuffled"
PAPER_RIDGE, RIDGES = 0.1, (0.01, 0.1, 1, 3, 10, 30, 100, 300, 1000)
REAL_RANK, SLSQP = 2, "ordinary, the authors' solver"
UNSOLVED = "the authors' solver for the ordinary weights often stops at its start, and against it their claim holds"
KNOWN = {
    (EXACT, ORDINARY): "exact EM does worse than the inflated variances of the authors' code",
    (INFLATED, TUNED): "robust synthetic control gains much from a larger ridge than the 0.1 of the authors' script",
    (INFLATED, MEAN): "in this regime the units differ less than the noise, so fitting the treated unit does not pay",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    shape: dict[str, Any]  # fields of `Shape`, for the paper's panels
    panels: int  # in each regime
    iterations: int  # of EM, in the two regimes of the paper's claims and on the real data
    other_iterations: int  # of EM elsewhere
    small_shape: dict[str, Any]  # fields of `Shape`, for the transformer's panels
    small_noise: float  # the standard deviation of their noise
    training_panels: int
    test_panels: int
    model: dict[str, Any]  # fields of `Config`
    training: dict[str, Any]  # arguments of `training.train`
    seeds: int  # of the transformer, and of EM on the real data


def score_methods(sample: Sample, start: state_space.StateSpace, iterations: int) -> dict[str, np.ndarray]:
    """Return each method's error on each panel. The best ridge is chosen in hindsight, which favours that baseline."""
    history, donors, rank = sample.history, sample.donors, start.transition.shape[1]
    by_ridge = {ridge: sample.errors(counterfactuals.robust(history, donors, rank, ridge)) for ridge in RIDGES}
    return {
        EXACT: sample.errors(counterfactuals.time_aware(history, donors, start, iterations)),
        INFLATED: sample.errors(counterfactuals.time_aware(history, donors, start, iterations, inflate=True)),
        ORDINARY: sample.errors(counterfactuals.ordinary(history, donors)),
        ROBUST: by_ridge[PAPER_RIDGE],
        TUNED: min(by_ridge.values(), key=lambda errors: float(np.median(errors))),
        MEAN: sample.errors(donors[:, history.shape[1] :].mean(2)),
    }


def compare_on_paper_panels(run: Run[Settings], regime: str) -> Row:
    settings, shape, rng = run.settings, Shape(**run.settings.shape), run.rng(regime)
    sample = simulated_panels.paper_panels(rng, settings.panels, shape, *REGIMES[regime])
    start = state_space.random_model(rng, settings.panels, shape.units, shape.rank)
    iterations = settings.iterations if regime in (STRONG, WEAK) else settings.other_iterations
    shuffled = sample.shuffled(rng)
    predictions = counterfactuals.time_aware(shuffled.history, shuffled.donors, start, iterations, inflate=True)
    errors = score_methods(sample, start, iterations) | {INFLATED + SHUFFLED: shuffled.errors(predictions)}
    return {"seed": range(settings.panels)} | errors


def compare_on_real_data(run: Run[Settings], regime: str) -> Row:
    """Return each method's median error over all placebo states, for each seed of EM's start."""
    sample, seeds = proposition_99.placebos(), run.seeds(run.settings.seeds)
    starts = [proposition_99.start(run.rng(regime, seed), len(sample.history), REAL_RANK) for seed in seeds]
    unsolved = sample.errors(counterfactuals.ordinary(sample.history, sample.donors, counterfactuals.slsqp_weights))
    scores = [score_methods(sample, start, run.settings.iterations) | {SLSQP: unsolved} for start in starts]
    return {"seed": seeds} | {name: np.median(column(scores, name), 1) for name in scores[0]}


def compare_in_context(run: Run[Settings], regime: str) -> Row:
    """Train transformers on small panels, and return each method's mean error on new ones, for each seed."""
    settings, shape, rng = run.settings, Shape(**run.settings.small_shape), run.rng(regime)
    seeds = run.seeds(settings.seeds)
    train_set = simulated_panels.rotating_panels(rng, settings.training_panels, shape, settings.small_noise)[0]
    rows = []
    for model in training.train_seeds(train_set.dataset(), seeds, settings.model, **settings.training):
        sample, true_model = simulated_panels.rotating_panels(rng, settings.test_panels, shape, settings.small_noise)
        start = state_space.random_model(rng, settings.test_panels, shape.units, shape.rank)
        errors = score_methods(sample, start, settings.other_iterations)
        errors[ORACLE] = sample.errors(counterfactuals.smoothed(sample.history, sample.donors, true_model))
        hidden = dataclasses.replace(sample, history=sample.donors[:, : shape.before].mean(2))
        views = {TRANSFORMER: sample, TRANSFORMER + SHUFFLED: sample.shuffled(rng), NO_HISTORY: hidden}
        for name, shown in views.items():
            errors[name] = shown.errors(np.asarray(model(shown.dataset().batch.tokens))[:, shape.before :, 0])
        rows.append({name: float(values.mean()) for name, values in errors.items()})
    return {"seed": seeds} | {name: column(rows, name) for name in rows[0]}


def compare(run: Run[Settings], regime: str) -> Row:
    method = {REAL: compare_on_real_data, SMALL_PANELS: compare_in_context}.get(regime, compare_on_paper_panels)
    return method(run, regime)


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(compare, grid(regime=[*REGIMES, REAL, SMALL_PANELS]), parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    def claim(regime: str, method: str, rivals: list[str], relation: str, origin: str, bound: float = 1) -> None:
        (row,) = select(rows, regime=regime)
        rival = min(rivals, key=lambda name: float(np.median(row[name])))
        named = f"({rival})" if len(rivals) == 1 else f"the best of ({'; '.join(rivals)})"
        statement = f"{regime.capitalize()}: median ratio of the errors of ({method}) and {named}"
        source = "equal errors" if bound == 1 else "chosen here, as a fifth of the rise of 48.5% in the paper"
        ratio = median(np.divide(row[method], row[rival]))
        known = UNSOLVED if (regime, rival) == (REAL, ORDINARY) else KNOWN.get((method, rival))
        run.claim(statement, ratio, relation, bound, origin, source=source, known=known)

    for regime in (STRONG, WEAK, REAL):
        claim(regime, INFLATED, [ORDINARY, ROBUST], "<", "paper")
    claim(REAL, INFLATED, [SLSQP, ROBUST], "<", "paper")
    claim(WEAK, INFLATED + SHUFFLED, [INFLATED], ">", "paper")
    claim(NO_TREND, INFLATED + SHUFFLED, [INFLATED], "<", "control", bound=1.1)
    for method, rival in KNOWN:
        claim(STRONG, method, [rival], "<", "extension")
    claim(SMALL_PANELS, TRANSFORMER, [INFLATED, ORDINARY, TUNED, MEAN], "<", "extension")
    claim(SMALL_PANELS, NO_HISTORY, [TRANSFORMER], ">", "control")


def draw(run: Run[Settings], rows: list[Row]) -> None:
    panels = [*run.figure(3, 1.1), *run.figure(2, 1.4, name="light-noise")]
    panels += [*run.figure(1, 2.2, name="proposition-99"), *run.figure(1, 2.2, name="transformer")]
    dots_stand_for = {
        REAL: "each seed's median over the 38 states",
        SMALL_PANELS: "each seed's mean over its test panels",
    }
    for axes, row in zip(panels, rows, strict=True):
        methods = sorted((name for name in row if name not in ("regime", "seed")), reverse=True)
        for height, name in enumerate(methods):
            estimate = median(row[name])
            (dots,) = axes.plot(row[name], [height + 0.2] * len(row[name]), ".", color="C0", alpha=0.4, linestyle="")
            (middle,) = axes.plot(estimate.value, height, "d", color="black", markersize=4)
            axes.plot(estimate.interval or (), [height] * len(estimate.interval or ()), "|-", color="black")
        is_first = axes is axes.figure.axes[0]
        axes.set_yticks(range(len(methods)), methods if is_first else [""] * len(methods))
        axes.set(xlabel="error of the counterfactual (RMSE)", title=row["regime"].capitalize())
        axes.set_xlim(left=0)
        if is_first:
            each = dots_stand_for.get(row["regime"], "each panel")
            axes.figure.legend(
                [dots, middle], [each, "median and its 95% interval"], loc="outside lower center", ncols=2
            )
    run.latex_table(rows, [EXACT, INFLATED, ORDINARY, ROBUST, TUNED, MEAN], by="regime")


LAPTOP = Settings(
    shape={"units": 50, "periods": 100, "before": 50, "rank": 5},
    panels=200,
    iterations=1000,
    other_iterations=100,
    small_shape={"units": 6, "periods": 20, "before": 12, "rank": 2},
    small_noise=0.5,
    training_panels=30_000,
    test_panels=300,
    model={"width": 32, "layers": 2, "heads": 4, "mlp_width": 64},
    training={"steps": 1500, "batch_size": 32, "learning_rate": 0.005},
    seeds=6,
)
SMOKE = dataclasses.replace(
    LAPTOP, panels=2, iterations=2, other_iterations=2, training_panels=8, test_panels=4, training={"steps": 2}, seeds=1
)
PAPER = dataclasses.replace(
    LAPTOP,
    other_iterations=1000,
    training_panels=1_000_000,
    model={"width": 128, "layers": 4, "heads": 4},
    training={"steps": 50_000, "batch_size": 128, "learning_rate": 0.001},
)

EXPERIMENT = Experiment(
    name="synthetic-control",
    claim="On trends under heavy noise, and on the states of Proposition 99, a state-space model predicts a treated "
    "unit better than ordinary and robust synthetic control. On a weak trend, shuffling time raises its error.",
    paper="Rho et al., Time-aware synthetic control (2601.03099)",
    differs="The panels, the 1,000 steps of EM and the baselines' intercepts follow the authors' code: 50 units, 100 "
    "periods and rank 5, where a strong trend means small shocks. That code passes each standard deviation through "
    "softplus after each step of EM. The paper's claims are judged with these inflated variances, and exact EM is an "
    "addition, as are the best ridge, the mean of the donors and the transformer. The paper's Bayesian baseline is "
    "left out. Proposition 99 has the data of Abadie, Diamond and Hainmueller (2010) and rank 2; its errors are "
    "medians over all 38 placebo states, so its interval covers only EM's random start. The transformer has panels of "
    "6 units and 20 periods, and unlike its rivals it is trained on many of them, with noise-free targets. To hide "
    "the treated unit's history, the donors' mean takes its place.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("5 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
