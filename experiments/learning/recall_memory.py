"""Train several kernels on associative recall, and compare their accuracy with the size of their decoding cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnlab import tasks, training
from attnlab.attention import Anna, Linear, Race, Softmax
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

ANNA, SOFTMAX, UNIFORM = "Anna 4x6", "Softmax", "uniform attention"
# A pair of kernels is a hybrid, with one for each layer.
GROWING_CACHE = {ANNA: Anna(4, 6), SOFTMAX: Softmax(), "Softmax, then Linear": (Softmax(), Linear())}
FIXED_CACHE = {"Linear, elu": Linear(), "Linear, Taylor": Linear("taylor"), "Race 4x3": Race(4, 3)}
KERNELS = {**GROWING_CACHE, **FIXED_CACHE, "Linear, then Softmax": (Linear(), Softmax()), UNIFORM: Softmax(0)}


@dataclasses.dataclass(frozen=True)
class Settings:
    kernels: list[str]  # names from `KERNELS`
    head_dims: list[int]  # head dimensions, which set the size of the cache, in increasing order
    task: dict[str, Any]  # arguments of `tasks.Recall`
    model: dict[str, Any]  # fields of `Config`
    training: dict[str, Any]  # arguments of `training.train`
    examples: int  # sequences in each evaluation
    seeds: int = 6  # models to train in each setting


@dataclasses.dataclass(frozen=True)
class RecallWithPrevious(tasks.Recall):
    """Recall in which each input also holds the previous token, as after a short convolution.

    A key and its value then meet without attention, so the task tests only memory.
    """

    @property
    def vocab(self) -> int:
        return 2 * (self.keys + self.values)

    def shortcuts(self, tokens: jax.Array) -> dict[str, jax.Array]:
        return super().shortcuts(tokens[..., : self.vocab // 2].argmax(-1))

    def sample(self, rng: jax.Array, size: int) -> tasks.Batch:
        batch = super().sample(rng, size)
        current = jax.nn.one_hot(batch.tokens, self.vocab // 2)
        previous = jnp.pad(current[:, :-1], ((0, 0), (1, 0), (0, 0)))
        return dataclasses.replace(batch, tokens=jnp.dstack([current, previous]))


def train_and_score(run: Run[Settings], kernel: str, head_dim: int) -> Row:
    settings, task = run.settings, RecallWithPrevious(**run.settings.task)
    config = settings.model | {"attention": KERNELS[kernel], "head_dim": head_dim, "positions": None}
    models = training.train_seeds(task, run.seeds(settings.seeds), config, hash_schedule="off", **settings.training)
    scores = [training.evaluate(model, task, settings.examples, run.seed) for model in models]

    def cache_bytes(batch_size: int) -> int:
        tokens = np.zeros((batch_size, 1, task.vocab), np.float32)
        _, cache = jax.eval_shape(lambda: models[0].prefill(tokens, task.length))
        return cache.nbytes

    return {
        "bytes": cache_bytes(2) - cache_bytes(1),  # this leaves out what all sequences share, such as hyperplanes
        "seed": run.seeds(settings.seeds),
        "recall": [1 - score.error for score in scores],
        "baseline": 1 - scores[0].baseline,
    }


def measure(run: Run[Settings]) -> list[Row]:
    kernels, head_dims = run.settings.kernels, run.settings.head_dims
    cells = [*grid(kernel=kernels, head_dim=head_dims), {"kernel": UNIFORM, "head_dim": head_dims[-1]}]
    return run.sweep(train_and_score, cells, parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    recalls = {kernel: column(rows, "recall", kernel=kernel) for kernel in run.settings.kernels}  # (head dims, seeds)
    fixed = [recall[0] for kernel, recall in recalls.items() if kernel in FIXED_CACHE]
    if fixed and SOFTMAX in recalls:
        statement = (
            "Median lead of Softmax over each seed's best kernel with a fixed cache, at the smallest head dimension"
        )
        run.claim(statement, median(recalls[SOFTMAX][0] - np.max(fixed, 0)), ">", 0, "extension", source="equal recall")
    source = "chosen here, as solving the task"
    for kernel, origin in ((ANNA, "extension"), (SOFTMAX, "control")):
        if kernel in recalls:
            statement = f"{kernel} (cache grows with the length): median recall at the largest head dimension"
            run.claim(statement, median(recalls[kernel][-1]), ">=", 0.9, origin, source=source)
    source = "chosen here, as missing most values"
    run.claim("Median recall with uniform attention", median(rows[-1]["recall"]), "<", 0.5, "control", source=source)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    task, head_dims = run.settings.task, ", ".join(map(str, run.settings.head_dims))
    (axes,) = run.figure(1, 1.9)
    for kernel in run.settings.kernels:
        cache_bytes, recall = column(rows, "bytes", kernel=kernel), column(rows, "recall", kernel=kernel)
        plots.median_and_range(axes, cache_bytes, recall, kernel)
    axes.axhline(rows[-1]["baseline"], linestyle=":", color="0.4", label="best trivial guess")
    axes.set(xscale="log", xlabel=f"bytes of cache for {task['length']} tokens", ylabel="share of values recalled")
    axes.set_title(f"Recall of {task['pairs']} pairs, at head dimensions {head_dims}")
    plots.legend_on_right(axes, f"median and range of {run.settings.seeds} seeds")


LAPTOP = Settings(
    kernels=[kernel for kernel in KERNELS if kernel != UNIFORM],
    head_dims=[4, 8, 16],
    task={"length": 48, "pairs": 16, "keys": 32, "values": 16},
    model={"width": 48, "layers": 2, "heads": 1, "mlp_width": 0},
    training={"steps": 1200, "learning_rate": 1e-2, "batch_size": 16},
    examples=512,
)
SMOKE = dataclasses.replace(LAPTOP, kernels=["Linear, elu"], head_dims=[4], training={"steps": 2}, examples=32, seeds=2)
PAPER = dataclasses.replace(
    LAPTOP,
    head_dims=[4, 8, 16, 32, 64],
    task={"length": 512, "pairs": 128, "keys": 512, "values": 512},
    model={"width": 256, "layers": 2, "heads": 1, "mlp_width": 0},
    training={"steps": 20_000, "learning_rate": 2e-3, "batch_size": 64},
)

EXPERIMENT = Experiment(
    name="recall-memory",
    claim="With small heads, softmax recalls more than each kernel with a fixed-size cache. With large heads ANNA, "
    "which also caches every token, solves associative recall.",
    paper="",
    differs="The task is that of arXiv 2312.04927. Each input also holds the previous token, in place of a short "
    "convolution. All kernels get the same steps and learning rate, so a low recall may also mean slow learning. A "
    "larger head dimension also adds weights, and not only cache. The figure also has hybrids, with softmax in one "
    "layer and linear attention in the other.",
    scales={
        "smoke": Scale("15 s", SMOKE, judged=False),
        "laptop": Scale("4 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
