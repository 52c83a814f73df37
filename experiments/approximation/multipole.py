"""Compare approximations of softmax on the heads of a pretrained model, at an equal share of the keys scored.

Every kernel gets the queries, keys and values that the model computes with softmax. Each is run at several sizes, and
its error is interpolated at the shares that are compared. A centroid counts as a key.
"""

import dataclasses
from typing import Any

import numpy as np

from attnlab import InputError
from attnlab.attention import HashedSoftmax, Multipole, Softmax
from attnlab.experiments.approximation.helpers import pretrained
from attnlab.experiments.approximation.helpers.top_k import TopK
from attnlab.results import Experiment, Row, Run, Scale, Stages, grid, median, plots

MULTIPOLE, NO_CENTROIDS, HASHED = "Multipole", "Multipole without the centroids' weight", "HashedSoftmax"
TOP_K, WINDOW = "exact top-k", "sinks and a window alone"
RIVALS = (NO_CENTROIDS, HASHED, TOP_K, WINDOW)
KNOWN = {
    TOP_K: "Exact top-k searches all keys at no charge and keeps the best ones. Multipole keeps whole clusters, and is "
    "charged for its centroids."
}


@dataclasses.dataclass(frozen=True)
class Settings:
    model: str | None  # the hub name or folder of a model, or None for a small untrained one
    text: str | None  # a text file, or None for Python's reference manual
    length: int  # of a passage
    queries: int  # the last ones of a passage, on which errors and shares are measured
    heads: int  # drawn from all layers, anew for each passage
    passages: int
    shares: list[float]  # at which the kernels are compared
    multipole: dict[str, Any]  # the fields of `Multipole`, without its budget
    budgets: list[int]
    hashed: dict[str, Any]  # the fields of `HashedSoftmax`, without its tables
    tables: list[int]


def head_inputs(run: Run[Settings], passage: int) -> np.ndarray:
    """Return the queries, keys and values of random heads, on a passage that overlaps no other."""
    settings = run.settings
    model, encode = pretrained.load_language_model(settings.model)
    tokens = np.array(encode(pretrained.read_text(settings.text)))
    available = len(tokens) // settings.length
    if available < settings.passages:
        raise InputError(f"the text has {available} passages, not {settings.passages}: use a longer text")
    start = run.rng("passages").permutation(available)[passage] * settings.length
    trace = model.trace(tokens[None, start : start + settings.length], maps=False, heads=True)
    inputs = np.stack([np.concatenate(by_layer, 2) for by_layer in (trace.queries, trace.keys, trace.values)])
    return inputs[:, :, :, run.rng("heads", passage).permutation(inputs.shape[3])[: settings.heads]]


def compare_kernels(run: Run[Settings], passage: int) -> Row:
    settings, (q, k, v) = run.settings, head_inputs(run, passage)
    last = slice(-settings.queries, None)
    visible, exact = np.arange(1, settings.length + 1)[last], np.asarray(Softmax()(q, k, v, True))[0, last]
    multipoles = [Multipole(budget, **settings.multipole) for budget in settings.budgets]
    around = [0.8 * settings.shares[0], *settings.shares[1:-1], 1.1 * settings.shares[-1]]
    kernels: list[tuple[str, Multipole | HashedSoftmax | TopK]] = [
        *((MULTIPOLE, kernel) for kernel in multipoles),
        *((NO_CENTROIDS, dataclasses.replace(kernel, centroids=False)) for kernel in multipoles),
        *((HASHED, HashedSoftmax(tables, **settings.hashed)) for tables in settings.tables),
        *((TOP_K, TopK(share)) for share in around),
        *((WINDOW, HashedSoftmax(0, window=int(share * visible.mean()))) for share in around),
    ]
    shares, errors = [], []
    for _, kernel in kernels:
        if isinstance(kernel, TopK):
            shares.append(np.ceil(kernel.share * visible).mean() / visible.mean())
        else:
            shares.append(np.asarray(kernel.keys_scored(q, k, True))[..., last].mean() / visible.mean())
        difference = np.asarray(kernel(q, k, v, True))[0, last] - exact
        errors.append(np.mean(np.linalg.norm(difference, axis=(0, 2)) / np.linalg.norm(exact, axis=(0, 2))))
    return {"method": [method for method, _ in kernels], "share": shares, "error": errors}


