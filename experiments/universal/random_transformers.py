"""Train only the embeddings and the read-out of a random transformer on four tasks, beside full training."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab import Config, Transformer, tasks, training
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median

MODULAR, NEEDLE, DECIMAL, PARENTHESES = "modular addition", "needle in a haystack", "decimal addition", "parentheses"
TASKS = {DECIMAL: tasks.DecimalAddition, NEEDLE: tasks.Needle, PARENTHESES: tasks.Dyck, MODULAR: tasks.ModularAddition}
WIDE, NARROW, FULL = MODELS = "random and wide", "random and narrow", "fully trained and narrow"
# The paper's accuracies, at the widths 1,024 and 16.
PUBLISHED = {(task, WIDE): 1.0 for task in TASKS} | {(PARENTHESES, NARROW): 0.873}
MIN_ACCURACY, HELD_OUT = 0.99, 0.05
PAPER_ACCURACY = "the paper's 100% at width 1,024, less one point"


@dataclasses.dataclass(frozen=True)
class Settings:
    tasks: dict[str, dict[str, Any]]  # the fields of each task
    widths: dict[str, int]  # for each model
    mlp_factor: int  # the MLP's hidden units, as a multiple of the width
    embedding_scale: float  # the standard deviation of the initial embeddings
    rates: dict[str, float]  # the learning rate for each model
    training: dict[str, dict[str, Any]]  # for each task, further arguments of `training.train`
    examples: int  # in each test
    seeds: int
    groks: bool = False  # whether the training is long enough to judge modular addition on held-out sums


def train_and_test(run: Run[Settings], task: str, model: str, seed: int) -> Row:
    """Return the share of test examples that a model gets wholly right."""
    settings, width = run.settings, run.settings.widths[model]
    train_set = test_set = TASKS[task](**settings.tasks[task])
    config = Config.for_task(
        train_set, width=width, layers=2, heads=4, mlp_width=settings.mlp_factor * width, activation="gelu_tanh"
    )
    if task == MODULAR:
        train_set, test_set = train_set.all_examples().split(1 - HELD_OUT, seed)
    initial = Transformer(config, rngs=nnx.Rngs(seed))
    rng, names = run.rng("embedding", seed), ("embedding", "positions.table")
    tables = {name: rng.normal(0, settings.embedding_scale, initial.weights()[name].shape) for name in names}
    trainable = "all" if model == FULL else "embeddings"
    options: dict[str, Any] = {
        "learning_rate": settings.rates[model],
        "eval_every": 0,
        "log_every": 500,
    } | settings.training[task]
    trained = training.train(initial.with_weights(tables), train_set, seed=seed, trainable=trainable, **options)

    test_key = jax.random.key(run.rng("test", seed).integers(2**31))
    batch = test_set.batch if task == MODULAR else test_set.sample(test_key, settings.examples)
    is_right = np.asarray(trained(batch.tokens, key_mask=batch.key_mask).argmax(-1) == batch.targets)
    return {"accuracy": is_right.all(1, where=np.asarray(batch.mask)).mean()}


def measure(run: Run[Settings]) -> list[Row]:
    cells = grid(model=MODELS, task=run.settings.tasks, seed=run.seeds(run.settings.seeds))
    return run.sweep(train_and_test, cells, parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    for task in settings.tasks:
        statement = f"{task.capitalize()}: median accuracy of a random transformer of width {settings.widths[WIDE]}"
        judged = run.judged and (task != MODULAR or settings.groks)
        accuracy = median(column(rows, "accuracy", task=task, model=WIDE))
        run.claim(statement, accuracy, ">=", MIN_ACCURACY, "extension", judged=judged, source=PAPER_ACCURACY)
    narrow = np.array([column(rows, "accuracy", task=task, model=NARROW) for task in settings.tasks if task != MODULAR])
    statement = f"Median accuracy of a random transformer of width {settings.widths[NARROW]}"
    statement += ", averaged over the tasks besides modular addition"
    run.claim(statement, median(narrow.mean(0)), "<", MIN_ACCURACY, "control", source=PAPER_ACCURACY)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings, (axes,) = run.settings, run.figure(1, 2.4)
    for place, task in enumerate(settings.tasks):
        for number, model in enumerate(MODELS):
            x, accuracy = place + (number - 1) / 4, column(rows, "accuracy", task=task, model=model)
            label = f"{model} (width {settings.widths[model]})" if place == 0 else None
            axes.plot([x] * len(accuracy), accuracy, "os^"[number], color=f"C{number}", alpha=0.6, label=label)
            axes.plot([x + 0.06] * 2, median(accuracy).interval or (np.nan,) * 2, "-", marker="_", color=f"C{number}")
            if (task, model) in PUBLISHED:
                label = "the paper (widths 1,024 and 16, larger tasks)" if place == 0 else None
                axes.plot(x - 0.06, PUBLISHED[task, model], "*", color="black", markersize=8, label=label)
    sizes = [", ".join(f"{name} {value}" for name, value in fields.items()) for fields in settings.tasks.values()]
    axes.set_xticks(range(len(sizes)), [f"{task}\n{size}" for task, size in zip(settings.tasks, sizes, strict=True)])
    axes.set(ylabel="share of test examples wholly right", ylim=(-0.04, 1.04))
    axes.set_title("Training only the embeddings: each seed, and the median's 95% interval")
    axes.figure.legend(loc="outside lower center", ncols=2, fontsize=8)
    run.latex_table(rows, "accuracy", by=["task", "model"])


LAPTOP = Settings(
    tasks={
        DECIMAL: {"digits": 2},
        NEEDLE: {"pairs": 5, "values": 16},
        PARENTHESES: {"length": 16},
        MODULAR: {"modulus": 31},
    },
    widths={WIDE: 128, NARROW: 16, FULL: 16},
    mlp_factor=4,
    embedding_scale=0.02,
    rates={WIDE: 0.003, NARROW: 0.01, FULL: 0.01},
    training={
        task: {"steps": 5000 if task in (DECIMAL, PARENTHESES) else 2000, "batch_size": 32, "weight_decay": 0.001}
        for task in TASKS
    },
    examples=1024,
    seeds=6,
)
SMOKE = dataclasses.replace(
    LAPTOP,
    tasks={name: LAPTOP.tasks[name] for name in (NEEDLE, MODULAR)},
    widths=dict.fromkeys(MODELS, 8),
    training={task: {"steps": 2} for task in TASKS},
    examples=8,
    seeds=1,
)
AUTHORS = {"steps": 10_000, "batch_size": 1000, "warmup": 500, "weight_decay": 0.001}
PAPER = dataclasses.replace(
    LAPTOP,
    tasks={DECIMAL: {"digits": 10}, NEEDLE: {"pairs": 30}, PARENTHESES: {"length": 60}, MODULAR: {"modulus": 199}},
    widths={WIDE: 1024, NARROW: 16, FULL: 16},
    mlp_factor=4,
    rates=dict.fromkeys(MODELS, 0.001),
    training=dict.fromkeys(TASKS, AUTHORS) | {MODULAR: AUTHORS | {"steps": 47_000, "batch_size": 4000}},
    seeds=10,
    groks=True,
)

EXPERIMENT = Experiment(
    name="random-transformers",
    claim="A wide transformer whose layers stay random learns decimal addition, retrieval and balanced parentheses "
    "when only its embeddings and read-out are trained. A narrow one does not learn all three.",
    paper="Zhong and Andreas, Algorithmic capabilities of random transformers (2410.04368)",
    differs="At laptop scale the models, the tasks and the training are far smaller than the paper's, so all claims "
    "are extensions. The parentheses have one length, and half of the unbalanced strings have equal counts and the "
    "right ends. Modular addition is tested on the 5% of the sums that are held out, and the other tasks on fresh "
    "samples, which at laptop scale may have occurred in training. The authors train modular addition for about 5,000 "
    "epochs and the laptop scale for 70, so there it is not judged. The rates and the tasks' sizes were chosen on "
    "another seed. Decimal addition and parentheses get 5,000 steps, because 2,000 were too few on these seeds.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("7 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
