"""Step-calibrate a transformer once, and score its decisions under losses and on groups that it was not fitted to."""

import dataclasses
from typing import Any

import numpy as np

from attnlab import groups
from attnlab.experiments.beyond_transformers.helpers import khop_tables
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, median, plots

STARTS = ["generalist", "1-hop specialist"]  # the first two models of the table
RAW, PLAIN, STEP = "uncalibrated", "calibrated without groups", "step-calibrated"
COSTS = [0.1, 0.25, 0.5, 0.75, 0.9]  # of a false positive; a false negative costs the rest of 1
NEAR, NEAR_SOURCE = 0.02, "chosen here to mean nearly as good, for losses between 0 and 1"


@dataclasses.dataclass(frozen=True)
class Settings:
    tables: dict[str, Any]  # arguments of `khop_tables.tabulate`
    examples: list[int]  # the calibration's sample sizes; the points after the largest are for testing
    seeds: int


def losses(chances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return eight losses at each point, each for the decision that would be best if `chances` were true."""
    costs, on_label = np.array(COSTS)[:, None], np.where(labels, chances, 1 - chances)
    decisions = np.where(chances > costs, costs * ~labels, (1 - costs) * labels) / np.maximum(costs, 1 - costs)
    spherical = 1 - on_label / np.hypot(chances, 1 - chances)
    logarithmic = np.log(np.clip(on_label, 0.01, 0.99)) / np.log(0.01)
    return np.vstack([decisions, (1 - on_label) ** 2, spherical, logarithmic])


def calibrate_and_score(answers: khop_tables.Answers, sizes: list[int]) -> dict[str, list[float]]:
    """Return each score of each starting model, for the methods `RAW` and `PLAIN`, and then `STEP` at every size."""
    hypotheses, labels = np.minimum(answers.chances[:, :, :2].sum(2), 1), answers.labels < 2
    fitted = np.stack([*answers.hop_groups().values(), answers.late, ~answers.late])
    intersections = [hops & place for hops in fitted[: khop_tables.MAX_HOPS] for place in fitted[-2:]]
    unseen = np.stack([*(answers.letters == letter for letter in np.unique(answers.letters)), *intersections])
    test, sample = slice(sizes[-1], None), np.arange(sizes[-1])

    def mean_losses(chances: np.ndarray, membership: np.ndarray) -> np.ndarray:
        return groups.means(losses(chances[test], labels[test]), membership[:, test])

    scores = {}
    for name, start in zip(STARTS, hypotheses, strict=False):
        plain = groups.step_calibrate(start, start[None], np.ones((1, len(start))), sample, labels[sample])
        stepped = [groups.step_calibrate(start, hypotheses, fitted, sample[:n], labels[:n]) for n in sizes]
        predictors = [start, plain, *stepped]
        for kind, membership in (("fitted", fitted), ("unseen", unseen)):
            best = np.min([mean_losses(hypothesis, membership) for hypothesis in hypotheses], 0)
            scores[f"{name}: {kind}"] = [(mean_losses(each, membership) - best).max() for each in predictors]
        tables = (hypotheses[:, test], fitted[:, test], labels[test])
        scores[f"{name}: step error"] = [groups.step_error(each[test], *tables) for each in predictors]
    return scores


def train_and_calibrate(run: Run[Settings]) -> Row:
    sizes, seeds = run.settings.examples, run.seeds(run.settings.seeds)
    tables = khop_tables.tabulate([khop_tables.GENERALIST, *khop_tables.SPECIALISTS], seeds, **run.settings.tables)
    scores = [calibrate_and_score(answers, sizes) for answers in tables]
    return {
        "seed": np.repeat(seeds, 2 + len(sizes)),
        "method": [RAW, PLAIN, *[STEP] * len(sizes)] * len(seeds),
        "examples": [0, sizes[-1], *sizes] * len(seeds),
        **{name: column(scores, name).ravel() for name in scores[0]},
    }


def measure(run: Run[Settings]) -> dict[str, np.ndarray]:
    """Return a (methods, seeds) array for each score, with the methods in the order of `calibrate_and_score`."""
    (row,) = run.sweep(train_and_calibrate, [{}])
    return {name: np.reshape(values, (run.settings.seeds, -1)).T for name, values in row.items() if ":" in name}


def judge(run: Run[Settings], scores: dict[str, np.ndarray]) -> None:
    regret = "median regret under the worst of 8 losses, on the worst"
    for kind, origin in (("fitted", "paper"), ("unseen", "extension")):
        worse = np.max([scores[f"{start}: {kind}"][-1] for start in STARTS], 0)
        statement = f"The worse of two step-calibrated models: {regret} {kind} group"
        run.claim(statement, median(worse), "<", NEAR, origin, source=NEAR_SOURCE)
    for method, values in zip((RAW, PLAIN), scores[f"{STARTS[1]}: fitted"], strict=False):
        statement = f"The {STARTS[1]}, {method}: {regret} fitted group"
        run.claim(statement, median(values), ">", NEAR, "control", source=NEAR_SOURCE)
    exponents = -np.polyfit(np.log(run.settings.examples), np.log(scores[f"{STARTS[1]}: step error"][2:]), 1)[0]
    statement = f"Median exponent with which the {STARTS[1]}'s held-out step error falls with the examples"
    source = "the paper's 1 / eps^3 examples for a deterministic predictor"
    run.claim(statement, median(exponents), ">=", 1 / 3, "extension", source=source)


def draw(run: Run[Settings], scores: dict[str, np.ndarray]) -> None:
    sizes, seeds = run.settings.examples, run.settings.seeds
    *regret_panels, error_axes = run.figure(3)
    for axes, start, colour in zip(regret_panels, STARTS, ("C2", "C3"), strict=True):
        for shift, kind in ((-0.12, "fitted"), (0.12, "unseen")):
            places = np.arange(3)[:, None] + shift + np.linspace(-0.06, 0.06, seeds)
            values = scores[f"{start}: {kind}"][[0, 1, -1]]
            axes.plot(places.ravel(), values.ravel(), linestyle="", alpha=0.7, label=f"{kind} groups")
        axes.axhline(NEAR, color="0.4", linestyle=":", label="bound")
        axes.set_yscale("symlog", linthresh=0.001, linscale=0.4)
        axes.set_xticks(range(3), [RAW, PLAIN.replace(" without", "\nwithout"), STEP])
        axes.set(ylabel="regret: worst loss and group", ylim=(min(0, 2 * axes.dataLim.y0), 1))
        axes.set_title(f"The {start} against the best of 4 models\n(one dot for each seed)")
        plots.median_and_range(error_axes, sizes, scores[f"{start}: step error"][2:], start, color=colour)
    guide = 0.08 * (sizes[0] / np.array(sizes)) ** (1 / 3)
    error_axes.plot(sizes, guide, "--", color="0.4", marker="", label="slope of n^(-1/3)")
    error_axes.set(xscale="log", yscale="log", xlabel="calibration examples n", ylabel="held-out step error")
    error_axes.set_title(f"Step error after calibration\n(median and range of {seeds} seeds)")
    plots.label_x_ticks(error_axes, sizes)
    for axes in (*regret_panels, error_axes):
        plots.legend_below(axes, columns=3, gap=0.16)


LAPTOP = Settings(tables=khop_tables.LAPTOP, examples=[256, 1024, 4096, 16_384], seeds=12)
SMOKE = Settings(tables=khop_tables.SMOKE, examples=[128, 256], seeds=1)
PAPER = Settings(tables=khop_tables.PAPER, examples=[1024, 4096, 16_384, 65_536], seeds=12)

EXPERIMENT = Experiment(
    name="panprediction",
    claim="A transformer that is step-calibrated once, without any loss, gives decisions that nearly match the best of "
    "several models under each of eight losses and on each group.",
    paper="Balakrishnan, Haghtalab, Hsu, Lee and Zhao, Panprediction (2510.27638)",
    differs="Only the paper's abstract and first paragraph were read. The calibrator is this project's: it is "
    "deterministic, and corrects the most biased step in each round. The randomised predictor and its 1 / eps^2 rate "
    "are not tested. The label says whether a k-hop answer is one of the first two letters. The hypotheses are a "
    "generalist and three specialists, all trained briefly, and the calibrated predictor reads their scores. The "
    "fitted groups are ranges of hops and of positions. The unseen ones, for which the paper promises nothing, are "
    "their intersections and the current letter. Several examples come from each string.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("1 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
