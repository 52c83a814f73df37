"""Train by SGD with and without weight decay, and measure the stable rank of the MLP's first matrix.

The stable rank is the sum of the squared singular values, divided by the largest of them. It is at most the rank.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from attnlab import Config, Transformer, tasks, training
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median

ONE, EIGHT = "Two layers, target of 1 direction", "Two layers, target of 8 directions"
SUMS = "Transformer, sums modulo 7"
DIRECTIONS, MODULUS = {ONE: 1, EIGHT: 8}, 7
RANK_TWO = "the paper's theorem: a matrix of rank two has a stable rank of at most 2"
FIRST_MATRIX = "layers.0.mlp_in.kernel"


@dataclasses.dataclass(frozen=True)
class Settings:
    decays: list[float]  # 0 and the weight decays to draw
    decay: float  # the one of them that is judged
    width: int  # of the inputs or the stream
    hidden: int  # units in the MLP
    noise: float  # the standard deviation of the noise in the regression labels
    examples: int  # in a regression's training set
    batch_size: int
    regression: dict[str, Any]  # the steps and the peak learning rate of the two-layer network
    sums: dict[str, Any]  # those of the transformer
    seeds: int


@dataclasses.dataclass(frozen=True)
class AbsoluteValues:
    """The label of one Gaussian token is the standardised sum of its first few absolute values, plus noise."""

    vocab: int
    directions: int
    noise: float
    length: ClassVar[int] = 1
    outputs: ClassVar[int] = 1

    def sample(self, rng: jax.Array, size: int) -> tasks.Batch:
        tokens, noise = jnp.split(jax.random.normal(rng, (size, 1, self.vocab + 1)), [self.vocab], axis=2)
        centred = jnp.abs(tokens[..., : self.directions]) - (2 / np.pi) ** 0.5
        labels = centred.sum(2, keepdims=True) / (self.directions * (1 - 2 / np.pi)) ** 0.5
        return tasks.Batch(tokens, labels + self.noise * noise, jnp.ones((size, 1), bool))


def two_layer_network(task: AbsoluteValues, hidden: int, seed: int) -> Transformer:
    """Build the paper's ReLU network, as a transformer in which all but the MLP passes its one token on unchanged."""
    bare: dict[str, Any] = {"layers": 1, "heads": 1, "residual": False, "norm": False, "positions": None}
    config, identity = Config.for_task(task, width=task.vocab, mlp_width=hidden, **bare), np.eye(task.vocab)
    weights = {
        "embedding": identity,
        "layers.0.value.kernel": identity[:, None],
        "layers.0.output.kernel": identity[None],
        "readout.kernel": identity[:, :1],
    }
    return Transformer(config, rngs=nnx.Rngs(seed)).with_weights(weights)


def stable_rank(model: Transformer) -> float:
    matrix = np.asarray(model.weights()[FIRST_MATRIX], float)
    return float((np.linalg.norm(matrix) / np.linalg.norm(matrix, 2)) ** 2)


def cut_to_rank_two(model: Transformer) -> Transformer:
    left, singular_values, right = np.linalg.svd(np.asarray(model.weights()[FIRST_MATRIX]), full_matrices=False)
    return model.with_weights({FIRST_MATRIX: left[:, :2] * singular_values[:2] @ right[:2]})


def train_and_measure(run: Run[Settings], problem: str, decay: float) -> Row:
    settings, seeds = run.settings, run.seeds(run.settings.seeds)
    task: tasks.Task
    if problem == SUMS:
        pairs = np.indices((MODULUS, MODULUS)).reshape(2, -1).T
        task = tasks.Dataset(pairs, pairs.sum(1) % MODULUS)
        config = Config.for_task(task, width=settings.width, mlp_width=settings.hidden, layers=1, heads=2, norm=False)
        models, options = [Transformer(config, rngs=nnx.Rngs(seed)) for seed in seeds], dict(settings.sums)
    else:
        task = AbsoluteValues(settings.width, DIRECTIONS[problem], settings.noise)
        models = [two_layer_network(task, settings.hidden, seed) for seed in seeds]
        options = settings.regression | {"trainable": "layers.0.mlp_*", "examples": settings.examples}
    learning_rate = optax.cosine_decay_schedule(options.pop("learning_rate"), options["steps"])
    options |= {"batch_size": settings.batch_size, "seed": seeds[0], "eval_every": 0, "log_every": options["steps"]}
    optimizer = optax.chain(optax.add_decayed_weights(decay), optax.sgd(learning_rate))
    trained = training.train(models, task, optimizer=optimizer, **options)
    return {
        "seed": seeds,
        "initial_rank": [stable_rank(model) for model in models],
        "stable_rank": [stable_rank(model) for model in trained],
        "error": [training.evaluate(model, task).error for model in trained],
        "error_at_rank_two": [training.evaluate(cut_to_rank_two(model), task).error for model in trained],
    }


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(train_and_measure, grid(problem=[SUMS, ONE, EIGHT], decay=run.settings.decays))


