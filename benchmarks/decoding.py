"""The time of a new token and the size of the cache, against the context. Run it with `make bench`."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab import Config, Transformer, results
from attnlab.attention import Anna, Linear, Race, Softmax
from attnlab.cli import display
from attnlab.model import Rotary
from attnlab.results import cost
from benchmarks.harness import apart

PEER = "Softmax"
KERNELS: dict[str, Any] = {
    PEER: Softmax(),
    "Anna 8x24": Anna(),
    "Anna 8x8": Anna(8, 8),
    "Linear": Linear(),
    "Race": Race(),
}
TOKENS, REPEATS = 32, 7


def time_decoding(kernel: str, contexts: list[int], seed: int) -> dict[str, Any]:
    sizes: dict[str, Any] = {"vocab": 4096, "outputs": 64, "length": 1, "width": 128, "layers": 2, "heads": 2}
    model = Transformer(Config(**sizes, attention=KERNELS[kernel], positions=Rotary()), rngs=nnx.Rngs(seed))
    rng, caches = np.random.default_rng(seed), {}
    for context in contexts:
        caches[context] = model.prefill(rng.integers(4096, size=(1, context)), context + TOKENS * (REPEATS + 1))[1]

    def go_on(context: int) -> None:
        caches[context] = jax.block_until_ready(model.decode(caches[context], rng.integers(4096, size=(1, TOKENS))))[1]

    # The contexts take turns, so that a slow moment of the machine falls on all. The first turn compiles.
    turns = [[cost.median_seconds(functools.partial(go_on, n), 1)[1] for n in contexts] for _ in range(REPEATS + 1)]
    seconds = np.median(turns[1:], 0) / TOKENS
    return {"context": contexts, "seconds": seconds.tolist(), "bytes": [cache.nbytes for cache in caches.values()]}


def measure(run: results.Run, kernel: str) -> dict[str, Any]:
    return apart(time_decoding, kernel=kernel, contexts=run.settings.contexts, seed=run.seed)


def compare(run: results.Run) -> None:
    rows, contexts = run.sweep(measure, results.grid(kernel=KERNELS)), run.settings.contexts
    table, (left, right) = display.table("kernel", "context", "us a token", "x Softmax", "cache KiB"), run.figure(2)
    for row in rows:
        name, growth = row["kernel"], row["seconds"][-1] / row["seconds"][0]
        statement = f"{name}: a token's time after {contexts[-1]:,} tokens, over that after {contexts[0]:,}"
        run.claim(statement, growth, ">" if name == PEER else "<=", 2, "control" if name == PEER else "extension")
        for context, seconds, size, peer in zip(
            contexts, row["seconds"], row["bytes"], rows[0]["seconds"], strict=True
        ):
            table.add_row(name, f"{context:,}", f"{1e6 * seconds:,.0f}", f"{peer / seconds:.1f}", f"{size / 1024:,.0f}")
        left.loglog(contexts, row["seconds"], label=name)
        right.loglog(contexts, row["bytes"])
    left.set(xlabel="tokens of context", ylabel="seconds a token", title="2 layers, 2 heads, width 128")
    right.set(xlabel="tokens of context", ylabel="bytes", title="The cache")
    left.legend()
    display.console().print(table)


EXPERIMENT = results.Experiment(
    name="bench-decoding",
    claim="With Anna, Linear and Race a new token costs the same at any context length.",
    paper="",
    differs="The peer is the same model under softmax, with its cache of keys and values. Weights are random.",
    scales={"laptop": results.Scale("2 min", {"contexts": [512, 4096, 32768]})},
    run=compare,
)
