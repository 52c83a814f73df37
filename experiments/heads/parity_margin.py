"""Measure the margin on parity of one head with a ReLU, rational or polynomial read-out.

ReLU and rational read-outs avoid the degree bound for polynomials, but the margin of one head on n bits is at most
1 / (2 n) with any read-out. Margins are divided by the read-out's Lipschitz constant times the diameter of the values.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from attnlab import Transformer, bounds, constructions, float64, tasks, training
from attnlab.model import Rational, ReluNetwork
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

RELU, RATIONAL, TWO_RELUS = "ReLU", "rational", "two ReLUs"
CONTROL_BITS = 4  # two ReLUs cannot change sign this many times
SEEDS = 9
POLES = "training almost never finds a rational read-out that is right and has no pole, although one exists"
ROUNDING = "exact in real numbers; the allowance for rounding is chosen here"


@dataclasses.dataclass(frozen=True)
class Settings:
    bits: list[int]  # even input lengths n for the hand-built models
    trained_bits: list[int]  # input lengths for the trained read-outs
    training: dict[str, Any]  # arguments of `training.train`


def counting_model(
    bits: int, readout: Rational | ReluNetwork, weights: dict[str, np.ndarray], seed: int = 0
) -> Transformer:
    """Build one uniform head, whose output runs from -1 to 1 with the number of ones, and give it this read-out."""
    head = {
        "embedding": np.array([[-1], [1]]),
        "layers.0.key.kernel": np.zeros((1, 1, 1)),
        "layers.0.value.kernel": np.ones((1, 1, 1)),
        "layers.0.output.kernel": np.ones((1, 1, 1)),
    }
    model = bounds.random_model(seed, length=bits, heads=1, readout=readout)
    return model.with_weights(head | {f"readout.{name}": x for name, x in weights.items()})


def relu_zigzag(bits: int) -> Transformer:
    """Build n ReLUs, each of which reverses the slope at one number of ones."""
    slope_changes = np.append(1, 2 * (-1.0) ** np.arange(1, bits)) * bits
    weights = {
        "hidden.kernel": np.ones((1, bits)),
        "hidden.bias": -np.linspace(-1, 1, bits + 1)[:-1],
        "output.kernel": np.outer(slope_changes, [0, 1]),
        "output.bias": np.array([0, -1]),
    }
    return counting_model(bits, ReluNetwork(bits), weights)


def berrut_interpolant(bits: int) -> Transformer:
    """Build Berrut's rational interpolant of parity, which has degree n and no real pole."""
    points, signs = np.linspace(-1, 1, bits + 1), (-1) ** np.arange(bits + 1)
    terms = np.array([np.poly(np.delete(points, ones))[::-1] for ones in range(bits + 1)])
    weights = {"kernel": np.outer(terms.sum(0), [0, -1]), "denominator": (signs @ terms)[:, None]}
    return counting_model(bits, Rational(bits), weights)


