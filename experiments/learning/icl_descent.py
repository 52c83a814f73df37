"""Compare a layer of linear attention, built by hand or trained, with gradient descent on the examples in its context.

A token holds an input x and its label y. The last token is the query: its y is 0, and no token attends to it. From the
weights 0, one step on the squared error predicts the mean of `step size * y_i x_i . x` over the examples. A layer that
subtracts this from every y leaves the residuals there, so applying it again takes the next step.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from attnlab import Config, Transformer, float64, tasks, training
from attnlab.attention import Softmax
from attnlab.attention.arrays import visible_keys
from attnlab.constructions import Builder
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots, select
from attnlab.tasks.sampling import last_position_batch

LINEAR, SOFTMAX = "linear attention", "softmax attention"
EXACT, CLOSE = 1e-10, 0.1


@dataclasses.dataclass(frozen=True)
class Settings:
    dim: int
    examples: int  # in the context
    loops: list[int]  # starting at 1
    init_scale: float  # the factor on the trained layer's usual initial weights
    training: dict[str, Any]
    prompts: int  # for each test
    seeds: int


@dataclasses.dataclass(frozen=True)
class Bilinear:
    """Attention without a softmax: a key's weight is `q . k`, over the number of keys. `Linear` would normalise it."""

    def weights(
        self, q: Array, k: Array, causal: bool = False, key_mask: Array | None = None, rng: object = None
    ) -> Array:
        visible = visible_keys(jnp.arange(q.shape[1]), k.shape[1], causal, key_mask)
        return jnp.einsum("bqhd,bkhd->bhqk", q, k) * visible / jnp.maximum(visible.sum(-1, keepdims=True), 1)

    def __call__(
        self, q: Array, k: Array, v: Array, causal: bool = False, key_mask: Array | None = None, rng: object = None
    ) -> Array:
        return jnp.einsum("bhqk,bkhd->bqhd", self.weights(q, k, causal, key_mask), v)


@dataclasses.dataclass(frozen=True)
class OverExamples:
    """A kernel whose keys are only the examples. The last token is the query, which has no label."""

    kernel: Bilinear | Softmax

    def weights(self, q: Array, k: Array, causal: bool = False, key_mask: object = None, rng: object = None) -> Array:
        return jnp.pad(self.kernel.weights(q, k[:, :-1]), [(0, 0)] * 3 + [(0, 1)])

    def __call__(
        self, q: Array, k: Array, v: Array, causal: bool = False, key_mask: object = None, rng: object = None
    ) -> Array:
        assert not causal and key_mask is None
        return self.kernel(q, k[:, :-1], v[:, :-1])


@dataclasses.dataclass(frozen=True)
class Regression:
    """Each prompt has its own standard normal w, and y = w . x for x uniform between -1 and 1."""

    vocab: int
    length: int
    step_as_target: bool = False  # whether the target is the prediction of one step, and not the query's label
    outputs, causal = 1, False

    @property
    def step_size(self) -> float:
        """The size with which one step has the least expected error. x has the moments 1/3 and 1/5."""
        dim, examples = self.vocab - 1, self.length - 1
        return examples / 3 / (1 / 5 + (dim + examples - 2) / 9)

    def sample(self, rng: Array, size: int) -> tasks.Batch:
        x_rng, w_rng = jax.random.split(rng)
        x = jax.random.uniform(x_rng, (size, self.length, self.vocab - 1), minval=-1)
        y = x @ jax.random.normal(w_rng, (size, self.vocab - 1, 1))
        step = self.step_size * x[:, -1:] @ (x * y)[:, :-1].mean(1)[..., None]
        return last_position_batch(jnp.dstack([x, y.at[:, -1].set(0)]), (step if self.step_as_target else y)[:, -1])


def descend(tokens: Array, step_size: float, steps: int) -> np.ndarray:
    """Return each prompt's weights after gradient descent from 0 on half the mean squared error of its examples."""
    x, y = np.split(np.asarray(tokens, float)[:, :-1], [-1], 2)
    weights = np.zeros((len(x), x.shape[2], 1))
    for _ in range(steps):
        weights -= step_size * x.mT @ (x @ weights - y) / x.shape[1]
    return weights[..., 0]


