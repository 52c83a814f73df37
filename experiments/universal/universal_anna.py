"""Run a fixed universal transformer under ANNA, on inputs far longer than those of training.

The class has two layers and no positions. In the first, a window lets a value see its key. In the second, a query finds
that value through the hashes. A machine gets such a model by encoding a trained one, or by training its own embedding.
"""

import dataclasses

import jax
import numpy as np

from attnlab import Config, Transformer, float64, tasks, training, universal
from attnlab.attention import Anna, Softmax
from attnlab.experiments.universal.helpers import embeddings
from attnlab.experiments.universal.helpers.embeddings import FULLY_TRAINED, MODELS, RANDOM, SPARSE, Budget
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

MAX_ERROR, MIN_ACCURACY = 1e-8, 0.99
MACHINES = (SPARSE, RANDOM)


@dataclasses.dataclass(frozen=True)
class Settings:
    keys: int  # of the task; a long input holds them all
    values: int
    pairs: int  # in a training example
    lengths: list[int]  # that of training, and then the longer ones
    head_dim: int
    tables: int
    hashes: int
    budget: Budget
    seeds: int


def task_at(settings: Settings, length: int) -> tasks.Recall:
    pairs = settings.pairs if length == settings.lengths[0] else settings.keys
    return tasks.Recall(length, pairs, settings.keys, settings.values)


def compare_with_programs(target: Transformer, task: tasks.Task, seed: int) -> Row:
    """Return the relative error of each machine's logits on one input, and that of a program with other hash planes."""
    with float64():
        config = dataclasses.replace(target.config, dtype="float64")
        target, tokens = Transformer.from_weights(config, target.weights()), task.sample(jax.random.key(seed), 1).tokens
        machines = {name: embeddings.build(config, name, seed) for name in MACHINES}
        programs = {name: universal.Encoder(machine, tolerance=np.inf)(target)[0] for name, machine in machines.items()}
        other_planes = dataclasses.replace(config.anna_layers()[1], seed=1)
        programs["other planes"] = programs[SPARSE].with_attention({1: other_planes})
        expected = np.asarray(target(tokens))
        gaps = {name: abs(np.asarray(program(tokens)) - expected).max() for name, program in programs.items()}
    return {name: gap / abs(expected).max() for name, gap in gaps.items()}


def train_and_score(run: Run[Settings], model: str, seed: int) -> Row:
    settings, examples = run.settings, run.settings.budget.examples
    short, *_, longest = all_tasks = [task_at(settings, length) for length in settings.lengths]
    sizes = {"width": 64, "layers": 2, "heads": 1, "head_dim": settings.head_dim}
    kernels = Softmax(window=2), Anna(settings.tables, settings.hashes)
    config = Config.for_task(short, **sizes, attention=kernels, positions=None, bias=False, norm=False, mlp_width=0)
    trained = embeddings.train(run, short, model, config, seed, settings.budget)
    scores = [
        training.evaluate(trained, task, max(examples * short.length // task.length, 1), seed) for task in all_tasks
    ]
    row = {"width": trained.config.width, "length": settings.lengths, "accuracy": [1 - each.error for each in scores]}
    return row | (compare_with_programs(trained, longest, seed) if model == FULLY_TRAINED else {})


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(train_and_score, grid(model=MODELS, seed=run.seeds(run.settings.seeds)), parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    short, *_, longest = run.settings.lengths
    errors = [column(rows, name, model=FULLY_TRAINED) for name in MACHINES]
    statement = f"Largest relative error of both machines' logits, on one input of {longest:,} tokens for each target"
    source = "the encoder's tolerance in float64"
    run.claim(statement, np.max(errors), "<=", MAX_ERROR, "extension", judged=True, source=source)
    statement = "Smallest such error of a program with other hash planes"
    run.claim(
        statement, column(rows, "other planes", model=FULLY_TRAINED).min(), ">", MAX_ERROR, "control", source=source
    )
    worse = np.min([column(rows, "accuracy", model=name) for name in MACHINES], 0)
    source = "the paper's 100%, less one point, as in universal-khop"
    for index, length in ((0, short), (-1, longest)):
        statement = (
            f"Median accuracy on {length:,} tokens of the worse machine, after its embedding is trained on {short}"
        )
        run.claim(statement, median(worse[:, index]), ">=", MIN_ACCURACY, "extension", source=source)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings, (accuracy_axes, error_axes) = run.settings, run.figure(2)
    for model in MODELS:
        label = f"{model}, width {column(rows, 'width', model=model)[0]}"
        plots.median_and_range(accuracy_axes, settings.lengths, column(rows, "accuracy", model=model).T, label)
    accuracy_axes.set(xscale="log", xlabel="tokens", ylabel="accuracy: median and range of the seeds")
    accuracy_axes.set_title(f"Trained on {settings.lengths[0]} tokens; a machine trains only its embedding")
    plots.label_x_ticks(accuracy_axes, settings.lengths)
    accuracy_axes.legend()
    for name in (*MACHINES, "other planes"):
        errors = column(rows, name, model=FULLY_TRAINED)
        error_axes.semilogy([name] * len(errors), errors, "o", color="0.3", alpha=0.6)
    error_axes.axhline(MAX_ERROR, color="0.4", linestyle=":")
    error_axes.set(ylabel="relative error of the logits", xlim=(-0.5, 2.5))
    error_axes.set_title(f"Each trained model, encoded, on {settings.lengths[-1]:,} tokens")


LAPTOP = Settings(
    keys=64,
    values=8,
    pairs=8,
    lengths=[32, 1024, 32_768],
    head_dim=32,
    tables=32,
    hashes=24,
    budget=Budget(steps=1000, rate=0.02),
    seeds=6,
)
SMOKE = Settings(2, 2, 1, [4, 8], head_dim=2, tables=2, hashes=2, budget=Budget(2, 0.02, examples=2), seeds=1)
PAPER = dataclasses.replace(
    LAPTOP, keys=1024, pairs=32, lengths=[128, 2**13, 2**19], budget=Budget(50_000, 0.01, 0.003)
)

EXPERIMENT = Experiment(
    name="universal-anna",
    claim="A fixed universal transformer under ANNA gives a trained ANNA model's outputs on an input a thousand times "
    "as long as those of training, and learns associative recall through the hashes when only its embedding is "
    "trained.",
    paper="Fixed universal transformers (2605.31423)",
    differs="The paper's machines use softmax, so all claims are extensions. A machine has its target's kernels and "
    "hash planes. A long input has 8 times the pairs of a training example, and its other tokens are all queries.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("2 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
