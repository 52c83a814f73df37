"""Train on part of all sums modulo a prime, and find the Fourier frequencies with which the model gets the rest."""

import dataclasses
from typing import Any

import numpy as np
import optax

from attnlab import Patch, Transformer, tasks, training
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots, select

# A model has generalised if its test error is below the first, and has not if it is above the second.
LOW_ERROR, HIGH_ERROR = 0.05, 0.5
LONG_DELAY = 5
SOURCES = {
    LOW_ERROR: "chosen here to mean nearly always right",
    HIGH_ERROR: "chosen here to mean mostly wrong",
    LONG_DELAY: "chosen here to mean long after",
    0: "a model that fits makes no training error",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    prime: int
    share: float  # of all sums, for training
    model: dict[str, Any]  # fields of `Config`
    learning_rate: float
    weight_decay: float
    steps: int
    eval_every: int
    frequencies: int  # the number of key frequencies
    seeds: int


def all_sums(prime: int) -> tasks.Dataset:
    """Return the examples "a b =", where the token `prime` stands for the equals sign."""
    a, b = np.divmod(np.arange(prime**2), prime)
    return tasks.Dataset(np.stack([a, b, np.full_like(a, prime)], 1), (a + b) % prime)


def ablate_frequencies(model: Transformer, test_set: tasks.Dataset, prime: int, count: int) -> Row:
    """Rank the frequencies of the numbers' embeddings by their power, and score the model without some of them."""
    spectrum = np.fft.rfft(np.asarray(model.weights()["embedding"])[:prime], axis=0)
    power = np.square(abs(spectrum[1:])).sum(1)
    ranked = 1 + np.argsort(-power)

    def error_without(frequencies: np.ndarray) -> float:
        chosen = np.isin(np.arange(len(spectrum)), frequencies)[:, None]
        component = np.pad(np.fft.irfft(spectrum * chosen, prime, axis=0), ((0, 1), (0, 0)))
        patch = Patch(layer=None, value=-component[test_set.batch.tokens], add=True)
        return training.evaluate(model, test_set, patches=[patch]).error

    return {
        "rank": 1 + np.arange(len(power)),
        "share_of_power": power[ranked - 1] / power.sum(),
        "error_with_only_key": error_without(ranked[count:]),
        "error_without_key": error_without(ranked[:count]),
    }


def train_and_analyse(run: Run[Settings], weight_decay: float, seed: int) -> Row:
    settings = run.settings
    train_set, test_set = all_sums(settings.prime).split(settings.share, rng=seed)
    records: list[dict[str, float]] = []
    # At a constant rate Adam's loss keeps spiking, so the rate falls to zero over the last fifth of the steps.
    cooldown = max(1, settings.steps // 5)
    learning_rate = optax.linear_schedule(settings.learning_rate, 0, cooldown, settings.steps - cooldown)
    options = {
        "optimizer": optax.adamw(learning_rate, b2=0.98, weight_decay=weight_decay),
        "steps": settings.steps,
        "batch_size": len(train_set),
        "eval_every": settings.eval_every,
        "log_every": settings.eval_every,
        "eval_sets": {"test": test_set},
        "callback": records.append,
    }
    (model,) = training.train_seeds(train_set, [seed], settings.model, **options)
    curves = {name: [record[name] for record in records] for name in ("step", "train_error", "test_error")}
    return curves | ablate_frequencies(model, test_set, settings.prime, settings.frequencies)


def measure(run: Run[Settings]) -> list[Row]:
    cells = grid(weight_decay=[run.settings.weight_decay, 0.0], seed=run.seeds(run.settings.seeds))
    return run.sweep(train_and_analyse, cells, parallel=True)


def first_index(conditions: np.ndarray) -> np.ndarray:
    """Return the index of the first true entry in each row, or the last index if there is none."""
    return np.where(conditions.any(1), conditions.argmax(1), conditions.shape[1] - 1)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    def claim(statement: str, by_seed: np.ndarray, relation: str, bound: float, origin: str = "extension") -> None:
        run.claim(statement, median(by_seed), relation, bound, origin, source=SOURCES[bound])

    decayed, control = select(rows, weight_decay=run.settings.weight_decay), select(rows, weight_decay=0)
    steps, test_error = np.array(rows[0]["step"]), column(decayed, "test_error")
    fitted, generalised = first_index(column(decayed, "train_error") == 0), first_index(test_error < LOW_ERROR)
    delay = steps[generalised] / steps[fitted]
    claim("Median steps to generalise, as a multiple of the steps to fit", delay, ">=", LONG_DELAY)
    # A seed that never generalises counts with its last step, so the delay means nothing unless this holds.
    claim("Median test error at the end", test_error[:, -1], "<", LOW_ERROR, "control")
    key = f"the {run.settings.frequencies} strongest of the embedding's {run.settings.prime // 2} frequencies"
    claim(f"Median test error with only {key}", column(decayed, "error_with_only_key"), "<", LOW_ERROR)
    claim(f"Median test error without {key}", column(decayed, "error_without_key"), ">", HIGH_ERROR, "control")
    lowest_train, lowest_test = (column(control, name).min(1) for name in ("train_error", "test_error"))
    claim("Without weight decay: median of each seed's lowest training error", lowest_train, "<=", 0, "control")
    claim("Without weight decay: median of each seed's lowest test error", lowest_test, ">", HIGH_ERROR, "control")


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    *curve_panels, spectrum_axes = run.figure(3)
    for axes, weight_decay, colour in zip(curve_panels, (settings.weight_decay, 0), ("C2", "C3"), strict=True):
        runs = select(rows, weight_decay=weight_decay)
        for name, label, line_colour in (("train_error", "training set", "C0"), ("test_error", "test set", "C1")):
            lines = axes.semilogx(rows[0]["step"], column(runs, name).T, color=line_colour, marker="", linewidth=1)
            lines[0].set_label(f"{label} (each seed)")
        axes.axhline(1 - 1 / settings.prime, color="0.4", linestyle=":", label="chance")
        axes.set(xlabel="step", ylabel="error", title=f"Sums modulo {settings.prime}, weight decay {weight_decay:g}")
        plots.legend_below(axes, columns=3, gap=0.15)
        power, label = column(runs, "share_of_power").T, f"weight decay {weight_decay:g}"
        plots.median_and_range(spectrum_axes, rows[0]["rank"], power, label, color=colour)
    spectrum_axes.set(xlabel="frequency, strongest first", ylabel="share of the power")
    spectrum_axes.set_title("Fourier spectrum of the final embedding")
    spectrum_axes.locator_params(axis="x", integer=True)
    spectrum_axes.legend(title=f"median and range of {settings.seeds} seeds")
    run.latex_table(rows, ["error_with_only_key", "error_without_key"], by="weight_decay")


LAPTOP = Settings(
    prime=37,
    share=0.46,
    model={"width": 32, "layers": 1, "heads": 4, "norm": False, "bias": False},
    learning_rate=0.01,
    weight_decay=1.0,
    steps=8000,
    eval_every=20,
    frequencies=5,
    seeds=9,
)
SMOKE = dataclasses.replace(LAPTOP, prime=7, steps=2, eval_every=1, frequencies=1, seeds=1)
PAPER = dataclasses.replace(
    LAPTOP, prime=113, share=0.3, model=LAPTOP.model | {"width": 128}, learning_rate=1e-3, steps=40_000, eval_every=100
)

EXPERIMENT = Experiment(
    name="grokking",
    claim="With weight decay, a one-layer transformer generalises on modular addition long after it fits its training "
    "set, and then relies on a few Fourier frequencies.",
    paper="Power et al., Grokking (2201.02177); Nanda et al., Progress measures for grokking (2301.05217)",
    differs="At laptop scale the prime is 37, not 113, 46% of the sums are for training, not 30%, and the model is "
    "narrower and has a higher learning rate. These settings were chosen on other seeds. Each seed has its own split. "
    "The learning rate falls to zero over the last fifth of the steps. Frequencies are removed from the embedding.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("5 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
