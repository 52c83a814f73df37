"""Orient one-inclusion graphs within every group's capacity, and compare a fixed group with the worst one."""

import dataclasses
import math

import numpy as np

from attnlab import groups
from attnlab.experiments.beyond_transformers.helpers import group_tables
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots, select, share

CLASSES, LAYOUTS = ["thresholds", "intervals", "half-planes"], ["windows", "scattered"]
# The numbers of equally likely groups for n examples. The first is the hardest for a group that is fixed in advance.
# With the second, some group probably has no example, and with the third, probably none is left without.
MANY, CRITICAL, FEW = "n", "2n / ln n", "n / (2 ln n)"
CAPACITY = "the VC dimension on the group, which is the one-inclusion bound for a single group"
COUPONS = "more likely than not; the constant 1/4 is derived here from the coupon collector's problem"
ROUNDING = 1e-6  # of the linear programs


@dataclasses.dataclass(frozen=True)
class Settings:
    points: list[int]  # in the transductive problems
    groups: int  # in each transductive problem
    problems: int  # for each class, layout and number of points
    examples: list[int]  # the sample sizes n
    seeds: int


def orient_problem(run: Run[Settings], hypotheses: str, layout: str, points: int, seed: int) -> Row:
    rng = run.rng(hypotheses, layout, points, seed)
    predictions = group_tables.geometric_class(rng, hypotheses, points)
    membership = group_tables.overlapping_groups(rng, layout, run.settings.groups, points)
    concepts = groups.realizable_concepts(predictions, membership)
    capacities = [groups.vc_dimension(predictions[:, members]) for members in membership]
    learner = groups.orient(concepts, membership, capacities)
    coin_mistakes = np.zeros_like(learner.mistakes)
    for end in (0, 1):
        np.add.at(coin_mistakes, learner.edges[:, end], membership.T[learner.edges[:, 2]] / 2)
    return {
        "concepts": len(concepts),
        "matching": learner.factor,
        "coin": (coin_mistakes / capacities).max(),
        "price": float(groups.price(concepts, membership).lower),
    }


