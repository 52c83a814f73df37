"""Measure how fast attention over n random tokens approaches its limit for infinitely many.

The error falls as n^-b, and the exponent b depends on the *horizon* H. That is the standard deviation of the scores
along the direction in which they vary most. The exponent is fitted on Gaussian tokens, and on each head of a GPT-2.
"""

import dataclasses

import numpy as np
from scipy.stats import spearmanr

from attnlab.attention import Softmax
from attnlab.experiments.approximation.helpers import pretrained
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

SPECTRUM = 0.5 ** np.arange(4)  # the standard deviations of a query's coordinates, as shares of the horizon
FIXED_QUERY_TOKENS = 4096
SEEDS = 6
MOMENT_DIM, MOMENTS = 50, ("mean", "covariance")


@dataclasses.dataclass(frozen=True)
class Settings:
    horizons: list[float]  # for the Gaussian tokens, in increasing order
    sizes: list[int]  # numbers n of Gaussian tokens
    repeats: int  # draws of the Gaussian tokens at each size, for each seed
    queries: int  # queries in each draw
    moment_horizons: list[float]  # for self-attention in 50 dimensions, in increasing order
    moment_sizes: list[int]  # its numbers n of tokens
    moment_repeats: int  # its draws at each size, for each seed
    model: str | None  # the hub name or folder of a GPT-2, or None to leave it out
    text: str | None  # a text file for the GPT-2, or None for Python's reference manual
    tokens: int  # tokens of the text that make up the distribution
    text_sizes: list[int]  # numbers n of tokens drawn from the text
    draws: int  # draws of the tokens for the variance at a fixed query


@dataclasses.dataclass(frozen=True)
class Exponents:
    """The fitted exponent b at each horizon."""

    horizons: np.ndarray
    fitted: np.ndarray  # (horizons, seeds)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """The last axis of each array is the seed."""

    gaussian: Exponents
    moments: dict[str, Exponents]  # of the errors of the mean and the covariance of self-attention's outputs
    distances: np.ndarray  # from the limit, for Gaussian tokens, (horizons, sizes, seeds)
    plain_mean_exponents: np.ndarray  # by horizon, of the distance from the tokens' plain mean, which is not the limit
    variance_ratios: np.ndarray  # the measured variance over the predicted one, for each fixed query
    heads: Exponents | None  # None if the pretrained model is not available


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Apply softmax attention without a scale to (repeats, tokens, dim) arrays."""
    q, k, v = (x[:, :, None].astype(np.float32) for x in (q, k, v))
    return np.asarray(Softmax(1)(q, k, v))[:, :, 0]


def distances(errors: list[np.ndarray]) -> list[float]:
    """Return the root mean square length of the (repeats, queries, dim) errors at each size."""
    return [np.sqrt(np.square(error).sum(2).mean()) for error in errors]


def fit_exponent(sizes: list[int], errors: list[np.ndarray]) -> float:
    return -np.polyfit(np.log(sizes), np.log(distances(errors)), 1)[0]


def gaussian_tokens(run: Run[Settings], horizon: float, seed: int) -> Row:
    """The tokens are standard normal, and are their own keys and values. The limit for a query q is then q."""
    settings, rng = run.settings, run.rng(horizon, seed)
    q = horizon * SPECTRUM * rng.standard_normal((settings.repeats, settings.queries, len(SPECTRUM)))
    tokens = [rng.standard_normal((settings.repeats, size, len(SPECTRUM))) for size in settings.sizes]
    errors = [attend(q, x, x) - q for x in tokens]
    return {
        "exponent": fit_exponent(settings.sizes, errors),
        "untilted": fit_exponent(settings.sizes, [error + q for error in errors]),
        "n": settings.sizes,
        "distance": distances(errors),
    }


def output_moments(run: Run[Settings], horizon: float, seed: int) -> Row:
    """The authors' experiment: self-attention with the scores x A y / sqrt(dim), where A is random and of norm H.

    For standard normal tokens the limit maps x to x A / sqrt(dim), which gives the mean and covariance to compare with.
    """
    settings, rng = run.settings, run.rng("moments", horizon, seed)
    matrix = np.matmul(*rng.standard_normal((2, MOMENT_DIM, MOMENT_DIM)))
    matrix *= horizon / np.linalg.norm(matrix, 2) / MOMENT_DIM**0.5
    errors: dict[str, list[np.ndarray]] = {name: [] for name in MOMENTS}
    for size in settings.moment_sizes:
        x = rng.standard_normal((settings.moment_repeats, size, MOMENT_DIM))
        out = attend(x @ matrix, x, x)
        gaps = np.array([np.cov(each.T, bias=True) for each in out]) - matrix.T @ matrix
        errors["mean"].append(out.mean(1, keepdims=True))
        errors["covariance"].append(gaps.reshape(len(x), 1, -1))
    return {name: fit_exponent(settings.moment_sizes, errors[name]) for name in MOMENTS}


def fixed_query(run: Run[Settings], deviation: float, seed: int) -> Row:
    """For a scalar query t, the paper predicts that the output has the variance (1 + t^2) exp(t^2) / n."""
    x = run.rng("fixed", deviation, seed).standard_normal((run.settings.draws, FIXED_QUERY_TOKENS, 1), np.float32)
    variance = np.square(attend(np.full_like(x[:, :1], deviation), x, x) - deviation).mean()
    return {"variance_ratio": variance * FIXED_QUERY_TOKENS / ((1 + deviation**2) * np.exp(deviation**2))}


def pretrained_heads(run: Run[Settings]) -> Row:
    """The text's tokens are the distribution, so attention over all of them is exactly the limit."""
    settings, rows = run.settings, []
    heads = pretrained.head_inputs(str(settings.model), pretrained.read_text(settings.text), settings.tokens)
    for head, (q, k, v) in enumerate(heads):
        horizon = np.linalg.eigvals(np.cov(q.T) @ np.cov(k.T)).real.max() ** 0.5
        for seed in run.seeds(SEEDS):
            rng = run.rng("text", head, seed)
            queries = rng.choice(q, (16, 32))
            limit = attend(queries.reshape(1, -1, q.shape[1]), k[None], v[None]).reshape(queries.shape)
            samples = [rng.integers(len(k), size=(16, size)) for size in settings.text_sizes]
            errors = [attend(queries, k[sample], v[sample]) - limit for sample in samples]
            exponent = fit_exponent(settings.text_sizes, errors)
            rows.append({"head": head, "seed": seed, "horizon": horizon, "exponent": exponent})
    return {name: [row[name] for row in rows] for name in rows[0]}