def descent_layer(task: Regression, step_size: float) -> Transformer:
    builder = Builder(task.vocab, task.length, OverExamples(Bilinear()), causal=False)
    x, y = builder.tokens("x", np.eye(task.vocab)[:, :-1]), builder.tokens("y", np.eye(task.vocab)[:, -1])
    builder.layer()
    builder.write("y", -step_size * builder.attend(query=x, key=x, value=y))
    return builder.build(readout=-y)


def compare(model: Transformer, batch: tasks.Batch, weights: np.ndarray) -> Row:
    """Compare the model's predictions, and their gradient in the query's x, with those of linear `weights`."""
    predictions, pull_back = jax.vjp(lambda tokens: model(tokens)[:, -1, 0], batch.tokens)
    slopes = np.asarray(pull_back(jnp.ones_like(predictions))[0])[:, -1, :-1]
    labels, expected = np.asarray(batch.targets)[:, -1, 0], (weights * np.asarray(batch.tokens)[:, -1, :-1]).sum(1)
    return {
        "distance": np.linalg.norm(predictions - expected) / np.linalg.norm(expected),
        "cosine": np.mean((slopes * weights).sum(1) / np.linalg.norm(slopes, axis=1) / np.linalg.norm(weights, axis=1)),
        "loss": np.square(predictions - labels).mean(),
        "descent_loss": np.square(expected - labels).mean(),
        "loss_of_zero": np.square(labels).mean(),
    }


def constructed(run: Run[Settings], loops: int) -> Row:
    task = Regression(run.settings.dim + 1, run.settings.examples + 1)
    step_size = task.step_size / 2  # The best size for a single step makes many steps diverge on some prompts.
    with float64():
        batch = task.sample(jax.random.key(run.rng("test").integers(2**31)), run.settings.prompts)
        model = descent_layer(task, step_size).with_loops(loops)
        row = compare(model, batch, descend(batch.tokens, step_size, loops))
        further = compare(model, batch, descend(batch.tokens, step_size, loops + 1))
    return row | {"distance_from_next_step": further["distance"]}


