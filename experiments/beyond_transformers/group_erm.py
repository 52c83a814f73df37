"""Measure the rates and the cost of multi-group learners, and combine transformers that each know one hop count."""

import dataclasses
import time
from typing import Any, NamedTuple

import numpy as np

from attnlab import groups
from attnlab.experiments.beyond_transformers.helpers import group_tables, khop_tables
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

ERM, IMPROPER, PER_GROUP, SINGLE = "group-realizable ERM", "improper learner", "each group's own ERM", "one hypothesis"
CURVES = [(ERM, False), (IMPROPER, False), (PER_GROUP, True), (IMPROPER, True), (SINGLE, False)]  # True means noisy
MIDWAY = "chosen here, as half the gap between the exponents 1/2 and 1"
CUBIC = "the improper learner takes examples x groups x cells steps, which is cubic here"


@dataclasses.dataclass(frozen=True)
class Settings:
    examples: list[int]  # the sample sizes for the rates
    cell: int  # points in each seventh of the line
    margins: list[float]  # a noisy label is right with the chance (1 + margin) / 2; the hardest margin counts
    repeats: int  # samples that each seed averages for an ERM, whose error varies far more than the improper learner's
    bits: list[int]  # the sizes of the parity problems
    examples_per_equation: int
    seeds: int
    specialists: dict[str, Any]  # arguments of `khop_tables.tabulate`
    trained_seeds: int


class Measurements(NamedTuple):
    rates: list[Row]
    costs: list[Row]
    specialists: Row


def worst_regret(rng: np.random.Generator, learner: str, n: int, margin: float, cell: int) -> float:
    predictions, membership, truth = group_tables.sliding_windows(rng, cell)
    sample = rng.integers(len(truth), size=n)
    labels = truth[sample] ^ (rng.random(n) < (1 - margin) / 2)
    if learner in (ERM, IMPROPER):
        predictor = (groups.erm if learner == ERM else groups.sleeping_experts)(predictions, membership, sample, labels)
        errors = groups.errors(predictor, membership, truth)
    else:
        wrong = predictions[:, sample] != labels
        best = [wrong[:, members[sample] | (learner == SINGLE)].sum(1).argmin() for members in membership]
        errors = groups.means(predictions[best] != truth, membership).diagonal()
    return margin * errors.max()  # The noiseless labels are each group's best hypothesis.


def measure_rate(run: Run[Settings], learner: str, noisy: bool, seed: int) -> Row:
    settings, repeats = run.settings, range(1 if learner == IMPROPER else run.settings.repeats)

    def mean_regret(n: int, margin: float) -> np.floating:
        return np.mean([worst_regret(run.rng(seed, n, each), learner, n, margin, settings.cell) for each in repeats])

    regrets = [
        max(mean_regret(n, margin) for margin in (settings.margins if noisy else [1])) for n in settings.examples
    ]
    return {"examples": settings.examples, "regret": regrets}


def measure_cost(run: Run[Settings], learner: str, bits: int, seed: int) -> Row:
    rng = run.rng(bits, seed)
    predictions, membership, truth = group_tables.parity_checks(rng, bits)
    sample, start = rng.integers(bits, size=run.settings.examples_per_equation * bits), time.process_time()
    learn = groups.erm if learner == ERM else groups.sleeping_experts
    predictor = learn(predictions, membership, sample, truth[sample])
    cpu_seconds = time.process_time() - start
    return {"cpu_seconds": cpu_seconds, "error": groups.errors(predictor[:bits], np.eye(bits), truth[:bits]).max()}


def combine_specialists(run: Run[Settings]) -> Row:
    """Combine the specialists on the first half of the strings, and score them on the second."""
    seeds, combined, single = run.seeds(run.settings.trained_seeds), [], []
    tables = khop_tables.tabulate(khop_tables.SPECIALISTS, seeds, **run.settings.specialists)
    for seed, answers in zip(seeds, tables, strict=True):
        predictions, membership = answers.chances.argmax(2), np.stack(list(answers.hop_groups().values()))
        half = len(answers.labels) // 2
        sample, test = run.rng(seed).permutation(half), (predictions[:, half:], membership[:, half:])
        chances = groups.sleeping_experts(predictions, membership, sample, answers.labels[sample])
        combined.append(groups.regrets(chances[half:], *test, answers.labels[half:]))
        single.append(min((groups.regrets(row, *test, answers.labels[half:]) for row in test[0]), key=max))
    return {"seed": seeds, "groups": [list(answers.hop_groups())] * len(seeds), "combined": combined, "single": single}


def measure(run: Run[Settings]) -> Measurements:
    seeds = run.seeds(run.settings.seeds)
    rate_cells = [{"learner": learner, "noisy": noisy, "seed": seed} for learner, noisy in CURVES for seed in seeds]
    rates = run.sweep(measure_rate, rate_cells)
    costs = run.sweep(measure_cost, grid(learner=[ERM, IMPROPER], bits=run.settings.bits, seed=seeds))
    return Measurements(rates, costs, *run.sweep(combine_specialists, [{}]))


