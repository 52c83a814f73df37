"""Run trained and hand-built models with MLPs on one fixed interpreter, and compare its width with other machines."""

import dataclasses
import hashlib
import itertools
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab import Config, Transformer, constructions, float64, tasks, training, universal
from attnlab.results import Estimate, Experiment, Row, Run, Scale, Stages, column, grid, plots, share

KHOP, DYCK, BUILT = MODELS = "trained: 1 hop", "trained: Dyck", "hand-built: 2 hops"
LEARNING_RATES = {KHOP: 0.01, DYCK: 0.003}
RUNNERS = "target", "program", "permuted program"
LETTERS, CHUNK = 4, 16
MAX_ERROR, TRIVIAL = 1e-8, 0.75
ROUNDING = "the encoder's tolerance in float64"
BEST_GUESS = "the best trivial guess on Dyck, which is the highest of the three tasks"
LINEAR = "a width that is linear in the depth at most doubles"
# The class whose depth varies. Without its MLPs and norms, it is a class for the sparse and random machines.
CLASS = Config(vocab=4, outputs=4, length=16, width=16, layers=1, heads=4, mlp_width=64)


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # tokens in a string
    machine: dict[str, Any]  # the machine's class, as fields of `Config`
    trained: dict[str, Any]  # the trained models, which have MLPs, LayerNorm and biases
    steps: int
    strings: int  # test strings for each model, a multiple of CHUNK
    depths: list[int]


def build_target(run: Run[Settings], model: str) -> tuple[Transformer, tasks.Batch]:
    """Return a target, and new examples of its task."""
    settings = run.settings
    if model == BUILT:
        strings = jax.device_put(run.rng(model).integers(0, LETTERS, (settings.strings, settings.length)))
        labels = tasks.khop_labels(strings, 2) % (LETTERS + 1)  # The last class means that there is no answer.
        return constructions.khop(LETTERS, settings.length, hops=2), tasks.Batch(strings, labels, labels >= 0)
    task = tasks.KHop(settings.length, LETTERS, 1, 1) if model == KHOP else tasks.Dyck(settings.length)
    options = {"steps": settings.steps, "learning_rate": LEARNING_RATES[model]}
    (trained,) = training.train_seeds(task, run.seeds(1), settings.trained, **options)
    return trained, task.sample(jax.random.key(run.rng(model).integers(2**31)), settings.strings)


def fixed_weights_hash(model: Transformer) -> str:
    fixed = [array for name, array in model.weights().items() if not name.startswith(("embedding", "positions."))]
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in fixed)).hexdigest()


