"""Compare one attention head with two, on computing both the minimum and the maximum of a list.

Two heads need few dimensions and few bits. By the paper's theorem, one head needs exponentially more of one of them.
The first part rounds hand-built models to find the bits that they need. The second trains models to output the numbers.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from attnlab import InputError, Transformer, bounds, constructions, float64, tasks, training
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, plots, share

STUCK = "at small ranges, both heads often start out towards the same extreme, and stay there"

Shape = tuple[int, int]  # heads and dimension


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # items in a list
    values: list[int]  # numbers of values that an item can take, called the range
    dims: list[int]  # dimensions of the hand-built one-head models; the last is also used for training
    training: dict[str, Any]  # arguments of `training.train`
    restarts: int = 12  # models to train of each shape, for each range


@dataclasses.dataclass(frozen=True)
class Measurements:
    """The first axis of each array is the range, and the second, if any, is the restart."""

    bits: dict[Shape, np.ndarray]  # the fewest with which a hand-built model is right on all tested lists
    bits_for_most_lists: dict[Shape, np.ndarray]  # the fewest for 90% of uniform lists
    worst_errors: dict[Shape, np.ndarray]  # of a trained model, on its worst list
    median_errors: dict[Shape, np.ndarray]  # of a trained model, on uniform lists


def hardest_lists(length: int, values: int) -> np.ndarray:
    """Return every list of the form (x, y, ..., y)."""
    pairs = np.indices((values, values)).reshape(2, -1).T
    return np.repeat(pairs, [1, length - 1], 1)


def errors(model: Transformer, lists: np.ndarray) -> np.ndarray:
    """Return, for each list, the larger of the errors in the minimum and the maximum."""
    return np.abs(bounds.last_logits(model, lists) - np.asarray(tasks.minmax_labels(lists))).max(1)


def find_precision(run: Run[Settings], values: int, heads: int, dim: int) -> Row:
    """Two heads output the two numbers. One head decides, for each threshold, whether each number reaches it."""
    length = run.settings.length
    uniform = run.rng(values).integers(0, values, (1024, length))
    if heads == 2:
        exact = constructions.minmax(length, values, sharpness=math.log(2 * length))
    else:
        exact = constructions.minmax_thresholds(length, values, dim)

    def is_right(model: Transformer, lists: np.ndarray) -> np.ndarray:
        if heads == 2:
            return errors(model, lists) < 0.5
        reached = np.asarray(tasks.minmax_labels(lists))[..., None] >= np.arange(1, values)
        return ((bounds.last_logits(model, lists) > 0) == reached.reshape(len(lists), -1)).all(1)

    # Both sets of lists go through one call, since each precision is compiled anew.
    lists = np.vstack([uniform, hardest_lists(length, values)])
    row: Row = {}
    for bits in range(1, 1000):
        on_uniform, on_hardest = np.split(is_right(exact.with_precision(bits, fixed_point=True), lists), [len(uniform)])
        if on_uniform.mean() >= 0.9:
            row.setdefault("least_bits_for_90%_of_uniform_lists", bits)
        if on_uniform.all() and on_hardest.all():
            return row | {"least_bits": bits}
    raise InputError(f"{values} values in {dim} dimensions need more bits than float64 can emulate: raise dims")


def train_and_score(run: Run[Settings], values: int, heads: int, dim: int) -> Row:
    length, seeds = run.settings.length, run.seeds(run.settings.restarts)
    sizes = {"vocab": values, "length": length, "heads": heads, "width": dim, "value_dim": dim // heads}
    options: dict[str, Any] = {"trainable": bounds.TRAINABLE, "seed": seeds[0], "eval_every": 0, "log_every": 1000}
    models = [bounds.random_model(seed, **sizes) for seed in seeds]
    trained = training.train(models, tasks.MinMax(length, values), **(options | run.settings.training))
    uniform = run.rng(values).integers(0, values, (1024, length))
    return {
        "seed": seeds,
        "worst_error": [errors(model, hardest_lists(length, values)).max() for model in trained],
        "median_error_on_uniform_lists": [np.median(errors(model, uniform)) for model in trained],
    }


def measure(run: Run[Settings]) -> Measurements:
    settings = run.settings
    built_shapes = [(2, 2), *((1, dim) for dim in settings.dims)]
    trained_shapes = [(1, settings.dims[-1]), (2, settings.dims[-1]), (1, 2)]

    def cells(shapes: list[Shape]) -> list[Row]:
        return [{"values": values, "heads": heads, "dim": dim} for heads, dim in shapes for values in settings.values]

    def by_shape(rows: list[Row], name: str, shapes: list[Shape]) -> dict[Shape, np.ndarray]:
        count = len(settings.values)
        return {
            shape: column(rows[at * count : (at + 1) * count], name).astype(float) for at, shape in enumerate(shapes)
        }

    with float64():
        built = run.sweep(find_precision, cells(built_shapes), parallel=True)
    trained = run.sweep(train_and_score, cells(trained_shapes), parallel=True)
    return Measurements(
        bits=by_shape(built, "least_bits", built_shapes),
        bits_for_most_lists=by_shape(built, "least_bits_for_90%_of_uniform_lists", built_shapes),
        worst_errors=by_shape(trained, "worst_error", trained_shapes),
        median_errors=by_shape(trained, "median_error_on_uniform_lists", trained_shapes),
    )


def judge(run: Run[Settings], measured: Measurements) -> None:
    dims, values = run.settings.dims, np.array(run.settings.values)
    shown = f"Shown for these weights, on the hardest lists of {len(values)} ranges"
    if len(values) > 1:
        statement = f"{shown}: most bits that two heads in 2 dimensions gain when the range doubles"
        source = "a logarithmic precision, with one more bit on each side of the point"
        gain = (np.diff(measured.bits[2, 2]) / np.diff(np.log2(values))).max()
        run.claim(statement, gain, "<=", 2, "paper", source=source)
    statement = f"{shown}: lowest dimension * bits / range in one family of hand-built one-head models"
    cost = np.min([measured.bits[1, dim] * dim / values for dim in dims])
    source = "chosen here, as a cost that is linear in the range; a logarithmic one falls below it"
    run.claim(statement, cost, ">=", 1, "extension", source=source)
    statement = f"{shown}: fewest bits that one head in {dims[0]} dimensions needs beyond those of two heads"
    extra_bits = (measured.bits[1, dims[0]] - measured.bits[2, 2]).min()
    run.claim(statement, extra_bits, ">", 0, "control", source="equal precision")

    worst, bound = measured.worst_errors, (values[:, None] - 1) / 4
    one_head_errs = all((worst[1, dim] >= bound).all() for dim in (2, dims[-1]))
    run.check("one head errs by (range - 1) / 4 or more on some list", one_head_errs)
    two_heads_win = worst[2, dims[-1]] < bound
    statement = "Share of restarts in which two trained heads beat the proved limit of one head, at the worst range"
    rarest = share(min(two_heads_win, key=sum))
    run.claim(statement, rarest, ">", 0, "extension", judged=len(values) > 1, source="one head never does")
    statement = "Share of restarts in which two trained heads beat the limit of one head at every range"
    source = "chosen here, as success in most restarts"
    everywhere = share(two_heads_win.all(0))
    run.claim(statement, everywhere, ">", 0.5, "extension", judged=len(values) > 1, source=source, known=STUCK)


def draw(run: Run[Settings], measured: Measurements) -> None:
    values, dim = run.settings.values, run.settings.dims[-1]
    names = {1: "one head", 2: "two heads"}
    built, trained = run.figure(2)
    for shape, bits in measured.bits.items():
        heads, built_dim = shape
        (line,) = built.loglog(values, bits, label=f"{names[heads]}, dimension {built_dim}")
        style: dict[str, Any] = {"marker": line.get_marker(), "fillstyle": "none", "color": line.get_color()}
        built.plot(values, measured.bits_for_most_lists[shape], ":", **style)
    built.set_ylabel("fixed-point bits needed")
    built.set_title("Hand-built models, right on the hardest lists\n(dotted: on 90% of uniform lists)")

    for heads, marker, colour in ((1, "o", "C0"), (2, "s", "C1")):
        worst, median = measured.worst_errors[heads, dim], measured.median_errors[heads, dim]
        trained.loglog(values, worst.min(1), f"{marker}-", color=colour, label=f"{names[heads]}, worst list")
        trained.loglog(values, median.min(1), f"{marker}:", color=colour, label=f"{names[heads]}, median list")
        # The dots stand to either side of the lines, which would hide the restarts that are stuck.
        beside = np.multiply(values, 0.93 if heads == 1 else 1.07)
        trained.plot(beside, worst, linestyle="", marker=".", color=colour, alpha=0.5)
    trained.plot(values, (np.array(values) - 1) / 4, "--", color="0.4", marker="", label="lower bound for one head")
    trained.set_ylabel("error in the minimum or maximum")
    trained.set_title(
        f"Trained models of dimension {dim}\n(lines: best of {run.settings.restarts} restarts; dots: each)"
    )
    for axes in (built, trained):
        plots.label_x_ticks(axes, values)
        axes.set_xlabel(f"range of the {run.settings.length} items in a list")
        plots.legend_below(axes)


SMOKE = Settings(length=4, values=[4], dims=[2], training={"steps": 5}, restarts=2)
LAPTOP = Settings(length=16, values=[4, 8, 16, 32], dims=[2, 4, 16], training={"steps": 3000, "learning_rate": 0.03})
PAPER = dataclasses.replace(LAPTOP, length=64, values=[8, 16, 32, 64], dims=[2, 8, 64])

EXPERIMENT = Experiment(
    name="minmax-heads",
    claim="Two heads compute the minimum and maximum in two dimensions, with bits logarithmic in the range. The "
    "one-head models built here need dimension * bits linear in the range.",
    paper="Attention-based representations for multi-task computation (2608.04243)",
    differs="The paper's lower bound holds for all weights. Here the cost is measured on one family of one-head "
    "models, as the fewest bits of fixed point, half of them after the point, to which all weights and activations can "
    "be rounded. The tested lists are 1,024 uniform ones and all (x, y, ..., y), which are a complete test without "
    "rounding. The range is the number of values that an item can take. The paper trains no models.",
    scales={"smoke": Scale("15 s", SMOKE), "laptop": Scale("9 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
