"""Train ANNA directly, with gradients through its hashes, and compare it with the paper's method.

The paper trains with softmax and then replaces it by ANNA. Both methods get the same tables and training steps.
Those models fail on longer k-hop inputs, so models with window layers are also trained, and tested on a million tokens.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypedDict

import numpy as np

from attnlab import tasks, training
from attnlab.attention import Anna, Softmax
from attnlab.experiments.anna.helpers.anna_sizes import score_sizes
from attnlab.model import Rotary
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots, select

DIRECT, UNDAMPED, FROM_SOFTMAX = "through the hashes", "the same, damping 0", "softmax, then ANNA"
WINDOWS, HYBRID = "window layers", "window layers and an ANNA layer"
# With four letters, one recurs within this many tokens in all but 1 of 10,000 cases.
WINDOW = 24


class Job(TypedDict):
    """A task, the size of ANNA for it, and the training methods to compare on it."""

    hops: int  # k of the k-hop task, or 0 for Match2
    length: int
    tables: int
    hashes: int
    steps: int
    goal: float  # the highest error that counts as solving the task
    methods: list[str]


@dataclasses.dataclass(frozen=True)
class Settings:
    jobs: dict[str, Job]  # the tasks, by the name that the claims use
    width: int  # width of the k-hop models
    rate: float  # learning rate
    longer: list[int]  # further lengths at which the directly trained k-hop models are evaluated
    window_task: dict[str, int]  # arguments of the `KHop` on which the models with window layers train
    window_models: list[str]
    window_steps: int
    window_lengths: list[int]  # further lengths at which they are evaluated
    examples: int  # strings in each evaluation
    seeds: int  # models to train for each job and method


@dataclasses.dataclass(frozen=True)
class Scores:
    """The scores of one method on one job. The first axis of each array is the seed."""

    errors: np.ndarray  # for the paper's method, at its best number of hashes
    longer_errors: np.ndarray  # (seeds, longer lengths)
    keys_attended: np.ndarray
    baseline: float


class Measurements(NamedTuple):
    scores: dict[tuple[str, str], Scores]  # by job and method
    window_errors: dict[str, np.ndarray]  # by kind of model: (seeds, the training length and the further ones)


def train_and_score(run: Run[Settings], job: str, method: str, seed: int) -> Row:
    settings, spec = run.settings, run.settings.jobs[job]
    hops, tables, hashes = spec["hops"], spec["tables"], spec["hashes"]
    task: tasks.Task
    config: dict[str, Any]
    if hops:
        task = tasks.KHop(spec["length"], min_hops=hops, max_hops=hops)
        config = {"width": settings.width, "layers": hops.bit_length() + 1, "heads": 2, "mlp_width": settings.width}
        config["positions"] = Rotary(100)
    else:
        task = tasks.Match2(spec["length"])
        config = {"width": 64, "layers": 1, "heads": 1, "mlp_width": 128, "positions": None}
    if method == FROM_SOFTMAX:
        config["attention"] = Softmax(2 if hops else 0.1, cosine=True)
        # This method is not tied to a number of hashes, so it gets the best of several, chosen on the test data.
        sizes = [(tables, count) for count in (1, 2, 4, 8) if count <= hashes]
    else:
        config["attention"] = Anna(tables, hashes, run.seed, damping=0 if method == UNDAMPED else 4)
        sizes = [(tables, hashes)]

    (model,) = training.train_seeds(task, [seed], config, steps=spec["steps"], learning_rate=settings.rate)
    scores = score_sizes(model, task, sizes, settings.examples, data_seed=seed, hash_seed=run.seed)
    best = np.argmin(scores["error"])
    longer = settings.longer if hops and method == DIRECT else []
    longer_tasks = [tasks.KHop(length, min_hops=hops, max_hops=hops) for length in longer]
    fewer_examples = max(1, settings.examples // 8)
    return {
        **{name: values[best] for name, values in scores.items()},
        "error_at_equal_hashes": scores["error"][-1],
        "longer_length": longer,
        "longer_error": [training.evaluate(model, each, fewer_examples, seed).error for each in longer_tasks],
    }


def train_with_windows(run: Run[Settings], layers: str, seed: int) -> Row:
    settings, task = run.settings, tasks.KHop(**run.settings.window_task)
    local, far = task.max_hops.bit_length() + 1, int(layers == HYBRID)
    config = {"width": settings.width, "layers": local + far, "heads": 2, "mlp_width": settings.width}
    parts = {
        "attention": [Softmax(window=WINDOW)] * local + [Anna(16, 8, run.seed)] * far,
        "positions": [Rotary(100)] * local + [None] * far,
    }
    (model,) = training.train_seeds(
        task, [seed], config | parts, steps=settings.window_steps, learning_rate=settings.rate
    )
    lengths = [task.length, *settings.window_lengths]
    examples = [max(1, settings.examples * task.length // length) for length in lengths]
    longer = [dataclasses.replace(task, length=length) for length in lengths]
    scores = [training.evaluate(model, each, count, seed) for each, count in zip(longer, examples, strict=True)]
    return {"longer_length": lengths, "longer_error": [score.error for score in scores]}


def measure(run: Run[Settings]) -> Measurements:
    pairs = [(job, method) for job, spec in run.settings.jobs.items() for method in spec["methods"]]
    seeds = run.seeds(run.settings.seeds)
    cells = [{"job": job, "method": method, "seed": seed} for job, method in pairs for seed in seeds]
    rows = run.sweep(train_and_score, cells, parallel=True)
    measured = {}
    for job, method in pairs:
        runs = select(rows, job=job, method=method)
        measured[job, method] = Scores(
            errors=column(runs, "error"),
            longer_errors=column(runs, "longer_error"),
            keys_attended=column(runs, "keys_attended"),
            baseline=runs[0]["baseline"],
        )
    rows = run.sweep(train_with_windows, grid(layers=run.settings.window_models, seed=seeds), parallel=True)
    return Measurements(
        measured, {kind: column(rows, "longer_error", layers=kind) for kind in run.settings.window_models}
    )


def judge(run: Run[Settings], measured: Measurements) -> None:
    settings, jobs = run.settings, run.settings.jobs
    claim = functools.partial(run.claim, source="chosen here, as solving the task")
    direct = {job: measured.scores[job, DIRECT] for job in jobs}
    switched = {job: scores.errors for (job, method), scores in measured.scores.items() if method == FROM_SOFTMAX}
    if switched:
        gain = np.min([errors - direct[job].errors for job, errors in switched.items()], 0)
        statement = (
            "Median error of a switched softmax model minus that of direct training, on the task where it is least"
        )
        claim(statement, median(gain), ">", 0, "extension", source="equal errors")
        multiple = np.min([errors / jobs[job]["goal"] for job, errors in switched.items()], 0)
        statement = "Median error of a switched softmax model as a multiple of the goal, on the task where it is least"
        claim(statement, median(multiple), ">", 1, "control")
    for job, spec in jobs.items():
        statement = (
            f"{job}: median error of ANNA trained directly, with {spec['tables']} tables of {spec['hashes']} hashes"
        )
        claim(statement, median(direct[job].errors), "<=", spec["goal"], "extension")

    task = tasks.KHop(**settings.window_task)
    lengths = f"at length {settings.window_lengths[-1]:,}, after training at {task.length}"
    worse = np.max([errors[:, -1] for errors in measured.window_errors.values()], 0)
    statement = f"{task.max_hops} hops: median error of the worse model with window layers, {lengths}"
    claim(statement, median(worse), "<=", 0.05, "extension")
    longer = [direct[job].longer_errors[:, -1] for job, spec in jobs.items() if spec["hops"] and settings.longer]
    if longer:
        statement = f"Median error with no window layer at length {settings.longer[-1]}, on the task where it is least"
        claim(statement, median(np.min(longer, 0)), ">", 0.05, "control")


def draw(run: Run[Settings], measured: Measurements) -> None:
    by_method, by_length = run.figure(2, 1.6)
    names = {DIRECT: "trained directly", FROM_SOFTMAX: "softmax, then ANNA", UNDAMPED: "trained directly, no damping"}
    for (job, method), scores in reversed(measured.scores.items()):
        label = f"{job}: {names[method]}\nattends to {scores.keys_attended.mean():.0%} of keys"
        by_method.plot(scores.errors, [label] * len(scores.errors), "o", color=f"C{list(names).index(method)}")
        by_method.plot([scores.baseline], [label], "k|", markersize=12)
    by_method.set_xscale("symlog", linthresh=1e-3, linscale=0.5)
    by_method.set(xlabel="error of each seed (black bar: best trivial guess)", xlim=(-2e-4, 1))
    by_method.set_title("Error by training method\n(softmax, then ANNA: at its best number of hashes)")
    by_method.tick_params(axis="y", labelsize=8)

    for number, (job, spec) in enumerate(run.settings.jobs.items(), len(names)):  # not the methods' colours
        if spec["hops"]:
            scores = measured.scores[job, DIRECT]
            errors = np.column_stack([scores.errors, scores.longer_errors]).T
            label = f"ANNA alone, {job}, trained at {spec['length']}"
            plots.median_and_range(by_length, [spec["length"], *run.settings.longer], errors, label, color=f"C{number}")
    task = tasks.KHop(**run.settings.window_task)
    for colour, (kind, errors) in zip(("C9", "black"), measured.window_errors.items(), strict=False):
        label = f"{kind}, {task.max_hops} hops, trained at {task.length}"
        plots.median_and_range(by_length, [task.length, *run.settings.window_lengths], errors.T, label, color=colour)
    by_length.set_xscale("log", base=2)
    by_length.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    by_length.set(xlabel="length", ylabel="error: median and range of seeds", ylim=(-2e-4, 1))
    by_length.set_title("k-hop on longer inputs")
    plots.legend_below(by_length, columns=1)


ALL_METHODS = [DIRECT, UNDAMPED, FROM_SOFTMAX]
LAPTOP = Settings(
    jobs={
        "2 hops": Job(hops=2, length=24, tables=16, hashes=4, steps=3000, goal=0.05, methods=[DIRECT]),
        "1 hop": Job(hops=1, length=32, tables=16, hashes=8, steps=2000, goal=0.02, methods=ALL_METHODS),
        "Match2": Job(hops=0, length=32, tables=8, hashes=4, steps=2000, goal=0.002, methods=[DIRECT, FROM_SOFTMAX]),
    },
    width=32,
    rate=0.01,
    longer=[64, 256],
    window_task={"length": 100, "min_hops": 2, "max_hops": 2},
    window_models=[HYBRID, WINDOWS],
    window_steps=1000,
    window_lengths=[2**12, 2**20],
    examples=512,
    seeds=6,
)
SMOKE_JOB = Job(hops=1, length=8, tables=2, hashes=2, steps=5, goal=0.02, methods=[DIRECT])
SMOKE = dataclasses.replace(
    LAPTOP,
    jobs={"1 hop": SMOKE_JOB},
    longer=[16],
    window_task={"length": 8, "min_hops": 0, "max_hops": 0},
    window_models=[WINDOWS],
    window_steps=2,
    window_lengths=[8],
    examples=16,
    seeds=1,
)
PAPER_JOBS = {
    f"{hops} hops": Job(hops=hops, length=100, tables=32, hashes=8, steps=100_000, goal=goal, methods=ALL_METHODS)
    for hops, goal in ((8, 0.05), (4, 0.05), (2, 0.05), (1, 0.02))
}
PAPER = dataclasses.replace(
    LAPTOP,
    jobs=PAPER_JOBS,
    width=128,
    rate=1e-3,
    longer=[400, 1600],
    window_task={"length": 100, "max_hops": 8},
    window_steps=100_000,
)

EXPERIMENT = Experiment(
    name="anna-direct",
    claim="ANNA can be trained directly, through its hashes, to a lower error than a softmax model has when it is "
    "switched to the same number of tables.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper leaves direct training open, so this whole result is this project's extension. The k-hop "
    "models use rotary positions. Each softmax model is switched to its best number of hashes, among 1, 2, 4 "
    "and 8 up to the directly trained model's, which is chosen on the test data.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("10 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
