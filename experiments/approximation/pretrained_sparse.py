"""Swap sparse kernels into every layer of a pretrained language model, and measure its perplexity and its recall.

Each passage is a stretch of text with a few facts planted near its start, and a question about each at its end. The
perplexity is that of the text's own tokens. A fact counts as recalled if greedy decoding would give all of its answer.

The default text is chapters 1 to 5 of Jane Austen's Persuasion (1818). It is in the public domain, and
comes from Project Gutenberg through Julia Silge's package janeaustenr.
"""

import dataclasses
import time
from typing import Any

import jax
import numpy as np
import optax

from attnlab import Transformer
from attnlab.attention import Anna, HashedSoftmax, Softmax
from attnlab.experiments.approximation.helpers import planted_facts, pretrained
from attnlab.experiments.approximation.helpers.top_k import TopK
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, select, share

DENSE, HASHED, NO_CORRECTION, NO_CENTRE = "dense", "HashedSoftmax", "without the correction", "without centring"
WINDOW, TOP_K, ANNA = "sinks and a window alone", "exact top-k", "Anna"
REPEATED = (HASHED, NO_CORRECTION, NO_CENTRE, WINDOW, TOP_K)
MAX_SHARE, MAX_RATIO, MIN_KEPT = 0.15, 1.05, 0.9
GOAL = "this project's goal: perplexity within 5% of dense attention's, at 15% of the keys"
NO_GAIN = "1 would be no difference"


@dataclasses.dataclass(frozen=True)
class Settings:
    model: str | None  # a hub name or a folder, or None for a small untrained Llama on the text's bytes
    text: str | None  # a text file, or None for Persuasion
    length: int  # of a passage
    facts: int  # in each passage
    passages: int
    hashes: int  # of `HashedSoftmax` and its ablations
    window: int  # the same; there are always 4 sinks
    # For each method its tables, its window, its percentage of the keys, or the hashes of Anna's 8 tables. The first
    # size of a method in REPEATED runs on every passage, and all others on the first passage.
    sizes: dict[str, list[int]]


def make_kernel(settings: Settings, method: str, size: int) -> Softmax | HashedSoftmax | Anna:
    if method == DENSE:
        return Softmax()
    if method == TOP_K:
        return TopK(size / 100)
    if method == ANNA:
        return Anna(8, size)
    if method == WINDOW:
        return HashedSoftmax(0, window=size)
    ablation = {"centre": method != NO_CENTRE, "correct": method != NO_CORRECTION}
    return HashedSoftmax(size, settings.hashes, window=settings.window, **ablation)


def read_text(settings: Settings) -> str:
    return pretrained.read_text(settings.text or pretrained.PERSUASION)


def count_keys(kernel: Softmax | HashedSoftmax | Anna, q: jax.Array, k: jax.Array, rng: jax.Array | None) -> float:
    """Return the mean number of keys that a query of one layer scores, or for `Anna`, averages."""
    if isinstance(kernel, Anna):  # With these settings the two kernels choose the same keys.
        kernel = HashedSoftmax(kernel.tables, kernel.hashes, sinks=0, window=0, centre=False, collisions=1)
    if isinstance(kernel, HashedSoftmax):
        return float(np.mean(kernel.keys_scored(q, k, causal=True, rng=rng)))
    visible = np.arange(1, q.shape[1] + 1)
    return float(np.ceil(visible * (kernel.share if isinstance(kernel, TopK) else 1)).mean())


def score(model: Transformer, kernel: Softmax | HashedSoftmax | Anna, passage: planted_facts.Passage, seed: int) -> Row:
    model, rng, tokens = model.with_attention(kernel), jax.random.key(seed), passage.tokens
    start = time.perf_counter()
    trace = model.trace(tokens[None], maps=False, heads=True, coverage=False, rng=rng)
    jax.block_until_ready(trace.logits)
    seconds = time.perf_counter() - start
    losses = np.asarray(optax.softmax_cross_entropy_with_integer_labels(trace.logits[0, :-1], tokens[1:]), float)
    is_right = np.asarray(trace.logits[0, :-1].argmax(-1)) == tokens[1:]
    keys = [
        count_keys(kernel, q, k, layer.kernel_rng(rng, number))
        for number, (layer, q, k) in enumerate(zip(model.layers, trace.queries, trace.keys, strict=True))
    ]
    return {
        "share": np.mean(keys) / ((len(tokens) + 1) / 2),
        "perplexity": np.exp(losses[passage.is_text[1:]].mean()),
        "recalled": [bool(is_right[answer - 1].all()) for answer in passage.answers],
        "seconds": seconds,
    }