def run_model(run: Run[Settings], model: str) -> Row:
    target, batch = build_target(run, model)
    chunks = np.split(np.asarray(batch.tokens), len(batch.tokens) // CHUNK)
    with float64():
        machine = universal.interpreter(Config(vocab=1, length=run.settings.length, **run.settings.machine))
        target = Transformer.from_weights(dataclasses.replace(target.config, dtype="float64"), target.weights())
        program, _ = universal.Encoder(machine, tolerance=np.inf)(target, chunks[0])
        run.check("Encoding changes only the embedding", fixed_weights_hash(program) == fixed_weights_hash(machine))
        offset = np.array(program.weights()["positions.offset"])
        run.rng(model, "permutation").shuffle(offset[machine.directions["weights"]])
        runners = target, program, program.with_weights({"positions.offset": offset})
        logits = [np.vstack([runner(chunk) for chunk in chunks])[..., : target.config.outputs] for runner in runners]
    row = {"width": machine.config.width, "machine_sha256": fixed_weights_hash(program)}
    for name, own in zip(RUNNERS, logits, strict=True):
        is_right = (own.argmax(-1) == np.asarray(batch.targets)) & np.isfinite(own).all(-1)
        row[f"right strings of the {name}"] = is_right.all(1, where=np.asarray(batch.mask)).sum()
    return row | {"error": abs(logits[1] - logits[0]).max() / abs(logits[0]).max()}


def run_depth(run: Run[Settings], depth: int) -> Row:
    config = dataclasses.replace(CLASS, layers=depth)
    attention_only = dataclasses.replace(config, norm=False, mlp_width=0)
    with float64():
        machine = universal.interpreter(config, looped=True)
        target = Transformer(config, rngs=nnx.Rngs(run.seed + 1))  # The machine starts with the target of seed 0.
        _, report = universal.Encoder(machine, tolerance=np.inf)(target)
    return {"width": machine.config.width, "error": report.error, "sparse_width": universal.width(attention_only)}


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    models = run.sweep(run_model, grid(model=MODELS))
    run.check("All programs run on the same machine", len(set(column(models, "machine_sha256"))) == 1)
    return models, run.sweep(run_depth, grid(depth=run.settings.depths))


def accuracies(run: Run[Settings], models: list[Row], runner: str) -> list[Estimate]:
    return [share(np.arange(run.settings.strings) < row[f"right strings of the {runner}"]) for row in models]


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (models, depths), settings = measured, run.settings
    statement = f"Largest relative error in the logits of three programs, on {settings.strings} random strings each"
    run.claim(statement, column(models, "error").max(), "<=", MAX_ERROR, "extension", judged=True, source=ROUNDING)
    highest = max(accuracies(run, models, "permuted program"), key=lambda each: each.value)
    statement = "Highest share of strings that a program with permuted weights gets wholly right"
    run.claim(statement, highest, "<", TRIVIAL, "control", source=BEST_GUESS)
    statement = (
        f"Largest relative error of the looped machine, on a random target of up to {max(settings.depths)} layers"
    )
    run.claim(statement, column(depths, "error").max(), "<=", MAX_ERROR, "extension", judged=True, source=ROUNDING)
    if not run.judged:
        return
    doublings = [(a, b) for a, b in itertools.combinations(depths, 2) if b["depth"] == 2 * a["depth"]]
    factors, sparse_factors = ([b[name] / a[name] for a, b in doublings] for name in ("width", "sparse_width"))
    statement = f"factor by which the width grows in {len(doublings)} doublings of the depth"
    run.claim(f"Interpreter: largest {statement}", max(factors), "<=", 2, "extension", judged=True, source=LINEAR)
    run.claim(
        f"Sparse machine: smallest {statement}", min(sparse_factors), ">", 2, "control", judged=True, source=LINEAR
    )


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (models, depths), (model_axes, width_axes) = measured, run.figure(2)
    for number, runner in enumerate(RUNNERS):
        estimates = [[each.value, *(each.interval or ())] for each in accuracies(run, models, runner)]
        value, low, high = np.transpose(estimates)
        places = np.arange(len(models)) + (number - 1) / 5
        model_axes.errorbar(places, value, [value - low, high - value], fmt="os^"[number], capsize=2, label=runner)
    names = [f"{row['model']}: error {row['error']:.0e}".replace(": ", "\n") for row in models]
    model_axes.set_xticks(range(len(models)), names)
    model_axes.set(ylabel="share of strings wholly right, with 95% interval", xlim=(-0.5, len(models) - 0.5))
    model_axes.set_title(f"Three models on one machine of width {models[0]['width']:,}")
    model_axes.legend(loc="center left", fontsize=8)
    labels = {"width": "interpreter: with MLPs of 64 units and norms", "sparse_width": "sparse or random: no MLPs"}
    for (name, label), colour in zip(labels.items(), ("C3", "0.3"), strict=True):
        width_axes.semilogy(run.settings.depths, column(depths, name), label=label, color=colour)
    plots.label_x_ticks(width_axes, run.settings.depths)
    width_axes.set(xlabel="layers of the target", ylabel="width of the machine")
    width_axes.set_title("Machines for targets of width 16 with 4 heads")
    width_axes.legend(fontsize=8)


LAPTOP = Settings(
    length=16,
    machine={"outputs": 5, "width": 44, "layers": 3, "heads": 2, "head_dim": 8, "value_dim": 9, "mlp_width": 32},
    trained={"width": 32, "layers": 2, "heads": 2, "head_dim": 8, "mlp_width": 32},
    steps=1500,
    strings=128,
    depths=[1, 2, 4, 5, 8],
)
SMOKE = Settings(
    length=6,
    machine=LAPTOP.machine | {"heads": 1, "mlp_width": 4},
    trained={"width": 8, "layers": 1, "heads": 1, "mlp_width": 4},
    steps=2,
    strings=CHUNK,
    depths=[1],
)
PAPER = dataclasses.replace(
    LAPTOP, length=100, machine=LAPTOP.machine | {"width": 52}, steps=50_000, strings=1024, depths=[1, 2, 4, 5, 8, 16]
)

EXPERIMENT = Experiment(
    name="universal-interpreter",
    claim="One fixed transformer, whose width is linear in the target's depth, runs trained and hand-built models "
    "that have MLPs and norms.",
    paper="Fixed universal transformers (2605.31423)",
    differs="The interpreter is this project's extension. The paper's machines and targets have attention alone; the "
    "interpreter also has gated MLPs, a gated read-out, and a norm over a part of its stream. Each model is trained "
    "from one seed, since the claims are about its program, and not about how well it was trained. The width of the "
    "sparse machine is computed, not built.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("1 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