def measure(run: Run[Settings]) -> Measurements:
    settings, seeds = run.settings, run.seeds(SEEDS)
    pretrained.read_text(settings.text)  # first, so that a bad file is refused before any work
    gaussian = run.sweep(gaussian_tokens, grid(horizon=settings.horizons, seed=seeds))
    moments = run.sweep(output_moments, grid(horizon=settings.moment_horizons, seed=seeds))
    fixed = run.sweep(fixed_query, grid(deviation=[0.5, 1], seed=seeds))

    def by_seed(rows: list[Row], name: str) -> np.ndarray:
        return column(rows, name).reshape(-1, SEEDS)

    def exponents(rows: list[Row], name: str = "exponent") -> Exponents:
        return Exponents(by_seed(rows, "horizon")[:, 0], by_seed(rows, name))

    heads = None
    if settings.model and pretrained.has_tokenizer(settings.model):
        heads = exponents(run.sweep(pretrained_heads, [{}]))
    return Measurements(
        gaussian=exponents(gaussian),
        moments={name: exponents(moments, name) for name in MOMENTS},
        distances=np.array([column(gaussian, "distance", horizon=horizon).T for horizon in settings.horizons]),
        plain_mean_exponents=by_seed(gaussian, "untilted"),
        variance_ratios=by_seed(fixed, "variance_ratio"),
        heads=heads,
    )


def predicted_exponent(horizons: np.ndarray) -> np.ndarray:
    return 1 / (2 + 2 * horizons**2)


def judge(run: Run[Settings], measured: Measurements) -> None:
    model, gaussian, heads = run.settings.model, measured.gaussian, measured.heads
    first, last = run.settings.moment_horizons[0], run.settings.moment_horizons[-1]
    statement = (
        f"Median fall of the exponent b from H = {first:g} to {last:g} in {MOMENT_DIM} dimensions, for the outputs' "
        "mean or covariance, whichever falls less"
    )
    falls = np.min([found.fitted[0] - found.fitted[-1] for found in measured.moments.values()], 0)
    run.claim(statement, median(falls), ">", 0, "paper", source="no fall")

    errors = median(np.abs(measured.variance_ratios - 1).max(0))
    statement = "Median relative error of the variance (1 + t^2) exp(t^2) / n, at the worse of two fixed queries t"
    source = "the paper's formula is a limit; the tolerance is chosen here, for finite n and sampling error"
    run.claim(statement, errors, "<=", 0.15, "paper", source=source)

    source = "the paper's exponent, 1 / (2 (1 + H^2))"
    margins = gaussian.fitted - predicted_exponent(gaussian.horizons)[:, None]
    statement = "Median exponent b on Gaussian tokens less its lower bound, at the horizon where that is least"
    least = np.median(margins, 1).argmin()
    known = f"at H = {gaussian.horizons[least]:g} the exponent equals the bound, within its sampling error"
    margin = median(margins[least])
    run.claim(statement, margin, ">=", 0, "paper", source=source, known=known if abs(margin.value) < 0.01 else None)

    statement = "Median exponent of convergence to a wrong limit, the tokens' plain mean, at the largest horizon"
    source = "chosen here, as a rate at which the distance hardly falls"
    run.claim(statement, median(measured.plain_mean_exponents[-1]), "<", 0.01, "control", source=source)

    statement = "Median rank correlation between the horizon and the exponent b, over"
    if heads is None:
        reason = f"{model} could not be loaded; it needs the extra hub" if model else "no model is set"
        statement, correlation = f"{statement} a pretrained model's heads ({reason})", None
    else:
        statement = f"{statement} the heads of {model}"
        correlation = median([spearmanr(heads.horizons, fitted).statistic for fitted in heads.fitted.T])
    run.claim(statement, correlation, "<", 0, "extension", judged=heads is not None, source="no correlation")


