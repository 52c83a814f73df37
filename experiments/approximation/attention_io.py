"""Count the words that attention moves between slow memory and a fast memory of M words, for n tokens of dimension d.

Three algorithms run on one simulated machine: one stores the scores, one tiles them as FlashAttention does, and one
replaces exp by a polynomial. Every algorithm must move 4 n d words, to read its input and write its output.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from attnlab.attention import Linear, Softmax, Taylor
from attnlab.experiments.approximation.helpers import transfers
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots, select

NAIVE, TILED, POLYNOMIAL = "naive", "tiled", "polynomial"
LABELS = {NAIVE: "naive: stores the scores", TILED: "tiled, as FlashAttention", POLYNOMIAL: "polynomial (approximate)"}
TOLERANCE = 0.25
TILED_LAW = "n^2 d^2 / M for M >= d^2 (Saha and Ye)"


@dataclasses.dataclass(frozen=True)
class Settings:
    dim: int
    degree: int  # of the polynomial
    lengths: list[int]  # the values of n, at the fast memory `memory`
    memory: int
    memories: list[int]  # the values of M, at the length `length`
    length: int
    score_bounds: list[float]  # in increasing order; the transfers are counted at the first


def run_algorithm(run: Run[Settings], algorithm: str, length: int, memory: int, score_bound: float) -> Row:
    """Run one algorithm on queries and keys of squared length `score_bound`, and values between -1 and 1."""
    settings, rng = run.settings, run.rng(length)
    q, k = rng.standard_normal((2, length, settings.dim))
    q, k = (x * score_bound**0.5 / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
    v = rng.uniform(-1, 1, (length, settings.dim))
    algorithms: dict[str, Callable[..., np.ndarray]] = {
        NAIVE: transfers.naive,
        TILED: transfers.tiled,
        POLYNOMIAL: functools.partial(transfers.polynomial, degree=settings.degree),
    }
    machine = transfers.FastMemory(memory)
    out = algorithms[algorithm](machine, q, k, v)

    queries, keys, values = (x[None, :, None].astype(np.float32) for x in (q, k, v))
    kernel = Linear(Taylor(settings.degree, 1)) if algorithm == POLYNOMIAL else Softmax(1)
    with jax.default_matmul_precision("highest"):
        exact, own = (np.asarray(each(queries, keys, values))[0, :, 0] for each in (Softmax(1), kernel))
    run.check(f"The {algorithm} algorithm computes the output of its kernel", np.allclose(out, own, atol=1e-4))
    return {"transfers": machine.transfers, "error": np.linalg.norm(out - exact) / np.linalg.norm(exact)}


def measure(run: Run[Settings]) -> list[Row]:
    settings = run.settings
    sizes = {(n, settings.memory) for n in settings.lengths} | {(settings.length, m) for m in settings.memories}
    cells = [
        {"algorithm": algorithm, "length": length, "memory": memory, "score_bound": settings.score_bounds[0]}
        for algorithm in LABELS
        for length, memory in sorted(sizes)
    ]
    larger = settings.score_bounds[1:]
    cells += grid(algorithm=[POLYNOMIAL], length=[settings.length], memory=[settings.memory], score_bound=larger)
    return run.sweep(run_algorithm, cells)


def counts(run: Run[Settings], rows: list[Row], algorithm: str, varied: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of "length" or of "memory" while the other is fixed, and the transfers at each."""
    fixed = {"memory": run.settings.memory} if varied == "length" else {"length": run.settings.length}
    own = select(rows, algorithm=algorithm, score_bound=run.settings.score_bounds[0], **fixed)
    return column(own, varied), column(own, "transfers")