def half_degree_rational(bits: int) -> Transformer:
    """Build a rational function of degree n / 2, whose numerator and denominator take turns to change sign."""
    midpoints = np.linspace(-1, 1, bits + 1)[:-1] + 1 / bits
    numerator, denominator = np.poly(midpoints[0::2])[::-1, None], np.poly(midpoints[1::2])[::-1, None]
    return counting_model(bits, Rational(bits // 2), {"kernel": numerator * [0, -1], "denominator": denominator})


def logit_margins(model: Transformer, bits: int) -> np.ndarray:
    """Return the right class's logit minus the wrong one's, for one string with each number of ones."""
    logits = bounds.last_logits(model, np.tri(bits + 1, bits, -1, int))
    return np.diff(logits)[:, 0] * -((-1) ** np.arange(bits + 1))


def check_constructions(run: Run[Settings], bits: int) -> Row:
    low_degree = bits // 2 - 1
    residuals: list[float] = [0]  # for 2 bits, no degree is low enough to have a certificate
    if low_degree > 0:
        for seed in run.seeds():
            weights = {"denominator": run.rng(bits, seed).normal(size=(low_degree + 1, 1))}
            model = counting_model(bits, Rational(low_degree), weights, run.seed)
            residuals.append(bounds.parity_certificate(model).residual)
    return {
        "zigzag": bounds.parity_margin(relu_zigzag(bits)),
        "polynomial": bounds.parity_margin(constructions.parity(bits, 1, bits)),
        "rational": bounds.parity_margin(berrut_interpolant(bits)),
        "two_layers": logit_margins(constructions.two_layer_parity(), bits).min(),
        "rational_wrong": (~(logit_margins(half_degree_rational(bits), bits) > 0)).sum(),  # NaN counts as wrong
        "residual": np.max(residuals),
    }


def train_readout(run: Run[Settings], bits: int, readout: str) -> Row:
    seeds = run.seeds(SEEDS)
    part = Rational(bits) if readout == RATIONAL else ReluNetwork(2 if readout == TWO_RELUS else 16 * bits)
    task = tasks.Symmetric(tuple(ones % 2 for ones in range(bits + 1)))
    options: dict[str, Any] = {"trainable": "readout.*", "seed": seeds[0], "eval_every": 0, "log_every": 1000}
    models = [counting_model(bits, part, {}, seed) for seed in seeds]
    untrained_margins = [bounds.parity_margin(model) for model in models]
    trained = training.train(models, task, **(options | run.settings.training))
    return {
        "seed": seeds,
        "margin": [bounds.parity_margin(model) for model in trained],
        "untrained_margin": untrained_margins,
    }


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    settings = run.settings
    cells = [{"bits": bits, "readout": readout} for readout in (RELU, RATIONAL) for bits in settings.trained_bits]
    with float64():
        built = run.sweep(check_constructions, grid(bits=settings.bits), parallel=True)
        trained = run.sweep(train_readout, [*cells, {"bits": CONTROL_BITS, "readout": TWO_RELUS}], parallel=True)
    return built, trained


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (built, trained), trained_bits = measured, np.array(run.settings.trained_bits)
    judge_constructions(run, built)
    margins = {readout: column(trained, "margin", readout=readout) for readout in (RELU, RATIONAL)}  # (bits, seeds)
    highest = max((2 * trained_bits[:, None] * by_seed).max() for by_seed in margins.values())
    run.check("no trained head has a margin above 1/(2n)", highest <= 1 + 1e-6)
    run.check(
        f"two ReLUs have no margin on {CONTROL_BITS} bits", column(trained, "margin", readout=TWO_RELUS).max() <= 0
    )

    judged, source = len(trained_bits) > 1, "a positive margin means that every input is classified correctly"
    claim = functools.partial(run.claim, judged=judged, source=source)
    longest, untrained = trained_bits[-1], column(trained, "untrained_margin", readout=RELU)
    statement = f"ReLU read-out on {longest} bits, divided by 1/(2n)"
    claim(f"Median margin of a trained {statement}", median(2 * longest * margins[RELU][-1]), ">", 0, "extension")
    claim(f"Median margin of an untrained {statement}", median(2 * longest * untrained[-1]), "<=", 0, "control")
    statement = f"Lengths, of {len(trained_bits)}, at which a trained {RATIONAL} read-out has a margin: median seed"
    claim(statement, median((margins[RATIONAL] > 0).sum(0)), ">", 0, "extension", known=POLES)
    statement = f"Lengths, of {len(trained_bits)}, at which an untrained ReLU read-out has a margin: median seed"
    known = "on 2 bits, a random read-out is sometimes right by chance"
    claim(statement, median((untrained > 0).sum(0)), "==", 0, "control", known=known)


def judge_constructions(run: Run[Settings], built: list[Row]) -> None:
    bits = np.array(run.settings.bits)
    statement = (
        "Proved for all weights: with 2 * heads * degree < n, a weighted mean of the margins is zero. "
        "Its largest relative size on three random rational read-outs of each size"
    )
    run.claim(statement, column(built, "residual").max(), "<", 1e-12, "extension", source=ROUNDING)
    run.check(
        "with 2 * heads * degree = n, the hand-built read-out is exact", not column(built, "rational_wrong").any()
    )
    statement = (
        f"Shown for these weights, at every number of ones and n up to {bits[-1]}: largest relative gap between the "
        "margin of n ReLUs and 1/(2n), or between that of two layers and 1/(2 n^2)"
    )
    ratios = np.array([2 * bits * column(built, "zigzag"), 2 * bits**2 * column(built, "two_layers")])
    run.claim(statement, np.abs(ratios - 1).max(), "<", 1e-6, "extension", source=ROUNDING)


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (built, trained), bits, trained_bits = measured, run.settings.bits, run.settings.trained_bits
    (axes,) = run.figure(1, 2.3)
    bound = 1 / (2 * np.array(bits))
    axes.loglog(bits, bound, "-", color="0.7", marker="", linewidth=6, label="upper bound for one head, 1/(2n)")
    axes.plot(bits, column(built, "zigzag"), label="n ReLUs, hand-built")
    axes.plot(bits, column(built, "rational"), label="rational of degree n, hand-built")
    axes.plot(bits, column(built, "polynomial"), label="polynomial of degree n, hand-built")
    axes.plot(bits, column(built, "two_layers"), label="two layers, hand-built (margin not normalised)")
    for readout in (RELU, RATIONAL):
        margins = column(trained, "margin", readout=readout)
        positive = np.where(margins > 0, margins, np.nan)
        count = f"{(margins > 0).sum()} of {margins.size} runs have a positive margin"
        label = f"{readout}, trained: each seed and the best\n({count})"
        (line,) = axes.plot(trained_bits, np.fmax.reduce(positive, 1), "--", label=label)
        axes.plot(trained_bits, positive, linestyle="", marker=".", color=line.get_color())
    plots.label_x_ticks(axes, bits)
    axes.set(xlabel="input bits n", ylabel="margin / (Lipschitz constant * diameter)", title="Margin on parity")
    plots.legend_on_right(axes)


SMOKE = Settings(bits=[4], trained_bits=[2], training={"steps": 5})
LAPTOP = Settings(
    bits=[2, 4, 6, 8, 12, 16], trained_bits=[2, 4, 6, 8, 12], training={"steps": 10_000, "learning_rate": 0.03}
)
PAPER = dataclasses.replace(LAPTOP, trained_bits=LAPTOP.bits, training={"steps": 500_000, "learning_rate": 0.01})

EXPERIMENT = Experiment(
    name="parity-margin",
    claim="For the parity of n bits, a rational read-out needs 2 * heads * degree >= n, and one head with a ReLU "
    "read-out has a margin of at most 1/(2n).",
    paper="Lower bounds for one-layer transformers that compute parity (2605.12171); Chiang and Cholak (2202.12172)",
    differs="The paper bounds ReLU networks through rational approximation, and lets the query depend on the input. "
    "Here the query is constant, and the margin is bounded directly, for one head. Where the figure lacks a trained "
    "point, training found no positive margin, though one exists. A rational read-out with a pole counts as having no "
    "margin, and the one with 2 * heads * degree = n has poles.",
    scales={"smoke": Scale("15 s", SMOKE), "laptop": Scale("2 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