def run_passage(run: Run[Settings], method: str, size: int, passage: int) -> Row:
    settings = run.settings
    model, encode = pretrained.load_language_model(settings.model)
    planted = planted_facts.plant(
        encode, read_text(settings), passage, settings.length, settings.facts, run.rng(passage)
    )
    return score(model, make_kernel(settings, method, size), planted, run.seeds(settings.passages)[passage])


def measure(run: Run[Settings]) -> list[Row]:
    settings, cells = run.settings, []
    read_text(settings)  # first, so that a bad file is refused before the model is loaded
    for method, sizes in ({DENSE: [0]} | settings.sizes).items():
        for size in sizes:
            passages = settings.passages if method in (DENSE, *REPEATED) and size == sizes[0] else 1
            # The last passage comes first, so that a text that is too short is refused at once.
            cells += grid(method=[method], size=[size], passage=range(passages)[::-1])
    return sorted(run.sweep(run_passage, cells), key=lambda row: row["passage"])


def repeated(settings: Settings, rows: list[Row], method: str, name: str) -> np.ndarray:
    """Return one value for each passage, at the method's first size."""
    return column(rows, name, method=method, size=settings.sizes.get(method, [0])[0])


def recalls(settings: Settings, rows: list[Row], method: str) -> np.ndarray:
    """Return one outcome for each fact of each passage."""
    return repeated(settings, rows, method, "recalled").ravel()