def polynomial_errors(run: Run[Settings], rows: list[Row]) -> np.ndarray:
    return column(rows, "error", algorithm=POLYNOMIAL, length=run.settings.length, memory=run.settings.memory)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    def exponent(algorithm: str, varied: str) -> float:
        sizes, words = counts(run, rows, algorithm, varied)
        return float(np.polyfit(np.log(sizes), np.log(words), 1)[0])

    source = f"{TILED_LAW}; the margin, chosen here, is half the way from 1 / M to the 1 / sqrt(M) of a matrix product"
    distance = max(abs(exponent(TILED, "length") - 2), abs(exponent(TILED, "memory") + 1))
    statement = "Larger distance of the exponents of n and M in the transfers of tiled attention from 2 and -1"
    run.claim(statement, distance, "<", TOLERANCE, "paper", source=source)
    statement = "Exponent of M in the transfers of naive attention"
    run.claim(statement, exponent(NAIVE, "memory"), ">", TOLERANCE - 1, "control", source=source)

    statement = "Exponent of n in the transfers of polynomial attention"
    source = "almost linear in n (Sobczyk, Zouzias and Papp), with the same margin as for tiled attention"
    run.claim(statement, exponent(POLYNOMIAL, "length"), "<", 1 + TOLERANCE, "extension", source=source)
    errors, (lowest, *_, highest) = polynomial_errors(run, rows), run.settings.score_bounds
    statement, source = "Relative error of polynomial attention with scores up to", "chosen here to mean accurate"
    run.claim(f"{statement} {lowest:g}", errors[0], "<", 0.01, "extension", source=source)
    run.claim(f"{statement} {highest:g}", errors[-1], ">", 0.01, "control", source=source)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    by_length, by_memory, by_bound = run.figure(3, 1.15)
    for axes, varied in ((by_length, "length"), (by_memory, "memory")):
        for algorithm, label in LABELS.items():
            sizes, words = counts(run, rows, algorithm, varied)
            axes.loglog(sizes, words, label=label)
        lengths = sizes if varied == "length" else np.full(len(sizes), settings.length)
        axes.plot(sizes, 4 * lengths * settings.dim, ":", marker="", color="0.4", label="lower bound, 4 n d")
        plots.label_x_ticks(axes, sizes.tolist())
        axes.set_ylabel("words moved")
        plots.legend_below(axes, gap=0.17)
    by_length.set(xlabel="tokens n", title=f"Transfers at M = {settings.memory:,}, d = {settings.dim}")
    by_memory.set(xlabel="words of fast memory M", title=f"Transfers at n = {settings.length:,}, d = {settings.dim}")
    by_bound.loglog(settings.score_bounds, polynomial_errors(run, rows), color="C2", marker="^")
    plots.label_x_ticks(by_bound, settings.score_bounds)
    monomials = math.comb(settings.dim + settings.degree, settings.dim)
    by_bound.set(xlabel="bound on the scores", ylabel="relative distance from softmax attention")
    by_bound.set_title(f"Error of the polynomial\n(degree {settings.degree}, {monomials:,} monomials)")


LAPTOP = Settings(
    dim=8,
    degree=4,
    lengths=[256, 512, 1024, 2048, 4096],
    memory=2048,
    memories=[512, 1024, 2048, 4096, 8192],
    length=2048,
    score_bounds=[1, 2, 4, 8],
)
SMOKE = Settings(
    dim=2, degree=4, lengths=[32, 64, 128], memory=32, memories=[16, 32, 64, 128], length=128, score_bounds=[0.5, 8]
)
PAPER = dataclasses.replace(
    LAPTOP, dim=16, lengths=[2048, 4096, 8192, 16384], memory=2**14, memories=[2**11, 2**14, 2**17], length=16384
)

EXPERIMENT = Experiment(
    name="attention-io",
    claim="Tiled attention moves about n^2 / M words through a fast memory of size M, and polynomial attention with "
    "bounded scores moves a number that is linear in n.",
    paper="Sobczyk, Zouzias and Papp, Approaching I/O-optimality for approximate attention (2605.23751); Saha and Ye, "
    "The I/O complexity of attention (2402.07443)",
    differs="The transfers are counted on a simulated machine, and nothing is timed. The algorithms are derived here "
    "from the abstracts. The polynomial is Taylor's at a fixed degree, so its error does not fall as n grows. Of the "
    "lower bounds, only 4 n d is used, and fast memories below d^2 are not tested.",
    scales={"smoke": Scale("4 s", SMOKE), "laptop": Scale("20 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
