"""Copy random strings by looking up n-grams, at lengths that grow exponentially with n."""

import dataclasses

import numpy as np

from attnlab import rasp
from attnlab.attention import ExactMatch, Hardmax
from attnlab.experiments.programs.helpers import compiled
from attnlab.results import Estimate, Experiment, Row, Run, Scale, Stages, column, select, share

LETTERS = 4
# Two given n-grams are equal with probability LETTERS^-n, so some n-gram repeats with at most length^2 times that.
# The length 2^(n - 1) makes this bound 1/4 for every n.
FAILURE_BOUND = 0.25
UNION_BOUND = "the union bound length^2 / 4^n on a repeated n-gram, derived here"
HARD, EXACT, SHORT, WINDOW = "hard attention", "exact match", "n-grams 3 shorter", "window of half the string"


@dataclasses.dataclass(frozen=True)
class Settings:
    ngrams: dict[str, list[int]]  # for each kind of model, the values of n; the string's length is 2^(n - 1)
    strings: dict[str, int]  # for each kind of model, the number of strings at each length


def copy_strings(run: Run[Settings], model: str, n: int) -> Row:
    length, count = 2 ** (n - 1), run.settings.strings[model]
    strings = run.rng(n).integers(0, LETTERS, (count, length))
    n -= 3 * (model == SHORT)
    # Each half starts with n separators. Every next token of the second half is predicted from the correct prefix,
    # which gives the same verdict on a string as generating it would.
    tokens = np.tile(np.pad(strings, ((0, 0), (n, 0)), constant_values=LETTERS), 2)[:, :-1]
    program = rasp.library.ngram_copy(n, window=length // 2 if model == WINDOW else None)
    kernel = ExactMatch() if model in (EXACT, WINDOW) else Hardmax()
    transformer = rasp.compile(program, LETTERS + 1, tokens.shape[1], kernel)
    failed = (rasp.read(transformer, tokens)[:, -length:] != strings).any(1)
    ngrams = [[tuple(string[start : start + n]) for start in range(length - n)] for string in strings.tolist()]
    repeats = np.array([len(set(each)) < len(each) for each in ngrams])
    return {
        "length": length,
        "strings": count,
        "failures": failed.sum(),
        "strings_without_repeat": (~repeats).sum(),
        "failures_without_repeat": (failed & ~repeats).sum(),
        **compiled.sizes(transformer),
    }


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(copy_strings, [{"model": model, "n": n} for model, ns in run.settings.ngrams.items() for n in ns])


def failure_rates(rows: list[Row], model: str) -> list[Estimate]:
    return [share(np.arange(row["strings"]) < row["failures"]) for row in select(rows, model=model)]


def judge(run: Run[Settings], rows: list[Row]) -> None:
    run.check("at most two layers attend", column(rows, "attending_layers", model=HARD).max() <= 2)
    statement = "Highest rate of failure under hard attention at the lengths 2^(n - 1)"
    highest = max(failure_rates(rows, HARD), key=lambda rate: rate.value)
    run.claim(statement, highest, "<=", FAILURE_BOUND, "paper", source=UNION_BOUND)
    whole = select(rows, model=HARD) + select(rows, model=EXACT)
    statement = (
        f"Wrong copies of {column(whole, 'strings_without_repeat').sum():,} random strings with no repeated n-gram "
        f"and up to {column(whole, 'length').max():,} letters"
    )
    wrong = column(whole, "failures_without_repeat").sum()
    run.claim(statement, wrong, "==", 0, "paper", judged=True, source=compiled.EXACT)
    for model in (model for model in (SHORT, WINDOW) if model in run.settings.ngrams):
        statement = f"Lowest rate of failure with {'a ' * (model == WINDOW)}{model}"
        lowest = min(failure_rates(rows, model), key=lambda rate: rate.value)
        run.claim(statement, lowest, ">", FAILURE_BOUND, "control", source=UNION_BOUND)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    rate_axes, size_axes = run.figure(2)
    for number, model in enumerate(run.settings.ngrams):
        lengths, widths = column(rows, "length", model=model), column(rows, "width", model=model)
        rates, lowest, highest = np.transpose(
            [[rate.value, *(rate.interval or ())] for rate in failure_rates(rows, model)]
        )
        rate_axes.errorbar(
            lengths, rates, [rates - lowest, highest - rates], label=model, capsize=2, marker="os^D"[number]
        )
        if model in (HARD, EXACT):
            size_axes.plot(lengths, widths, label=model, color=f"C{number}")
    rate_axes.axhline(FAILURE_BOUND, color="0.4", linestyle=":", label="union bound")
    rate_axes.set(ylabel="share of strings copied wrongly", title="Failures to copy, with 95% intervals")
    size_axes.set(ylabel="width of the stream", ylim=(0, None), title="Width of the compiled copier")
    for axes in (rate_axes, size_axes):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("letters in the string")
        axes.legend(fontsize=8)


LAPTOP = Settings(
    ngrams={HARD: [4, 5, 6, 7, 8], EXACT: [10, 12, 14], SHORT: [6, 8], WINDOW: [5, 7]},
    strings={HARD: 256, EXACT: 16, SHORT: 64, WINDOW: 64},
)
SMOKE = Settings(ngrams={HARD: [3], SHORT: [5]}, strings={HARD: 16, SHORT: 16})
PAPER = Settings(
    ngrams={HARD: [4, 6, 8, 10], EXACT: [12, 14, 16], SHORT: [6, 8, 10], WINDOW: [6, 8, 10]},
    strings={HARD: 1024, EXACT: 32, SHORT: 256, WINDOW: 256},
)

EXPERIMENT = Experiment(
    name="copy-lookup",
    claim="Two rounds of attention copy strings whose length is exponential in the number of heads, by n-gram lookup.",
    paper="Jelassi et al., Repeat after me: transformers are better than state space models at copying (2402.01032)",
    differs="The paper's transformer has two layers. Under hard attention this one has two layers that attend, and "
    "further layers that only apply an MLP. The longer strings run under exact match, where up to seven layers attend. "
    "It uses digits of the position, and n separators before each half. The paper's lower bound on every model with a "
    "fixed state is not tested: the window is one such model, as a control.",
    scales={
        "smoke": Scale("6 s", SMOKE, judged=False),
        "laptop": Scale("30 s", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
