"""ANNA beside PyTorch's and JAX's softmax attention, on the retrieval job. Run it with `make bench`."""

import functools
from typing import Any

import jax

from attnlab import results
from attnlab.attention import Anna
from attnlab.attention.retrieval import SOFTMAX_SCALE, Retrieval
from attnlab.cli import display
from attnlab.results import cost
from benchmarks.harness import apart

ANNA, WIDER, TORCH, JAX = "ANNA 8x24", "ANNA 12x28", "PyTorch", "JAX"
# Tables and hashes. Towards a million keys the first loses recall, as buckets fill, so the second joins it.
SIZES = {ANNA: (8, 24), WIDER: (12, 28)}
# The peers stop here: PyTorch for time, and JAX, which holds all scores at once, for memory.
LONGEST = {ANNA: 2**24, WIDER: 2**24, TORCH: 2**16, JAX: 2**14}
JUDGED, MILLION = 2**16, 2**20


def time_kernel(kernel: str, length: int, causal: bool, seed: int) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")
    job = Retrieval.draw(length, causal, seed)
    call: Any
    if kernel == TORCH:
        import torch

        arrays = [torch.from_numpy(x).transpose(1, 2).contiguous() for x in (job.q, job.k, job.v)]
        attend = torch.nn.functional.scaled_dot_product_attention
        call, compile_seconds = functools.partial(attend, *arrays, is_causal=causal, scale=SOFTMAX_SCALE), 0.0
    else:
        function: Any = functools.partial(jax.nn.dot_product_attention, is_causal=causal, scale=SOFTMAX_SCALE)
        if kernel in SIZES:
            function = functools.partial(Anna(*SIZES[kernel], seed), causal=causal)
        inputs = jax.block_until_ready(jax.device_put((job.q, job.k, job.v)))
        compiled, compile_seconds = cost.median_seconds(lambda: jax.jit(function).lower(*inputs).compile(), 1)

        def call() -> jax.Array:
            return compiled(*inputs).block_until_ready()

    cost.reset_peak()
    held = cost.peak_gib()
    first = cost.median_seconds(call, 1)[1]
    out, seconds = cost.median_seconds(call, max(3, min(51, int(3 / first))))
    extra = 1024 * (cost.peak_gib() - held)
    return {"seconds": seconds, "recall": job.recall(out), "compile_seconds": compile_seconds, "peak_mib": extra}


def measure(run: results.Run, **cell: Any) -> dict[str, Any]:
    return apart(time_kernel, seed=run.seed, **cell)


def compare(run: results.Run) -> None:
    cells = [
        {"kernel": kernel, "length": length, "causal": causal}
        for causal in (False, True)
        for length in run.settings.lengths
        for kernel in LONGEST
        if length <= LONGEST[kernel] and (kernel != WIDER or length > JUDGED)
    ]
    rows = {(row["kernel"], row["length"], row["causal"]): row for row in run.sweep(measure, cells)}
    for (_, length, causal), row in rows.items():
        if peer := rows.get((TORCH, length, causal)):
            row["times_pytorch"] = peer["seconds"] / row["seconds"]

    for causal, floor, axes in zip((False, True), (40, 15), run.figure(2), strict=True):
        mode = "Causal" if causal else "Not causal"
        anna, million = (rows.get((ANNA, length, causal), {}) for length in (JUDGED, MILLION))
        growth = million["seconds"] / MILLION / (anna["seconds"] / JUDGED) if anna and million else None
        for statement, measured, relation, bound in (
            ("recall at 65,536 tokens", anna.get("recall"), ">=", 0.9),
            ("times PyTorch's speed there", anna.get("times_pytorch"), ">=", floor),
            ("time per token at a million, over that there", growth, "<=", 3),
        ):
            run.claim(f"{mode}: {statement}", measured, relation, bound, "extension", judged=measured is not None)
        for kernel in LONGEST:
            if own := [row for key, row in rows.items() if key[::2] == (kernel, causal)]:
                label = f"{kernel}, recall {min(row['recall'] for row in own):.2f} or more"
                axes.loglog(*([row[name] for row in own] for name in ("length", "seconds")), label=label)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="tokens", ylabel="seconds", title=mode)
        axes.legend()

    table = display.table("causal", "tokens", "kernel", "ms", "recall", "x PyTorch", "compile s", "peak MiB")
    for row in rows.values():
        table.add_row(
            "yes" if row["causal"] else "no",
            f"{row['length']:,}",
            row["kernel"],
            f"{1000 * row['seconds']:,.1f}",
            f"{row['recall']:.3f}",
            f"{row['times_pytorch']:.1f}" if "times_pytorch" in row else "",
            f"{row['compile_seconds']:.1f}",
            f"{row['peak_mib']:,.0f}",
        )
    display.console().print(table)


EXPERIMENT = results.Experiment(
    name="bench-attention",
    claim="At a recall of 0.9, ANNA is far faster than softmax on long inputs, and linear in the length.",
    paper="",
    differs="The ANNA paper has no timings and no causal form.",
    scales={"laptop": results.Scale("6 min", {"lengths": [4**power for power in range(5, 11)]})},
    run=compare,
)
