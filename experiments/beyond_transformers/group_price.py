"""Certify how many more mistakes a leave-one-out learner makes when it must serve many groups at once."""

import dataclasses
from fractions import Fraction
from typing import Any

import numpy as np

from attnlab import groups
from attnlab.experiments.beyond_transformers.helpers import group_tables
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots, select

WALKS, DISJOINT, NESTED = "walks", "walks, with disjoint groups", "nested stars"
LINEAR = 0.75
MIDWAY = "chosen here, midway between the exponents of linear and square-root growth"
NO_PRICE = "a price of 1 means that serving all groups costs nothing"


@dataclasses.dataclass(frozen=True)
class Settings:
    counts: dict[str, list[int]]  # for each class, the numbers of groups


def certify(run: Run[Settings], family: str, count: int, restricted: bool) -> Row:
    concepts, membership = (group_tables.nested_stars if family == NESTED else group_tables.walks)(count)
    if family == DISJOINT:  # Each link stays in only the first of its two groups, which empties the last group.
        membership = (membership & (membership.cumsum(0) == 1))[:-1]
    found = groups.price(concepts, membership, restricted=restricted)
    return {
        "groups": len(membership),
        "points": concepts.shape[1],
        "concepts": len(concepts),
        "lower": str(found.lower),
        "upper": str(found.upper),
        "largest_optimum": str(max(found.optima)),
        "weights_in_certificate": len(found.weights),
    }


def measure(run: Run[Settings]) -> list[Row]:
    cells = [
        cell
        for family, counts in run.settings.counts.items()
        for cell in grid(family=[family], count=counts, restricted=[False] if family == DISJOINT else [False, True])
    ]
    return run.sweep(certify, cells)


def bounds(rows: list[Row], side: str) -> np.ndarray:
    return np.array([Fraction(row[side]) for row in rows])


def exponents(rows: list[Row], side: str, size: str = "groups") -> np.ndarray:
    """Return the exponent with which the price grows from each size to the next."""
    return np.diff(np.log(bounds(rows, side).astype(float))) / np.diff(np.log(column(rows, size)))


def judge(run: Run[Settings], rows: list[Row]) -> None:
    walks = select(rows, family=WALKS, restricted=False)
    lower, span = bounds(walks, "lower"), f"{walks[0]['groups']} to {walks[-1]['groups']} groups"
    statement = f"Walks: lowest price per group that is certified for every learner, with {span}"
    source = "m / 2 for m groups, derived here by counting edges"
    run.claim(statement, min(lower / column(walks, "groups").astype(object)), ">=", 0.5, "extension", source=source)

    stricter = "against single-group learners that see only their group's labels"
    best = max(exponents(select(rows, family=family, restricted=True), "upper").min() for family in (WALKS, NESTED))
    known = "Against such learners the walks have no price, and that of the nested stars stays below 3"
    statement = f"Lowest exponent of growth, for the better class, {stricter}"
    run.claim(statement, best, ">", LINEAR, "extension", source=MIDWAY, known=known)

    statement = "Highest price of the walks when their groups are made disjoint"
    run.claim(statement, bounds(select(rows, family=DISJOINT), "upper").max(), "<=", 1, "control", source=NO_PRICE)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    largest = column(rows, "groups").max()
    for axes, restricted in zip(run.figure(2), (False, True), strict=True):
        for number, family in enumerate(run.settings.counts):
            if own := select(rows, family=family, restricted=restricted):
                counts, (lower, upper) = column(own, "groups"), (bounds(own, side) for side in ("lower", "upper"))
                style: dict[str, Any] = {"color": f"C{number}", "marker": "os^"[number], "label": family}
                axes.errorbar(counts, lower.astype(float), [0 * counts, (upper - lower).astype(float)], **style)
        axes.plot([2, largest], [1, largest / 2], ":", color="0.4", marker="", label="groups / 2")
        seen = "only its group's labels" if restricted else "all labels"
        axes.set(xlabel="groups", ylabel="certified price: mistakes / single-group optimum", ylim=(0.8, 3.5))
        axes.set_title(f"Price of serving all groups, against a\nsingle-group learner that sees {seen}")
        plots.label_x_ticks(axes, range(2, largest + 1))
        axes.legend(loc="upper left", fontsize=8)


LAPTOP = Settings(counts={WALKS: [2, 3, 4, 5, 6], NESTED: [3, 5, 7, 9], DISJOINT: [3, 4, 5, 6]})
SMOKE = Settings(counts={WALKS: [2, 3, 4], NESTED: [3, 4, 5], DISJOINT: [4]})
PAPER = Settings(counts=LAPTOP.counts | {NESTED: [3, 5, 7, 9, 11]})

EXPERIMENT = Experiment(
    name="group-price",
    claim="Every leave-one-out learner for m groups makes, on some group, m / 2 times the mistakes of the best learner "
    "for that group alone, on a class with about m^2 / 2 points.",
    paper="Bergam, Deng and Hsu, The price of multi-group transductive learning (2606.04423)",
    differs="Only the paper's abstract and first paragraph were read, so both classes and the definition of the price "
    "are this project's, and all claims are extensions. The linear price is against a single-group learner that sees "
    "the labels outside its group too. No class with a linear price was found against one that does not. The walks "
    "stop at 6 groups, because 7 need 229,376 concepts. All bounds are computed in rational arithmetic.",
    scales={"smoke": Scale("3 s", SMOKE), "laptop": Scale("10 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