def judge(run: Run[Settings], measured: Measurements) -> None:
    settings, (rates, costs, _) = run.settings, measured

    def claim(statement: str, by_seed: np.ndarray, relation: str, bound: float, origin: str, source: str) -> None:
        run.claim(statement, median(by_seed), relation, bound, origin, source=source)

    def exponents(learner: str, noisy: bool) -> np.ndarray:
        regrets = column(rates, "regret", learner=learner, noisy=noisy)
        return -np.polyfit(np.log(settings.examples), np.log(regrets).T, 1)[0]

    rate = "median exponent with which the worst group's regret falls"
    claim(f"Group-realizable ERM: {rate}", exponents(ERM, False), ">", 0.75, "paper", MIDWAY)
    claim(f"Each group's own ERM, with noise: {rate}", exponents(PER_GROUP, True), "<", 0.75, "paper", MIDWAY)
    claim(f"One hypothesis for all groups: {rate}", exponents(SINGLE, False), "<", 0.25, "control", MIDWAY)

    span = f"from {settings.bits[0]} to {settings.bits[-1]} parity equations"
    for learner, relation in ((ERM, ">"), (IMPROPER, "<=")):
        seconds = [column(costs, "cpu_seconds", learner=learner, bits=bits) for bits in settings.bits]
        growth = np.polyfit(np.log(settings.bits), np.log(seconds), 1)[0]
        claim(f"Median exponent of the CPU time of the {learner}, {span}", growth, relation, 3, "extension", CUBIC)
    errors = column(costs, "error", learner=IMPROPER, bits=settings.bits[-1])
    source = "chosen here, as half the error of a guess"
    claim("The improper learner's median error on the worst of these equations", errors, "<", 0.25, "extension", source)


def draw(run: Run[Settings], measured: Measurements) -> None:
    settings, (rates, costs, specialists) = run.settings, measured
    rate_axes, cost_axes, hop_axes = run.figure(3)
    for learner, noisy in CURVES:
        regrets = column(rates, "regret", learner=learner, noisy=noisy).T
        plots.median_and_range(rate_axes, settings.examples, regrets, learner + ", noisy labels" * noisy)
    for power, style, label in ((1, ":", "slope of 1 / n"), (0.5, "--", "slope of 1 / sqrt(n)")):
        guide = 0.1 * (settings.examples[0] / np.array(settings.examples)) ** power
        rate_axes.plot(settings.examples, guide, style, color="0.4", marker="", label=label)
    rate_axes.set(xlabel="examples n", ylabel="regret on the worst group")
    for learner in (ERM, IMPROPER):
        seconds = [column(costs, "cpu_seconds", learner=learner, bits=bits) for bits in settings.bits]
        plots.median_and_range(cost_axes, settings.bits, seconds, learner)
    cost_axes.set(xlabel="parity equations", ylabel="CPU seconds")
    for axes, ticks, title in (
        (rate_axes, settings.examples, "Thresholds on 6 groups"),
        (cost_axes, settings.bits, "Cost"),
    ):
        axes.set(xscale="log", yscale="log", title=f"{title}: median and range of {settings.seeds} seeds")
        plots.label_x_ticks(axes, ticks)
    names = specialists["groups"][0]
    for name, label, colour in (("combined", IMPROPER, "C1"), ("single", "best single specialist", "0.3")):
        hop_axes.plot(
            names * settings.trained_seeds, np.ravel(specialists[name]), "o", color=colour, alpha=0.6, label=label
        )
    hop_axes.set(xlabel="group of hops", ylabel="regret against the group's best specialist")
    hop_axes.set_title("Trained k-hop specialists: one dot for each seed")
    for axes in (rate_axes, cost_axes, hop_axes):
        plots.legend_below(axes, gap=0.16)


LAPTOP = Settings(
    examples=[64, 256, 1024],
    cell=400,
    margins=[0.5, 0.25, 0.125, 0.0625],
    repeats=4,
    bits=[24, 32, 42, 56],
    examples_per_equation=32,
    seeds=9,
    specialists=khop_tables.LAPTOP | {"strings": 2048},
    trained_seeds=6,
)
SMOKE = Settings([8, 16], 20, [0.5], 1, [6, 8], 4, 2, khop_tables.SMOKE, 1)
PAPER = dataclasses.replace(LAPTOP, examples=[64, 256, 1024, 4096], cell=1600, seeds=30, specialists=khop_tables.PAPER)

EXPERIMENT = Experiment(
    name="group-erm",
    claim="If each group has a perfect hypothesis, ERM's error on the worst group falls like 1 / n instead of "
    "1 / sqrt(n). That ERM can be very slow, whereas an improper learner stays fast.",
    paper="Ardeshir, Deng, Hsu and Liu, Group-realizable multi-group learning by minimizing empirical risk "
    "(2601.16922)",
    differs="Only the paper's abstract and first paragraph were read. The problems and the improper learner are this "
    "project's, and the families of groups are finite. The noisy rates use the hardest of several noise levels at each "
    "n. The cost is that of one solver on parity equations, which elimination would solve quickly, so it illustrates "
    "the hardness and does not prove it. Their examples lie on the equations only, where memorising suffices. The "
    "specialists are trained briefly and are far from perfect, and positions with no answer count.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("2 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
