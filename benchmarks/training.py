"""A training step at the k-hop paper's size, beside the same model in PyTorch. Run it with `make bench`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from attnlab import Config, Transformer, results, tasks, training
from attnlab.cli import display
from benchmarks.harness import apart

TASK = tasks.KHop(length=100, letters=4, max_hops=16)
CONFIG = Config.for_task(TASK, width=128, layers=4, heads=4, activation="gelu_tanh")
BATCH, RATE, BLOCK = 32, 1e-3, 10
OURS, EAGER, COMPILED = "attnlab", "PyTorch, eager", "PyTorch, compiled"


def numpy_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and targets of `TASK`, as a PyTorch user would draw them."""
    length, rows = TASK.length - 1, np.arange(BATCH)[:, None]
    hops = rng.integers(0, TASK.max_hops + 1, (BATCH, 1))
    strings = (rng.integers(1, 4, (BATCH, length)).cumsum(1) + rng.integers(0, 4, (BATCH, 1))) % 4
    order = strings.argsort(1, kind="stable")
    find = np.full((BATCH, length + 1), length)
    find[rows, order[:, 1:]] = np.where(np.diff(strings[rows, order]) == 0, order[:, :-1] + 1, length)
    at = np.tile(np.arange(length), (BATCH, 1))
    for hop in range(TASK.max_hops):
        at = np.where(hop < hops, find[rows, at], at)
    return np.hstack([4 + hops, strings]), np.pad(strings, ((0, 0), (0, 1)), constant_values=4)[rows, at]


def torch_step(model: Transformer, compiled: bool, seed: int) -> Callable[[], float]:
    """One update of the same function from the same weights, with AdamW and clipping."""
    import torch
    from torch.nn import functional

    def matrix(name: str) -> np.ndarray:
        kernel = np.asarray(model.weights()[f"{name}.kernel"])
        return (kernel.reshape(-1, CONFIG.width) if name.endswith("output") else kernel.reshape(len(kernel), -1)).T

    arrays = {name: np.asarray(x) for name, x in model.weights().items()}
    arrays |= {name: matrix(name.removesuffix(".kernel")) for name in arrays if name.endswith(".kernel")}
    for layer in range(CONFIG.layers):  # queries, keys and values in one product, as GPT-2 has them
        for kind in ("kernel", "bias"):
            thirds = [arrays.pop(f"layers.{layer}.{name}.{kind}") for name in ("query", "key", "value")]
            arrays[f"layers.{layer}.qkv.{kind}"] = np.concatenate(thirds).reshape((3 * CONFIG.width, -1)).squeeze()
    w = {name: torch.tensor(x.copy(order="C"), requires_grad=True) for name, x in arrays.items()}

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}.kernel"], w[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, (CONFIG.width,), w[f"{name}.scale"], w[f"{name}.bias"])

    def forward(tokens: Any) -> Any:
        x = functional.embedding(tokens, w["embedding"]) + w["positions.table"]
        for at in (f"layers.{layer}" for layer in range(CONFIG.layers)):
            thirds = linear(norm(x, f"{at}.attention_norm"), f"{at}.qkv").unflatten(2, (3, CONFIG.heads, -1))
            q, k, v = thirds.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(attended.transpose(1, 2).flatten(2), f"{at}.output")
            hidden = functional.gelu(linear(norm(x, f"{at}.mlp_norm"), f"{at}.mlp_in"), approximate="tanh")
            x = x + linear(hidden, f"{at}.mlp_out")
        return linear(norm(x, "final_norm"), "readout")

    def loss(tokens: Any, targets: Any) -> Any:
        return functional.cross_entropy(forward(tokens)[:, 1:].flatten(0, 1), targets.flatten())

    rng = np.random.default_rng(seed)
    tokens, targets = numpy_batch(rng)
    np.testing.assert_allclose(forward(torch.from_numpy(tokens)).detach(), model(tokens), atol=1e-4)
    np.testing.assert_array_equal(targets, tasks.khop_labels(tokens[:, 1:], tokens[:, 0] - 4) % 5)
    objective = torch.compile(loss) if compiled else loss
    optimizer = torch.optim.AdamW(w.values(), RATE, weight_decay=0, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        value = objective(*map(torch.from_numpy, numpy_batch(rng)))
        value.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 1.0)
        optimizer.step()
        return value.item()

    return step


def time_training(trainer: str, steps: int, seed: int) -> dict[str, Any]:
    model, marks = Transformer(CONFIG, rngs=nnx.Rngs(seed)), [(time.perf_counter(), 0.0)]

    def mark(record: dict[str, Any]) -> None:
        marks.append((time.perf_counter(), record["loss"]))

    if trainer == OURS:
        how: dict[str, Any] = {"learning_rate": RATE, "warmup": 0, "schedule": "constant", "eval_every": 0}
        training.train(model, TASK, steps=steps, batch_size=BATCH, log_every=BLOCK, seed=seed, callback=mark, **how)
    else:
        step = torch_step(model, trainer == COMPILED, seed)
        for _ in range(steps // BLOCK):
            mark({"loss": statistics.mean(step() for _ in range(BLOCK))})
    first, *blocks = np.diff([when for when, _ in marks])
    seconds = statistics.median(blocks) / BLOCK
    return {"seconds": seconds, "start_seconds": first - BLOCK * seconds, "last_loss": marks[-1][1]}


def measure(run: results.Run, turn: int, trainer: str) -> dict[str, Any]:
    return apart(time_training, trainer=trainer, steps=run.settings.steps, seed=run.seed)


def compare(run: results.Run) -> None:
    names = (OURS, EAGER, COMPILED)
    rows = run.sweep(measure, [{"turn": turn, "trainer": name} for turn in range(run.settings.turns) for name in names])
    ms = {name: [1000 * row["seconds"] for row in rows if row["trainer"] == name] for name in names}
    middle = {name: statistics.median(each) for name, each in ms.items()}
    ratio = min(middle[EAGER], middle[COMPILED]) / middle[OURS]
    run.claim("Times the speed of the faster PyTorch step", ratio, ">=", 1, "extension")

    table = display.table("trainer", "ms a step", "in each turn", "first start s", "last loss")
    (axes,) = run.figure(1, 1.5)
    for name, row in zip(names, rows, strict=False):
        turns = " ".join(f"{each:.0f}" for each in ms[name])
        table.add_row(name, f"{middle[name]:.0f}", turns, f"{row['start_seconds']:.0f}", f"{row['last_loss']:.3f}")
        axes.bar(name, middle[name], color="0.8")
        axes.plot([name] * len(ms[name]), ms[name], "ko")
    axes.set(ylabel="ms a step, data included", title="Depth 4, width 128, length 100, batch 32")
    display.console().print(table)


EXPERIMENT = results.Experiment(
    name="bench-training",
    claim="A training step is no slower than PyTorch's, eager or compiled.",
    paper="",
    differs="The k-hop paper's model, without dropout.",
    scales={"laptop": results.Scale("8 min", {"steps": 80, "turns": 3})},
    run=compare,
)
