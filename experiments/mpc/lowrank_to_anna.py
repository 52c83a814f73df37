"""Compile random and trained low-rank transformers to ANNA transformers, and compare their logits."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from attnlab import Config, Transformer, float64, mpc, tasks, training
from attnlab.attention import Anna, Linear, Softmax
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots

RANDOM = "random"
TOLERANCE = 1e-9
INPUTS = 64
ROUNDING = "exact in real numbers; the allowance for rounding is chosen here"


@dataclasses.dataclass(frozen=True)
class Settings:
    features: list[str]  # feature maps of `Linear` for the random models
    layers: list[int]  # depths of the random models
    trained: list[tuple[str, str]]  # the task ("Dyck" or "Match2") and feature map of each trained two-layer model
    steps: int  # training steps


def compile_and_compare(run: Run[Settings], weights: str, features: str, layers: int) -> Row:
    task: tasks.Task = tasks.Match2(16, 7) if weights == "trained on Match2" else tasks.Dyck(16)
    config = Config.for_task(task, width=16, layers=layers, heads=4, attention=Linear(features))
    models = [Transformer(config, rngs=nnx.Rngs(seed)) for seed in run.seeds()]
    scores = []
    if weights != RANDOM:
        models = training.train(models, task, steps=run.settings.steps, seed=run.seed, eval_every=0)
        scores = [training.evaluate(model, task, 256, run.seed) for model in models]

    tokens = task.sample(jax.random.key(run.seed), INPUTS).tokens
    differences, softmax_differences = [], []
    for model in models:
        compiled = mpc.from_low_rank(model, Anna())
        logits = compiled(tokens)
        differences.append(np.abs(logits - model(tokens)).max())
        softmax_differences.append(np.abs(logits - model.with_attention(Softmax())(tokens)).max())
    return {
        "extra_layers": compiled.config.layers - layers,
        "width": compiled.config.width,
        "difference": differences,
        "difference_to_softmax": softmax_differences,
        "task_error": [score.error for score in scores],
        "baseline": [score.baseline for score in scores],
    }


def measure(run: Run[Settings]) -> list[Row]:
    settings = run.settings
    cells = [{"weights": f"trained on {task}", "features": name, "layers": 2} for task, name in settings.trained]
    cells += grid(weights=[RANDOM], features=settings.features, layers=settings.layers)
    with float64():
        return run.sweep(compile_and_compare, cells, parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    run.check("compiling adds at most one layer to a model", column(rows, "extra_layers").max() <= 1)
    trained, random = np.split(column(rows, "difference"), [len(run.settings.trained)])
    for kind, differences in (("trained", trained), ("random", random)):
        statement = (
            f"Largest difference in the logits between {differences.size} {kind} low-rank models and their ANNA forms, "
            f"on {INPUTS} random inputs in float64"
        )
        run.claim(statement, differences.max(), "<", TOLERANCE, "paper", source=ROUNDING)
    statement = "Smallest difference in the logits between an ANNA form and its source weights run with softmax"
    source = "the tolerance of the exact claims"
    run.claim(statement, column(rows, "difference_to_softmax").min(), ">", TOLERANCE, "control", source=source)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    (axes,) = run.figure(1, 2.3)
    seeds = len(run.seeds())
    names = np.repeat([f"{row['weights']}, {row['features']}, depth {row['layers']}" for row in rows], seeds)
    axes.semilogx(column(rows, "difference").ravel(), names, linestyle="", label="from the low-rank model")
    axes.semilogx(column(rows, "difference_to_softmax").ravel(), names, linestyle="", label="control: from softmax")
    axes.axvline(TOLERANCE, color="0.4", linestyle="--", linewidth=1, label="claimed maximum")
    axes.locator_params(axis="x", numticks=6)
    axes.set(xlabel="largest difference in the logits", title=f"Compiled ANNA models, {seeds} seeds each")
    plots.legend_on_right(axes)


SMOKE = Settings(features=["elu"], layers=[1], trained=[("Dyck", "elu")], steps=2)
LAPTOP = Settings(
    features=["elu", "relu", "taylor"], layers=[1, 3], trained=[("Dyck", "elu"), ("Match2", "taylor")], steps=500
)
PAPER = dataclasses.replace(LAPTOP, layers=[1, 4, 12], steps=20_000)

EXPERIMENT = Experiment(
    name="lowrank-to-anna",
    claim="A low-rank transformer compiles to an ANNA transformer with the same logits, using O(1) layers for each of "
    "its layers.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper's proof goes through massively parallel computation. Here one ANNA head with a constant key "
    "computes the sum over positions directly, which also works for causal attention.",
    scales={"smoke": Scale("20 s", SMOKE), "laptop": Scale("40 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
