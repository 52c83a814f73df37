"""ANNA beside PyTorch's and JAX's softmax attention, on the retrieval job. Run it with `make bench`."""

from typing import Any

import jax

from attnlab import results
from attnlab.cli import display
from benchmarks.contenders import JAX, TORCH, time_floor, time_kernel
from benchmarks.harness import apart

# Towards a million keys the first loses recall, as buckets fill, so the second joins it.
ANNA, WIDER = "ANNA 8x24", "ANNA 12x28"
# The peers stop here: PyTorch on a CPU for time, and JAX, which holds all scores at once, for memory.
LONGEST = {ANNA: 2**24, WIDER: 2**24, TORCH: 2**16, JAX: 2**14}
AHEAD, JUDGED, MILLION = 2**12, 2**16, 2**20
# Each mode's arguments, and its floor in times PyTorch's speed on a CPU.
MODES: dict[str, tuple[dict[str, bool], int]] = {
    "Forward": ({}, 70),
    "Causal": ({"causal": True}, 35),
    "Forward and backward": ({"backward": True}, 20),
}
BATCHES = ((32, 128), (8, 512), (2, 2048))


def measure(run: results.Run, mode: str, **cell: Any) -> dict[str, Any]:
    return apart(time_kernel, seed=run.seed, **MODES[mode][0], **cell)


def wanted(kernel: str, length: int, mode: str, on_cpu: bool) -> bool:
    if kernel in (WIDER, JAX) and mode != "Forward":
        return False
    longest = LONGEST[kernel] if on_cpu or kernel != TORCH else MILLION
    return length <= min(longest, JUDGED if on_cpu and "backward" in mode else longest) and (
        kernel != WIDER or length > JUDGED
    )


def compare(run: results.Run) -> None:
    on_cpu, lengths = jax.default_backend() == "cpu", run.settings.lengths
    cells = results.grid(mode=MODES, batch=[1], length=lengths, kernel=LONGEST)
    cells = [cell for cell in cells if wanted(cell["kernel"], cell["length"], cell["mode"], on_cpu)]
    for batch, length in BATCHES:
        cells += results.grid(
            mode=["Causal", "Forward and backward"], batch=[batch], length=[length], kernel=[ANNA, TORCH]
        )
    rows = {
        tuple(row[name] for name in ("kernel", "mode", "batch", "length")): row for row in run.sweep(measure, cells)
    }
    for key, row in rows.items():
        if peer := rows.get((TORCH, *key[1:])):
            row["times_pytorch"] = peer["seconds"] / row["seconds"]

    for (mode, (_, floor)), axes in zip(MODES.items(), run.figure(len(MODES), 1.1), strict=True):
        own = {length: rows.get((ANNA, mode, 1, length), {}) for length in lengths}
        anna, million = own.get(JUDGED, {}), own.get(MILLION)
        ratios = {length: row["times_pytorch"] for length, row in own.items() if "times_pytorch" in row}
        ahead = min((n for n in ratios if all(x > 1 for m, x in ratios.items() if m >= n)), default=None)
        claims: list[Any] = [
            ("recall at 65,536 tokens", anna.get("recall"), ">=", 0.9, bool(anna)),
            ("times PyTorch's speed there", ratios.get(JUDGED), ">=", floor, bool(anna) and on_cpu),
            ("the length from which ANNA is ahead", ahead, "<=", AHEAD, on_cpu and AHEAD in ratios),
        ]
        if anna and million:
            growth = million["seconds"] / MILLION / (anna["seconds"] / JUDGED)
            claims.append(("time per token at a million, over that at 65,536", growth, "<=", 3, True))
        if anna and mode == "Forward":
            anna["floor_seconds"] = apart(time_floor, length=JUDGED, tables=8, hashes=24)
            above = anna["seconds"] / anna["floor_seconds"]
            claims.append(("time over that of the hashing product and one pass over memory", above, ">=", 1, False))
        for statement, measured, relation, bound, judged in claims:
            run.claim(f"{mode}: {statement}", measured, relation, bound, "extension", judged=judged)
        for number, kernel in enumerate(LONGEST):
            if line := [row for key, row in rows.items() if key[:3] == (kernel, mode, 1)]:
                style = {"label": f"{kernel}, recall {min(row['recall'] for row in line):.2f} or more"}
                style |= {"color": f"C{number}", "marker": "os^D"[number]}
                axes.loglog(*([row[name] for row in line] for name in ("length", "seconds")), **style)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="tokens", ylabel="seconds", title=mode, ylim=(axes.get_ylim()[0] / 10, None))
        axes.legend(loc="lower right")

    table = display.table("mode", "input", "kernel", "ms", "recall", "x PyTorch", "compile s", "peak MiB")
    for row in rows.values():
        table.add_row(
            row["mode"],
            f"{row['batch']} x 4 heads x " * (row["batch"] > 1) + f"{row['length']:,}",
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
    scales={"laptop": results.Scale("9 min", {"lengths": [4**power for power in range(5, 11)]})},
    run=compare,
)