def trained(run: Run[Settings], attention: str) -> Row:
    """Train the layer alone. The embedding stays the identity, and the read-out stays minus the y coordinate."""
    settings, seeds = run.settings, run.seeds(run.settings.seeds)
    task = Regression(settings.dim + 1, settings.examples + 1)
    kernel, ends = OverExamples(Bilinear() if attention == LINEAR else Softmax()), np.eye(task.vocab, dtype=np.float32)
    config = Config.for_task(
        task, width=task.vocab, layers=1, heads=1, attention=kernel, mlp_width=0, norm=False, bias=False, positions=None
    )
    models = []
    for seed in seeds:
        weights = {
            name: x * settings.init_scale for name, x in Transformer(config, rngs=nnx.Rngs(seed)).weights().items()
        }
        models.append(Transformer.from_weights(config, weights | {"embedding": ends, "readout.kernel": -ends[:, -1:]}))
    records: list[Row] = []
    options = {"eval_sets": {"step": dataclasses.replace(task, step_as_target=True)}, "callback": records.append}
    models = training.train(models, task, seed=seeds[0], trainable="layers.*", **options, **settings.training)
    batch = task.sample(jax.random.key(run.rng("test").integers(2**31)), settings.prompts)
    rows = [compare(model, batch, descend(batch.tokens, task.step_size, 1)) for model in models]
    curves = [select(records, model=index) for index in range(len(models))]
    return {
        "seed": seeds,
        "steps": [column(each, "step") for each in curves],
        "curve": [column(each, "step_loss") for each in curves],
    } | {name: column(rows, name) for name in rows[0]}


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    return run.sweep(constructed, grid(loops=run.settings.loops)), run.sweep(trained, grid(attention=[LINEAR, SOFTMAX]))


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    settings, (built, (linear, softmax)) = run.settings, measured
    source = "chosen here to mean close: a distance of 0.1, which is 1% in squared error"
    for name, row, relation, origin in (("linear", linear, "<", "paper"), ("softmax", softmax, ">", "control")):
        statement = f"Median relative distance of a trained {name} layer from one step of the best size"
        run.claim(statement, median(row["distance"]), relation, CLOSE, origin, source=source)

    source = "the construction is exact, so this allows for rounding in float64"
    statement = (
        f"Largest relative distance of k loops from k steps, for k up to {settings.loops[-1]}, on "
        f"{settings.prompts:,} random prompts"
    )
    run.claim(statement, column(built, "distance").max(), "<", EXACT, "paper", judged=True, source=source)
    statement = "Smallest relative distance of k loops from k + 1 steps"
    nearest = column(built, "distance_from_next_step").min()
    run.claim(statement, nearest, ">", EXACT, "control", judged=True, source=source)


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    settings, (built, learned) = run.settings, measured
    loop_axes, curve_axes, loss_axes = run.figure(3, 1.15)
    loop_axes.loglog(settings.loops, column(built, "descent_loss"), color="0.4", marker="", label="k steps of descent")
    loop_axes.plot(settings.loops, column(built, "loss"), "o", color="C2", label="hand-built layer, k loops")
    loop_axes.set(xlabel="k", ylabel="squared error on the query", title="Looping the hand-built layer")
    plots.label_x_ticks(loop_axes, settings.loops)
    for number, row in enumerate(learned):
        plots.median_and_range(curve_axes, row["steps"][0], np.transpose(row["curve"]), row["attention"], marker="")
        low, high = median(row["loss"]).interval or (np.nan, np.nan)
        loss_axes.plot([number] * settings.seeds, row["loss"], "o", alpha=0.5)
        loss_axes.plot([number + 0.15] * 2, [low, high], "-", marker="_", color=f"C{number}")
    curve_axes.set(yscale="log", xlabel="training step", ylabel="mean squared difference")
    curve_axes.set_title(f"A trained layer against one step of descent\n(median and range of {settings.seeds} seeds)")
    loss_axes.axhline(learned[0]["descent_loss"][0], color="0.4", label="one step of the best size")
    loss_axes.axhline(learned[0]["loss_of_zero"][0], color="0.4", linestyle=":", label="predicting 0")
    loss_axes.set(xticks=[0, 1], xticklabels=[LINEAR, SOFTMAX], xlim=(-0.5, 1.5), ylim=(0, None))
    loss_axes.set(
        ylabel="squared error on the query", title="Error after training\n(each seed, and the median's 95% interval)"
    )
    for axes in (loop_axes, curve_axes, loss_axes):
        axes.legend(fontsize=8)


TRAINING = {"steps": 1500, "batch_size": 256, "learning_rate": 0.005, "eval_every": 100, "log_every": 100}
LAPTOP = Settings(
    dim=10, examples=10, loops=[1, 2, 4, 8, 16], init_scale=0.1, training=TRAINING, prompts=10_000, seeds=9
)
SMOKE = dataclasses.replace(
    LAPTOP, loops=[1, 2], training=TRAINING | {"steps": 2, "batch_size": 4}, prompts=16, seeds=1
)
PAPER = dataclasses.replace(LAPTOP, training=TRAINING | {"steps": 5000, "batch_size": 2048, "learning_rate": 0.001})

EXPERIMENT = Experiment(
    name="icl-descent",
    claim="One layer of linear attention takes one step of gradient descent on the examples in its context, k loops "
    "take k steps, and training finds that step.",
    paper="von Oswald et al., Transformers learn in-context by gradient descent (2212.07677)",
    differs="At laptop scale, training takes 1,500 steps of 256 prompts, where the authors' code takes 5,000 of 2,048. "
    "The initial weights and the schedule differ too. The best step size comes from a formula, and the loops use half "
    "of it. Only a single layer is trained.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("1 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
