"""Fit convolutional, recurrent, attention and dense models by least squares, and see what their error grows with.

The tokens are standard normal, and a label is a teacher's output of variance 1, plus noise. The error is the mean
squared distance from the teacher's output on new tokens.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from attnlab import InputError
from attnlab.experiments.beyond_transformers.helpers import filter_fits
from attnlab.results import Estimate, Experiment, Row, Run, Scale, Stages, column, median, plots

MISMATCHED = "average pooling, dense teacher"
# The student and the teacher of each line.
MODELS = {
    "average pooling": ("average pooling", "average pooling"),
    "weighted pooling": ("weighted pooling", "weighted pooling"),
    "recurrent": ("recurrent", "recurrent"),
    "attention": ("attention", "attention"),
    "dense": ("dense", "average pooling"),
    MISMATCHED: ("average pooling", "dense"),
}
# For each model that shares weights, a size that multiplies the input's dimension but adds few parameters, or none.
CHEAP_SIZE = {"average pooling": "length", "weighted pooling": "dim", "recurrent": "length", "attention": "length"}
SIZE_NAMES = {"samples": "number of samples", "length": "number of tokens", "dim": "dimension of a token"}
RATE_SOURCE = "halfway between the theorems' squared error of 1 / samples and the slower 1 / sqrt(samples)"
SIZE_SOURCE = "halfway between no growth and growth in proportion to the input's dimension"


@dataclasses.dataclass(frozen=True)
class Settings:
    base: dict[str, int]  # the samples, length and dim, of which one is varied at a time
    sizes: dict[str, list[int]]  # the values that each of them takes
    noise: float  # the standard deviation of the labels' noise
    test_samples: int  # for attention; the error of a linear model is exact
    seeds: int


def fit_and_score(run: Run[Settings], samples: int, length: int, dim: int) -> Row:
    if samples <= length * dim or length < 2 * filter_fits.HIDDEN:
        raise InputError(
            f"the fits need more samples than length * dim, and a length of {2 * filter_fits.HIDDEN} or more, "
            f"not {samples} samples of length {length} and dim {dim}"
        )
    settings, seeds = run.settings, run.seeds(run.settings.seeds)
    errors: dict[str, list[float]] = {name: [] for name in MODELS}
    for seed in seeds:
        rng = run.rng(samples, length, dim, seed)
        tokens, test_tokens = (rng.normal(size=(size, length, dim)) for size in (samples, settings.test_samples))
        for name, (student, teacher) in MODELS.items():
            noise = settings.noise * rng.normal(size=samples)
            if student == "attention":
                truth = filter_fits.random_attention(rng, test_tokens)
                fitted = filter_fits.fit_attention(tokens, filter_fits.attention(tokens, truth) + noise)
                gaps = filter_fits.attention(test_tokens, fitted) - filter_fits.attention(test_tokens, truth)
                errors[name].append(np.square(gaps).mean())
            else:
                truth = filter_fits.random_coefficients(teacher, rng, length, dim)
                fitted = filter_fits.LINEAR_FITS[student](tokens, filter_fits.linear(tokens, truth) + noise)
                errors[name].append(np.square(fitted - truth).sum())
    return {"seed": seeds} | errors


def cells_along(settings: Settings, size: str) -> list[dict[str, int]]:
    return [settings.base | {size: value} for value in settings.sizes[size]]


def measure(run: Run[Settings]) -> list[Row]:
    cells = [cell for size in SIZE_NAMES for cell in cells_along(run.settings, size)]
    return run.sweep(fit_and_score, [cell for index, cell in enumerate(cells) if cell not in cells[:index]])


def errors_along(settings: Settings, rows: list[Row], name: str, size: str) -> np.ndarray:
    """Return the errors of one model as one size varies, (values, seeds)."""
    return np.concatenate([column(rows, name, **cell) for cell in cells_along(settings, size)])


def predicted_errors(settings: Settings, student: str, cells: list[Row]) -> np.ndarray:
    parameters = [filter_fits.free_parameters(student, cell["length"], cell["dim"]) for cell in cells]
    return np.asarray(settings.noise**2 * np.array(parameters) / column(cells, "samples"))


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings

    def exponent(name: str, size: str) -> Estimate:
        return median(np.polyfit(np.log(settings.sizes[size]), np.log(errors_along(settings, rows, name, size)), 1)[0])

    def largest(estimates: Iterable[Estimate]) -> Estimate:
        """Return the estimate that meets an upper bound only if all do."""
        return max(estimates, key=lambda each: each.interval[1] if each.interval else each.value)

    linear = [name for name in CHEAP_SIZE if name != "attention"]
    for subject, names, origin in (
        ("The worst linear model", linear, "paper"),
        ("Attention", ["attention"], "extension"),
    ):
        statement = f"{subject}: median exponent of the squared error in"
        by_size = largest(exponent(name, CHEAP_SIZE[name]) for name in names)
        run.claim(
            f"{statement} a size of the input that adds few parameters", by_size, "<", 0.5, origin, source=SIZE_SOURCE
        )
        by_samples = largest(exponent(name, "samples") for name in names)
        run.claim(f"{statement} the number of samples", by_samples, "<", -0.75, origin, source=RATE_SOURCE)
    statement = "A dense layer: median exponent of the squared error in the number of tokens"
    run.claim(statement, exponent("dense", "length"), ">", 0.5, "control", source=SIZE_SOURCE)
    statement = "Average pooling with a dense teacher: median exponent of the squared error in the number of samples"
    run.claim(statement, exponent(MISMATCHED, "samples"), ">", -0.75, "control", source=RATE_SOURCE)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings, panels = run.settings, run.figure(3, 1.1)
    for axes in panels[1:]:
        axes.sharey(panels[0])
    for axes, (size, size_name) in zip(panels, SIZE_NAMES.items(), strict=True):
        values = settings.sizes[size]
        for index, (name, (student, _)) in enumerate(MODELS.items()):
            errors, colour = errors_along(settings, rows, name, size), f"C{index}"
            shifted = np.multiply(values, 1.035 ** (index - 2.5))
            axes.plot(shifted, errors, ".", color=colour, alpha=0.15, markersize=2)
            estimates = [median(by_seed) for by_seed in errors]
            low, high = np.array([estimate.interval or [estimate.value] * 2 for estimate in estimates]).T
            axes.vlines(shifted, low, high, color="black", linewidth=1, zorder=3)
            axes.plot(shifted, np.median(errors, 1), "os^Dvx"[index], color=colour, label=name)
            if name != MISMATCHED:
                theory = predicted_errors(settings, student, cells_along(settings, size))
                axes.plot(shifted, theory, "--", color=colour, marker="", linewidth=1)
        fixed = ", ".join(f"{name} {value}" for name, value in settings.base.items() if name != size)
        axes.set(xscale="log", yscale="log", xlabel=size_name, ylabel="squared error on new tokens", title=fixed)
        plots.label_x_ticks(axes, values)
    panels[0].figure.suptitle("Error of least squares, with and without shared weights")
    panels[-1].plot([], [], "--", color="0.4", marker="", label="noise variance * parameters / samples")
    plots.legend_on_right(panels[-1], f"each of {settings.seeds} seeds, their median\nand its 95% interval")
    run.latex_table(rows, list(MODELS), by=list(SIZE_NAMES))


LAPTOP = Settings(
    base={"samples": 1024, "length": 16, "dim": 4},
    sizes={"samples": [256, 1024, 4096], "length": [4, 16, 64], "dim": [2, 4, 8, 16]},
    noise=1.0,
    test_samples=1024,
    seeds=100,
)
SMOKE = dataclasses.replace(LAPTOP, test_samples=16, seeds=1)
PAPER = dataclasses.replace(
    LAPTOP,
    base={"samples": 4096, "length": 16, "dim": 8},
    sizes={"samples": [1024, 4096, 16384, 65536], "length": [4, 16, 64, 128], "dim": [2, 8, 32, 64]},
    test_samples=16384,
)

EXPERIMENT = Experiment(
    name="shared-weights",
    claim="The samples that a linear convolutional or recurrent network needs grow with its number of parameters, "
    "and not with the dimension of its input.",
    paper="Du et al., How many samples are needed to estimate a convolutional or recurrent neural network? "
    "(1805.07883)",
    differs="The models are derived from the paper's abstract. The stride equals the filter's size, so a filter sees "
    "one token. The recurrent network has two hidden units, and its teacher is a rotation. The fits that are not "
    "convex are local, and those of linear models start from the dense fit, so there are always more samples than "
    "input dimensions. The minimax lower bounds are not tested. Attention, as one head with a constant query, is an "
    "addition; its student starts from equal weights, and its teacher's scores have a deviation of 1.",
    scales={
        "smoke": Scale("3 s", SMOKE, judged=False),
        "laptop": Scale("30 s", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
