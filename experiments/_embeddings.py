"""What the results on learned embeddings share: the models, their training and their figure."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab import Config, Transformer, training, universal
from attnlab.results import Run

PAPER = "Fixed universal transformers (2605.31423)"
SPARSE, RANDOM, FULL, NONE = "sparse machine", "random machine", "fully trained", "no attention"
PLAIN, NORMS, NO_RESIDUAL = "plain", "norms", "no residual"


def build(task: Any, model: str, shape: str, variant: str, seed: int) -> tuple[Transformer, Config]:
    """A model to train, and the class, "layers x heads x head dim", that it is a machine for or a member of."""
    sizes: dict[str, Any] = dict(zip(("layers", "heads", "head_dim"), map(int, shape.split("x")), strict=True))
    config = Config.for_task(task, width=32, norm=False, mlp_width=0, residual=variant != NO_RESIDUAL, **sizes)
    fixed = None if model == FULL else universal.random(config, seed) if model == RANDOM else universal.sparse(config)
    start = dataclasses.replace(fixed.config if fixed else config, norm=variant == NORMS)
    new = Transformer(dataclasses.replace(start, precision=None), rngs=nnx.Rngs(seed))
    weights: dict[str, Any] = fixed.weights() if fixed else {}
    for number, name in enumerate(("embedding", "positions.table")):
        weights[name] = 0.3 * np.random.default_rng([seed, number]).standard_normal(new.weights()[name].shape)
    return new.with_weights(weights).with_layers(0 if model == NONE else config.layers), config


def learn(run: Run, task: Any, model: str, shape: str, variant: str, steps: int, seed: int) -> dict[str, Any]:
    start, config = build(task, model, shape, variant, seed)
    how: dict[str, Any] = {"trainable": "all" if model == FULL else "embeddings", "eval_every": 0, "log_every": 500}
    rate = run.settings.rate / (3 if model == FULL else 1)
    trained = training.train(start, task, steps=steps, learning_rate=rate, seed=seed, **how)
    score = training.evaluate(trained, task, run.settings.examples, seed)
    moved = [
        name
        for name, x in start.weights().items()
        if name.startswith("layers.") and (trained.weights()[name] != x).any()
    ]
    row = {"width": universal.width(config), "accuracy": 1 - score.error, "baseline": 1 - score.baseline}
    row |= {"worst_group": 1 - max(group.error for group in score.groups.values()), "layer_weights_moved": len(moved)}
    if model == FULL and variant == PLAIN:
        with jax.enable_x64():
            program = universal.encode(trained, universal.sparse(dataclasses.replace(config, dtype="float64")))
            scores = [training.evaluate(each, task, run.settings.examples, seed).error for each in (trained, program)]
        row |= {"encoded_accuracy": 1 - scores[1], "change_when_encoded": abs(scores[1] - scores[0])}
    return row


def picked(rows: list[dict[str, Any]], name: str, **cell: Any) -> np.ndarray:
    return np.array([row[name] for row in rows if name in row and all(row[key] == x for key, x in cell.items())])


def common_claims(run: Run, rows: list[dict[str, Any]]) -> None:
    moved = sum(row["layer_weights_moved"] for row in rows if row["model"] != FULL)
    run.claim("Weights of the machines' layers that training moved", moved, "==", 0, "paper")
    change = picked(rows, "change_when_encoded").max()
    run.claim(
        "Change in accuracy when a fully trained model is encoded on the sparse machine", change, "==", 0, "paper"
    )


def by_width(axes: Any, rows: list[dict[str, Any]], shapes: list[str]) -> None:
    for number, model in enumerate((SPARSE, RANDOM, FULL)):
        accuracy = np.array([picked(rows, "accuracy", model=model, shape=shape, variant=PLAIN) for shape in shapes])
        widths = [picked(rows, "width", shape=shape, variant=PLAIN)[0] for shape in shapes]
        axes.plot(widths, np.median(accuracy, 1), label=model)
        axes.fill_between(widths, accuracy.min(1), accuracy.max(1), alpha=0.15, color=f"C{number}")
    axes.axhline(np.median(picked(rows, "accuracy", model=NONE)), color="0.4", linestyle="--", linewidth=1, label=NONE)
    axes.axhline(rows[0]["baseline"], color="0.4", linestyle=":", linewidth=1, label="best trivial guess")
    axes.set(xlabel="width of the class's machine", xticks=widths, ylabel="accuracy: median and range")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, fontsize=8)


def by_seed(axes: Any, named: dict[str, tuple[str, np.ndarray]]) -> None:
    for name, (model, accuracy) in reversed(named.items()):
        axes.plot(accuracy, [name] * len(accuracy), "o", color=f"C{(SPARSE, RANDOM, FULL).index(model)}", alpha=0.7)
    axes.set_xlabel("accuracy of each seed")
    axes.tick_params(axis="y", labelsize=8)