def learn_from_sample(run: Run[Settings], count: str, n: int, seed: int) -> Row:
    """Each point is a group of its own, and the hypotheses are the two constants, whose VC dimension is 1."""
    points = int({MANY: n, CRITICAL: 2 * n / math.log(n), FEW: n / (2 * math.log(n))}[count])
    rng, membership = run.rng(count, n, seed), np.eye(points, dtype=bool)
    labels, sample = rng.integers(2, size=points), rng.integers(points, size=n)
    chances = groups.one_inclusion(np.indices((2, points))[0], membership, sample, labels[sample], np.ones(points))
    errors = groups.errors(chances, membership, labels) / points  # the chance of being in the group, and wrong
    # The groups are interchangeable, so their mean estimates the expected error of any one that is fixed in advance.
    return {"fixed": (n + 1) * errors.mean(), "worst": (n + 1) * errors.max()}


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    settings = run.settings
    problems = grid(hypotheses=CLASSES, layout=LAYOUTS, points=settings.points, seed=run.seeds(settings.problems))
    samples = grid(count=[MANY, CRITICAL, FEW], n=settings.examples, seed=run.seeds(settings.seeds))
    return run.sweep(orient_problem, problems), run.sweep(learn_from_sample, samples)


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (problems, samples), sizes = measured, run.settings.examples
    everywhere = f"over all concepts and groups of {len(problems)} random problems"
    statement = f"Most leave-one-out mistakes of the b-matching, divided by the capacity, {everywhere}"
    run.claim(
        statement, column(problems, "matching").max(), "<=", 1 + ROUNDING, "extension", judged=True, source=CAPACITY
    )
    statement = "The same for a learner that tosses a coin whenever two concepts fit"
    run.claim(statement, column(problems, "coin").max(), ">", 1 + ROUNDING, "control", source=CAPACITY)
    statement = f"Most mistakes of the best learner, divided by the group's own optimum, {everywhere}"
    source = "the tightest capacity: what a learner for that group alone achieves"
    known = "Groups can need opposite orientations of an edge; group-price shows that this cost can grow with them"
    highest = column(problems, "price").max()
    run.claim(statement, highest, "<=", 1, "extension", source=source, known=known)

    fixed = max((median(column(samples, "fixed", count=MANY, n=n)) for n in sizes), key=lambda each: each.value)
    statement = f"A fixed group's error times n + 1, with n groups: highest median for n from {sizes[0]} to {sizes[-1]}"
    run.claim(statement, fixed, "<=", 1, "paper", source=CAPACITY)
    for count, choose, relation, origin in ((CRITICAL, min, ">", "paper"), (FEW, max, "<", "control")):
        shares = [share(column(samples, "worst", count=count, n=n) >= math.log(n) / 4) for n in sizes]
        statement = (
            f"Share of samples in which some group's error is at least ln n / 4(n + 1), with {count} groups, at the n "
            f"where it is {'lowest' if choose is min else 'highest'}"
        )
        extreme = choose(shares, key=lambda each: each.value)
        run.claim(statement, extreme, relation, 0.5, origin, source=COUPONS)


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (problems, samples), sizes = measured, run.settings.examples
    problem_axes, sample_axes = run.figure(2)
    for shift, name, label in ((-0.2, "matching", "b-matching"), (0.2, "coin", "coin toss when two concepts fit")):
        places = np.array([CLASSES.index(row["hypotheses"]) for row in problems]) + shift
        jitter = run.rng("jitter").uniform(-0.12, 0.12, len(problems))
        problem_axes.plot(places + jitter, column(problems, name), linestyle="", alpha=0.5, label=label)
    problem_axes.axhline(1, color="0.4", linestyle=":", label="capacity")
    problem_axes.set_xticks(range(len(CLASSES)), CLASSES)
    problem_axes.set(ylabel="most mistakes / the group's VC dimension", ylim=(0, None), xlabel="hypotheses")
    problem_axes.set_title("Leave-one-out mistakes on the worst group\n(one dot for each random problem)")
    for name, count, colour in (("worst", CRITICAL, "C2"), ("fixed", MANY, "C3")):
        values = [column(select(samples, count=count), name, n=n) for n in sizes]
        plots.median_and_range(sample_axes, sizes, values, f"{name} group of {count}", color=colour)
    sample_axes.plot(sizes, np.log(sizes) / 4, "--", color="0.4", marker="", label="ln n / 4")
    sample_axes.axhline(1, color="0.4", linestyle=":", label="bound for a fixed group")
    sample_axes.set(xscale="log", xlabel="examples n", ylabel="(n + 1) x chance of a mistake in the group")
    sample_axes.set_title(f"Error of the one-inclusion learner\n(median and range of {run.settings.seeds} seeds)")
    plots.label_x_ticks(sample_axes, sizes)
    for axes in (problem_axes, sample_axes):
        plots.legend_below(axes, gap=0.16)


LAPTOP = Settings(points=[8, 12, 16], groups=4, problems=8, examples=[64, 256, 1024], seeds=12)
SMOKE = Settings(points=[8], groups=3, problems=1, examples=[16, 32], seeds=2)
PAPER = dataclasses.replace(LAPTOP, problems=100, examples=[64, 256, 1024, 4096], seeds=30)

EXPERIMENT = Experiment(
    name="group-one-inclusion",
    claim="A b-matching on the one-inclusion graph keeps each group's mistakes within its VC dimension on random "
    "problems. A group that is fixed in advance then has an error of order 1 / n, but the worst group can have "
    "log n / n.",
    paper="Bergam, Deng and Hsu, A one-inclusion graph approach to multi-group learning (2603.23208)",
    differs="Only the paper's abstract was read. The capacities, the linear program that finds the b-matching and all "
    "problems are this project's. That the capacities can be met is measured, not proved. The rates are measured on "
    "disjoint groups, where no learner does better than a guess on a group without examples. A group's error is the "
    "chance that a point is in it and gets a wrong answer. The agnostic bounds are not tested.",
    scales={
        "smoke": Scale("3 s", SMOKE, judged=False),
        "laptop": Scale("40 s", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