def hashing_cost(settings: Settings) -> str:
    planes = settings.sizes[HASHED][0] * settings.hashes
    return f"each query and each key meets {planes:,} hash planes, and a dense query {settings.length // 2:,} keys"


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings, judged = run.settings, run.settings.model is not None
    perplexity = {method: repeated(settings, rows, method, "perplexity") for method in (DENSE, *REPEATED)}
    shares = {method: repeated(settings, rows, method, "share") for method in REPEATED}

    scored = np.median(shares[HASHED])
    statement = f"Median ratio of HashedSoftmax's perplexity, at {scored:.1%} of the keys, to dense attention's"
    ratios, is_sparse = perplexity[HASHED] / perplexity[DENSE], bool(scored <= MAX_SHARE)
    run.claim(statement, median(ratios), "<=", MAX_RATIO, "extension", judged=judged and is_sparse, source=GOAL)
    for method in (WINDOW, NO_CORRECTION):
        statement = f"Median ratio of the perplexity ({method}, {np.median(shares[method]):.1%} of the keys) to its own"
        ratios = perplexity[method] / perplexity[HASHED]
        run.claim(statement, median(ratios), ">", 1, "control", judged=judged, source=NO_GAIN)

    kept, uncorrected, by_top_k, by_window = (
        recalls(settings, rows, method)[recalls(settings, rows, DENSE)]
        for method in (HASHED, NO_CORRECTION, TOP_K, WINDOW)
    )
    statement = f"Of the {len(kept)} planted facts that dense attention recalls, the share that HashedSoftmax recalls"
    options: dict[str, Any] = {"judged": judged and kept.size > 0, "source": "chosen here to mean nearly all"}
    known = (
        f"hashing loses them, and not sparsity: {TOP_K} recalls {by_top_k.sum()} of these facts with "
        f"{np.median(shares[TOP_K]):.0%} of the keys. The same hashes recall {uncorrected.sum()} {NO_CORRECTION}, "
        f"and {WINDOW} recall {by_window.sum()}"
    )
    run.claim(statement, share(kept) if kept.size else None, ">=", MIN_KEPT, "extension", **options, known=known)
    # One passage of each method includes the compilation, which widens the interval and leaves the median alone.
    ratios = repeated(settings, rows, HASHED, "seconds") / repeated(settings, rows, DENSE, "seconds")
    statement = f"Median ratio of HashedSoftmax's time for {settings.length:,} tokens to dense attention's"
    run.claim(
        statement, median(ratios), "<", 1, "extension", judged=judged, source=NO_GAIN, known=hashing_cost(settings)
    )


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings, (curve_axes, ratio_axes, recall_axes) = run.settings, run.figure(3, 1.1)
    colours = {method: f"C{number}" for number, method in enumerate(settings.sizes)} | {DENSE: "0.3"}
    dense = repeated(settings, rows, DENSE, "perplexity")
    anna_axes = curve_axes.inset_axes((0.6, 0.6, 0.37, 0.3), title=ANNA)
    for method in settings.sizes:
        own = sorted(select(rows, method=method, passage=0), key=lambda row: row["share"])
        axes = anna_axes if method == ANNA else curve_axes
        axes.plot(column(own, "share"), column(own, "perplexity"), color=colours[method], label=method)
    anna_axes.tick_params(labelsize=7)
    curve_axes.axhline(dense[0], color=colours[DENSE], linestyle="--", label=DENSE)
    curve_axes.axhline(MAX_RATIO * dense[0], color="0.4", linestyle=":", label="5% above dense")
    curve_axes.set(xlabel="share of the visible keys scored", ylabel="perplexity")
    curve_axes.set_title(f"{settings.model or 'An untrained model'}\n(first passage, {settings.length:,} tokens)")
    curve_axes.figure.legend(*curve_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=8)

    for place, method in enumerate(REPEATED):
        ratios = repeated(settings, rows, method, "perplexity") / dense
        ratio_axes.plot(ratios, [place] * len(ratios), "o", color=colours[method], alpha=0.6)
        interval = median(ratios).interval or (np.nan, np.nan)
        ratio_axes.plot(interval, [place + 0.2] * 2, "-", marker="|", color=colours[method])
    labels = [f"{method}\n{np.median(repeated(settings, rows, method, 'share')):.1%} of keys" for method in REPEATED]
    ratio_axes.set_yticks(range(len(REPEATED)), labels, fontsize=8)
    ratio_axes.axvline(MAX_RATIO, color="0.4", linestyle=":")
    ratio_axes.set(xlabel="perplexity / dense perplexity", ylim=(len(REPEATED) - 0.5, -0.5))
    ratio_axes.set_title("Perplexity of each passage,\nand the median's 95% interval")

    for place, method in enumerate((DENSE, *REPEATED)):
        estimate = share(recalls(settings, rows, method))
        recall_axes.plot(estimate.value, place, "o", color=colours[method])
        recall_axes.plot(estimate.interval or (), [place] * 2, "-", marker="|", color=colours[method])
    recall_axes.set_yticks(range(1 + len(REPEATED)), (DENSE, *REPEATED), fontsize=8)
    recall_axes.set(xlabel="share recalled, with 95% interval", xlim=(-0.05, 1.05), ylim=(len(REPEATED) + 0.5, -0.5))
    recall_axes.set_title(f"Recall of {settings.facts * settings.passages} facts,\nplanted far back")


LAPTOP = Settings(
    model="HuggingFaceTB/SmolLM2-135M",
    text=None,
    length=2048,
    facts=6,
    passages=6,
    hashes=9,
    window=88,
    sizes={
        HASHED: [120, 50, 200],
        NO_CORRECTION: [120],
        NO_CENTRE: [120, 400],
        WINDOW: [156, 88, 256],
        TOP_K: [15, 5],
        ANNA: [4, 7],
    },
)
SMOKE = Settings(None, None, 256, 1, 1, 3, 8, {method: [4] for method in LAPTOP.sizes})
# A median needs six passages, and the text holds six of this length.
PAPER = dataclasses.replace(LAPTOP, length=2688, hashes=10)

EXPERIMENT = Experiment(
    name="pretrained-sparse",
    claim="Without any training, HashedSoftmax can replace softmax in every layer of a language model, at a small cost "
    "in perplexity, and still find facts far back in the text.",
    paper="Chen et al., MagicPIG: LSH sampling for efficient LLM generation (2410.16179)",
    differs="The paper speeds up decoding, in models such as Llama-3.1-8B and on far longer inputs. Here a small model "
    "is sparse at every layer and every position, so all claims are extensions. The sizes "
    "were chosen on other chapters of the book. Hashing and top-k's search over all keys are not counted as scoring. "
    "Each ablation keeps the 120 tables. Without centring, 400 tables reach about the same share and perplexity on the "
    "first passage, so centring saves tables more than keys. "
    "The interval of the recall treats the facts of one passage as independent.",
    scales={"smoke": Scale("15 s", SMOKE), "laptop": Scale("6 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