def judge(run: Run[Settings], rows: list[Row]) -> None:
    decay = run.settings.decay

    def values(name: str, decay: float) -> np.ndarray:
        """Return the two-layer network's values, which are (targets, seeds)."""
        return np.concatenate([column(rows, name, problem=problem, decay=decay) for problem in DIRECTIONS])

    for name, label in (("stable_rank", "stable rank"), ("error", "test error")):
        statement = f"Median {label} with weight decay {decay:g}, as a share of that without, on the worse target"
        shares = (values(name, decay) / values(name, 0)).max(0)
        run.claim(statement, median(shares), "<", 1, "paper", source="no effect of weight decay")
    whole, cut = (np.median(values(name, decay), 1) for name in ("error", "error_at_rank_two"))
    known = (
        f"a target of 8 directions needs a higher rank: cutting the matrix to rank two takes the median error from "
        f"{whole[1]:.2f} to {cut[1]:.2f}, and for 1 direction from {whole[0]:.2f} to {cut[0]:.2f}"
    )
    for problem, ranks in zip(DIRECTIONS, values("stable_rank", decay), strict=True):
        statement = f"{problem}: median stable rank with weight decay {decay:g}"
        reason = known if problem == EIGHT else None
        run.claim(statement, median(ranks), "<=", 2, "extension", source=RANK_TWO, known=reason)
    plain = values("stable_rank", 0)
    statement = "Median stable rank without weight decay, on the target where it is lower"
    run.claim(statement, median(plain.min(0)), ">", 2, "control", source=RANK_TWO)
    kept = plain / values("initial_rank", 0)
    statement = f"{ONE}: median stable rank without weight decay, as a share of the initial one"
    known = f"fitting one direction lowers the rank by itself: with 8 directions, {np.median(kept[1]):.0%} is kept"
    source = "chosen here to mean that most of the rank is kept"
    run.claim(statement, median(kept[0]), ">", 0.5, "extension", source=source, known=known)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    decays, (rank_axes, error_axes) = run.settings.decays, run.figure(2)
    for index, problem in enumerate((ONE, EIGHT, SUMS)):
        x, colour = np.arange(len(decays)) + 0.08 * (index - 1), f"C{index}"
        for axes, name in ((rank_axes, "stable_rank"), (error_axes, "error")):
            values = column(rows, name, problem=problem)
            low, high = np.array([median(by_seed).interval or [np.median(by_seed)] * 2 for by_seed in values]).T
            axes.plot(x, np.median(values, 1), color=colour, marker="", label=problem)
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.plot(x, values, "os^"[index], color=colour, markersize=3)
            axes.set_xticks(range(len(decays)), [f"{decay:g}" for decay in decays])
    rank_axes.axhline(np.median(column(rows, "initial_rank")), color="0.4", linestyle="--", label="before training")
    rank_axes.axhline(2, color="0.4", linestyle=":", label="rank two")
    rank_axes.set(xlabel="weight decay", ylabel="stable rank", title="Stable rank of the MLP's first matrix")
    error_axes.set(xlabel="weight decay", ylabel="squared test error,\nor share of wrong sums", title="Error after SGD")
    title = f"each of {run.settings.seeds} seeds, their median and its 95% interval"
    rank_axes.figure.legend(
        handles=rank_axes.get_legend_handles_labels()[0], loc="outside lower center", ncols=2, title=title
    )
    run.latex_table(rows, ["stable_rank", "error"], by=["problem", "decay"])


LAPTOP = Settings(
    decays=[0.0, 0.003, 0.01, 0.03],
    decay=0.01,
    width=32,
    hidden=64,
    noise=0.3,
    examples=2048,
    batch_size=16,
    regression={"steps": 30_000, "learning_rate": 0.03},
    sums={"steps": 6000, "learning_rate": 0.1},
    seeds=6,
)
SMOKE = dataclasses.replace(
    LAPTOP,
    decays=[0.0, 0.01],
    regression=LAPTOP.regression | {"steps": 2},
    sums=LAPTOP.sums | {"steps": 2},
    seeds=1,
)
PAPER = dataclasses.replace(
    LAPTOP,
    hidden=1024,
    regression={"steps": 1_000_000, "learning_rate": 0.003},
    sums={"steps": 200_000, "learning_rate": 0.01},
    seeds=9,
)

EXPERIMENT = Experiment(
    name="low-rank-bias",
    claim="SGD with weight decay drives the first matrix of a two-layer ReLU network towards rank two, and the "
    "network generalises better. Without weight decay the rank stays high.",
    paper="Chen, Yi and Yang, Weight decay induces low-rank bias for neural networks (2410.02176)",
    differs="The setting is derived from the paper's abstract and a summary. The data is synthetic, not California "
    "Housing or MNIST, and the biases decay too. The theorem assumes that training has made the gradients of the "
    "batches small. That is not checked, so a stable rank above 2 shows a limit of the theorem, and does not refute "
    "it. The one-layer transformer, which is trained and scored on all sums, is an addition.",
    scales={
        "smoke": Scale("15 s", SMOKE, judged=False),
        "laptop": Scale("50 s", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
