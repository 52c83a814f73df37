"""Time against recall, for ANNA and three peers, on easier and harder retrieval jobs. Run it with `make bench`."""

from typing import Any

from attnlab import results
from attnlab.cli import display
from benchmarks.contenders import TORCH, time_kernel
from benchmarks.harness import apart

JOBS: dict[str, dict[str, Any]] = {
    "cosine 0.99": {},
    "cosine 0.9": {"cosine": 0.9},
    "cosine 0.7": {"cosine": 0.7},
    "cosine 0.99, 16 clusters": {"clusters": 16},
}
# ANNA: tables x hashes. Reformer: hash rounds x bucket size. Performer: features x the softmax's scale.
FAMILIES = {
    "ANNA": ["4x20", "8x24", "32x20", "32x48", "128x20", "512x18"],
    "Reformer": ["1x64", "2x64", "8x64"],
    "Performer": ["256x1", "1024x4", "1024x30"],
    TORCH: [""],
}
ENOUGH = 0.9


def time_family(family: str, job: str, length: int, seed: int) -> dict[str, Any]:
    rows = [time_kernel(f"{family} {sizes}", length, seed, **JOBS[job]) for sizes in FAMILIES[family]]
    return {"sizes": FAMILIES[family], **{name: [row[name] for row in rows] for name in ("seconds", "recall")}}


def measure(run: results.Run, **cell: Any) -> dict[str, Any]:
    return apart(time_family, length=run.settings.length, seed=run.seed, **cell)


def compare(run: results.Run) -> None:
    rows = run.sweep(measure, results.grid(job=JOBS, family=FAMILIES))
    table = display.table("job", "kernel", "sizes", "ms", "recall")
    for job, axes in zip(JOBS, run.figure(len(JOBS), 0.85), strict=True):
        fastest = {}
        for row in (row for row in rows if row["job"] == job):
            points = list(zip(row["seconds"], row["recall"], row["sizes"], strict=True))
            good = [point for point in points if point[1] >= ENOUGH]
            seconds, recall, sizes = min(good) if good else max(points, key=lambda point: point[1])
            fastest[row["family"]] = seconds if good else float("inf")
            table.add_row(job, row["family"], sizes, f"{1000 * seconds:,.0f}", f"{recall:.3f}")
            axes.semilogx(row["seconds"], row["recall"], linestyle="", markersize=6, label=row["family"])
        anna = fastest.pop("ANNA")
        statement = f"At {job}: times the speed of the fastest peer, at a recall of {ENOUGH}; 0 if ANNA misses that"
        run.claim(statement, min(fastest.values()) / anna, ">", 1, "extension", judged=not JOBS[job])
        axes.axhline(ENOUGH, linestyle=":", color="0.4")
        axes.set(xlabel="seconds", ylabel="recall", ylim=(-0.04, 1.04), title=job)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title=f"{run.settings.length:,} tokens")
    display.console().print(table)


EXPERIMENT = results.Experiment(
    name="bench-recall",
    claim="ANNA wins where a query's key is near it, and loses where it is far.",
    paper="",
    differs="Only the first job has a floor. The others show where ANNA stops winning.",
    scales={"laptop": results.Scale("5 min", {"length": 2**14})},
    run=compare,
)