def draw(run: Run[Settings], measured: Measurements) -> None:
    gaussian, heads = measured.gaussian, measured.heads
    by_size, by_horizon, by_head = run.figure(3, 1.1)
    for horizon, by_seed in zip(gaussian.horizons, measured.distances, strict=True):
        plots.median_and_range(by_size, run.settings.sizes, by_seed, f"H = {horizon:g}")
    by_size.set(xlabel="tokens n", ylabel="distance from the limit", xscale="log", yscale="log")
    by_size.set_title(f"Convergence on Gaussian tokens:\nmedian and range of {SEEDS} seeds")
    by_size.legend(ncols=2)

    plots.median_and_range(by_horizon, gaussian.horizons, gaussian.fitted, f"fitted: median and range of {SEEDS} seeds")
    horizons = np.geomspace(gaussian.horizons[0], gaussian.horizons[-1])
    by_horizon.plot(horizons, predicted_exponent(horizons), marker="", label="1 / (2 (1 + H^2))")
    by_horizon.set_title("Exponent on Gaussian tokens")
    by_horizon.legend()
    if heads is None:
        by_head.set_title("No pretrained model was measured")
    else:
        middle = np.median(heads.fitted, 1)
        ranges = [middle - heads.fitted.min(1), heads.fitted.max(1) - middle]
        by_head.errorbar(heads.horizons, middle, ranges, linestyle="", elinewidth=0.5)
        by_head.set_title(f"Each head of {run.settings.model}, on text:\nmedian and range of {SEEDS} seeds")
    (by_moment,) = run.figure(name="moments")
    for name, found in measured.moments.items():
        plots.median_and_range(by_moment, found.horizons, found.fitted, f"error of the outputs' {name}")
    by_moment.set_title(f"Self-attention in {MOMENT_DIM} dimensions:\nmedian and range of {SEEDS} seeds")
    by_moment.legend()
    for axes in (by_horizon, by_head, by_moment):
        axes.set(xscale="log", xlabel="horizon H", ylabel="exponent b of the distance, n^-b")


LAPTOP = Settings(
    horizons=[0.1, 0.25, 0.5, 1, 2, 4],
    sizes=[64, 256, 1024, 4096, 16384],
    repeats=128,
    queries=64,
    moment_horizons=[0.1, 1, 2, 4, 8, 16],
    moment_sizes=[512, 1024, 2048, 4096],
    moment_repeats=6,
    model="distilbert/distilgpt2",
    text=None,
    tokens=8192,
    text_sizes=[16, 64, 256, 1024],
    draws=4096,
)
SMOKE = dataclasses.replace(
    LAPTOP,
    horizons=[0.5, 2],
    sizes=[16, 64],
    repeats=8,
    moment_horizons=[1],
    moment_sizes=[16, 64],
    model=None,
    draws=8,
)
PAPER = dataclasses.replace(
    LAPTOP,
    sizes=[4**power for power in range(3, 10)],
    moment_sizes=[1000, 3000, 10_000, 30_000],
    moment_repeats=200,
    model="openai-community/gpt2",
    tokens=2**15,
)

EXPERIMENT = Experiment(
    name="token-complexity",
    claim="Attention over n tokens approaches its infinite-token limit as n^-b, and b falls from 1/2 as the horizon H, "
    "the spread of the scores, grows.",
    paper="Bohbot, Letrouit, Peyré and Vialard, Token sample complexity of attention (2512.10656)",
    differs="The exponent 1 / (2 (1 + H^2)) is taken from a summary of the paper, and is tested as a lower bound on "
    "b. That test has fixed queries in 4 dimensions. The errors of the mean and the covariance in 50 dimensions "
    "follow the authors' code, whose H leaves out the scale of the scores, but on at most 4,096 tokens and against "
    "the exact limit. The pretrained model is a GPT-2. Its tokens are drawn from a text with replacement, and "
    "attended to without a causal mask. The text is Python's reference manual, unless the setting 'text' names a file.",
    scales={
        "smoke": Scale("5 s", SMOKE, judged=False),
        "laptop": Scale("50 s", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