def measure(run: Run[Settings]) -> list[Row]:
    pretrained.read_text(run.settings.text)  # first, so that a bad file is refused before the model is loaded
    return run.sweep(compare_kernels, grid(passage=range(run.settings.passages)))


def curves(rows: list[Row], method: str) -> np.ndarray:
    """Return a method's shares and errors, of shape (2, passages, sizes)."""
    own = np.array(rows[0]["method"]) == method
    return np.array([[row[name] for row in rows] for name in ("share", "error")])[:, :, own]


def errors_at(rows: list[Row], method: str, shares: list[float]) -> np.ndarray:
    """Interpolate the logarithm of each passage's error at `shares`. A share outside the measured ones gives NaN."""
    return np.exp([np.interp(shares, x, np.log(y), np.nan, np.nan) for x, y in zip(*curves(rows, method), strict=True)])


def ratios(run: Run[Settings], rows: list[Row], rival: str) -> np.ndarray:
    return errors_at(rows, MULTIPOLE, run.settings.shares) / errors_at(rows, rival, run.settings.shares)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    shares, judged = ", ".join(f"{share:.0%}" for share in run.settings.shares), run.settings.model is not None
    for rival in RIVALS:
        statement = f"Median ratio of Multipole's error to that of {rival}, at the worst of the shares {shares}"
        estimate, origin = median(ratios(run, rows, rival).max(1)), "control" if rival == WINDOW else "extension"
        run.claim(
            statement, estimate, "<", 1, origin, judged=judged, source="1 would be no gain", known=KNOWN.get(rival)
        )


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    error_axes, ratio_axes = run.figure(2, 1.4)
    for method in (MULTIPOLE, *RIVALS):
        shares, errors = curves(rows, method)
        plots.median_and_range(error_axes, np.median(shares, 0), errors.T, method)
    error_axes.set(
        yscale="log", xlabel="share of the keys scored, centroids included", ylabel="relative error of a head"
    )
    model = settings.model or "an untrained model"
    error_axes.set_title(f"Distance from softmax in {model}\n(median and range of {settings.passages} passages)")
    for number, rival in enumerate(RIVALS, 1):
        for place, by_passage in enumerate(ratios(run, rows, rival).T):
            x, colour = place + 0.2 * (number - 2.5), f"C{number}"
            ratio_axes.plot([x] * len(by_passage), by_passage, ".", alpha=0.6, color=colour)
            ratio_axes.plot([x + 0.05] * 2, median(by_passage).interval or (np.nan,) * 2, "-", marker="_", color=colour)
    ratio_axes.axhline(1, color="0.4", linestyle=":")
    ratio_axes.set_xticks(range(len(settings.shares)), [f"{share:.0%}" for share in settings.shares])
    ratio_axes.set(yscale="log", xlabel="share of the keys scored", ylabel="ratio; below 1, Multipole is better")
    ratio_axes.set_title("Multipole's error over each rival's\n(each passage, and the median's 95% interval)")
    error_axes.figure.legend(loc="outside lower center", ncols=3, fontsize=8)


LAPTOP = Settings(
    model="distilbert/distilgpt2",
    text=None,
    length=1024,
    queries=256,
    heads=12,
    passages=9,
    shares=[0.2, 0.3, 0.4],
    multipole={"block": 128, "clusters": 8, "window": 16},
    budgets=[32, 128, 288],
    hashed={"hashes": 8, "window": 64},
    tables=[24, 96, 384],
)
SMOKE = dataclasses.replace(
    LAPTOP,
    model=None,
    length=96,
    queries=8,
    passages=1,
    shares=[0.5],
    multipole={"block": 16, "window": 4},
    budgets=[8],
    tables=[8],
)
PAPER = dataclasses.replace(LAPTOP, model="openai-community/gpt2-large", heads=144, passages=25)

EXPERIMENT = Experiment(
    name="multipole",
    claim="Scoring the best clusters of keys exactly and the others by their centroids approximates softmax better "
    "than dropping the others.",
    paper="Hooper et al., Multipole attention for efficient long context reasoning (2506.13059)",
    differs="The paper scores the answers of large reasoning models on long inputs. Here the measure is the error of "
    "single heads of a GPT-2 on 1,024 tokens, so every claim is an extension. Clusters are formed once, in small "
    "blocks, and have one level. Centroids count as keys, whereas hashing and top-k's search over all keys are free.",
    scales={"smoke": Scale("10 s", SMOKE), "laptop": Scale("1 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
