"""Check that a hand-built softmax transformer of logarithmic depth solves k-hop, and needs its last layer."""

import dataclasses

import numpy as np

from attnlab import constructions, tasks
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots

LETTERS = 4
NO_ANSWER = LETTERS
ANY_ERROR = "one wrong answer shows that the weakened model is not exact"
EXACT = "the construction is exact"


@dataclasses.dataclass(frozen=True)
class Settings:
    max_hops: int  # a model is built for every k from 1 to this
    length: int  # letters in a string
    strings: int  # random strings; two hard ones are added


def make_strings(run: Run[Settings]) -> np.ndarray:
    """Return random strings with and without repeated letters, and two on which a match is hard to find."""
    rng, length = run.rng("strings"), run.settings.length
    shape = (run.settings.strings // 2, length)
    uniform = rng.integers(0, LETTERS, shape)
    without_repeats = rng.integers(1, LETTERS, shape).cumsum(1) % LETTERS
    constant = np.zeros(length, int)
    match_at_both_ends = np.pad(rng.integers(1, LETTERS, length - 2), 1)
    return np.vstack([uniform, without_repeats, constant, match_at_both_ends])


def labels(strings: np.ndarray, hops: int) -> np.ndarray:
    letters = np.asarray(tasks.khop_labels(strings, hops))
    return np.where(letters < 0, NO_ANSWER, letters)


def check_hops(run: Run[Settings], hops: int) -> Row:
    """The columns that start with "earlier" are those of the construction without its last layer."""
    strings = make_strings(run)
    model = constructions.khop(LETTERS, run.settings.length, hops)
    truth = labels(strings, hops)
    answers = np.asarray(model(strings).argmax(-1))
    truncated_answers = np.asarray(model.with_layers(model.config.layers - 1)(strings).argmax(-1))
    # The last layer adds the hops of the highest bit of k - 1. For k = 1 it adds the only hop.
    fewer_hops = hops - 2 ** max((hops - 1).bit_length() - 1, 0)
    answered = truth != NO_ANSWER
    return {
        "layers": model.config.layers,
        "width": model.config.width,
        "answered": answered.mean(),
        "error": (answers != truth).mean(),
        "error_answered": (answers != truth)[answered].mean(),
        "earlier_error": (truncated_answers != truth).mean(),
        "earlier_error_answered": (truncated_answers != truth)[answered].mean(),
        "earlier_hops": fewer_hops,
        "earlier_error_at_its_hops": (truncated_answers != labels(strings, fewer_hops)).mean(),
    }


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(check_hops, grid(hops=range(1, run.settings.max_hops + 1)))


def judge(run: Run[Settings], rows: list[Row]) -> None:
    layers, log_hops = column(rows, "layers"), np.log2(column(rows, "hops"))
    run.check("each model has at most 2 + ceil(log2 k) layers", (layers <= 2 + np.ceil(log_hops)).all())
    statement = (
        f"Highest error of the construction for any k from 1 to {run.settings.max_hops}, at all positions of "
        f"{run.settings.strings} random strings and two hard ones"
    )
    run.claim(statement, column(rows, "error").max(), "==", 0, "paper", source=EXACT)
    statement = "Lowest error for any k when the last layer is removed"
    run.claim(statement, column(rows, "earlier_error").min(), ">", 0, "control", source=ANY_ERROR)
    statement = "Most layers that this project's construction uses beyond the paper's 2 + floor(log2 k)"
    known = "This construction needs one more unless k is a power of two, which does not refute the theorem"
    extra = (layers - 2 - np.floor(log_hops)).max()
    run.claim(statement, extra, "<=", 0, "extension", source="the paper's theorem", known=known)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    max_hops = run.settings.max_hops
    errors, depth = run.figure(2)
    errors.plot(column(rows, "hops"), column(rows, "error_answered"), label="the construction")
    errors.plot(column(rows, "hops"), column(rows, "earlier_error_answered"), label="without its last layer")
    errors.axhline(1 - 1 / LETTERS, color="0.4", linestyle=":", label="chance")
    errors.set(xlabel="hops k", ylabel="error at positions with an answer", ylim=(-0.04, 1), title="Error on k-hop")
    errors.legend(loc="lower right", bbox_to_anchor=(1, 0.1))

    depth.plot(column(rows, "hops"), column(rows, "layers"), linestyle="", label="the construction")
    hops = np.geomspace(1, max_hops)
    depth.plot(hops, 2 + np.log2(hops), marker="", color="0.4", linestyle="--", label="2 + log2 k")
    depth.set(xscale="log", xlabel="hops k", ylabel="layers", title="Depth of the construction")
    plots.label_x_ticks(depth, [2**power for power in range(max_hops.bit_length())])
    depth.legend()


SMOKE = Settings(max_hops=4, length=32, strings=16)
LAPTOP = Settings(max_hops=64, length=384, strings=32)
PAPER = Settings(max_hops=256, length=2048, strings=128)

EXPERIMENT = Experiment(
    name="khop-construction",
    claim="A softmax transformer of 2 + ceil(log2 k) layers solves k-hop with no error.",
    paper="Sanford, Hsu and Telgarsky, Transformers, parallel computation, and logarithmic depth (2402.09268)",
    differs="The paper states floor(log2 k) + 2 layers, which is one fewer unless k is a power of two. Here the "
    "weights are explicit float32 matrices with one head per layer. Positions are binary codes, so the width grows as "
    "the logarithm of the length.",
    scales={"smoke": Scale("10 s", SMOKE), "laptop": Scale("30 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
