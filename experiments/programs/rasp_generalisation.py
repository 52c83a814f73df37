"""Train on short strings and test on strings two to three times as long, on five problems of Huang et al."""

import dataclasses
import functools
from typing import Any

from attnlab import rasp, tasks, training
from attnlab.attention import Softmax
from attnlab.rasp import aggregate, indices, select, tokens, where
from attnlab.rasp.library import up_to_here
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

# The authors' mean accuracies at the lengths up to 50, 51 to 100, and 101 to 150, from the folder
# algorithmic/lm-out-new-multi-run of github.com/lacoco-lab/length_generalization.
PUBLISHED = {
    "majority": [1.0, 0.9999, 0.9996],
    "sort": [1.0, 0.9996, 0.9937],
    "unique copy": [1.0, 0.9986, 0.9874],
    "parity": [1.0, 0.8295, 0.6206],
    "repeated copy": [1.0, 0.2555, 0.0],
}
GENERALISE = ("majority", "sort", "unique copy")
THRESHOLD = 0.9
SOURCE = "chosen here, between the authors' lowest success (0.96) and their highest failure (0.67)"
# The factor on a trained model's scores that tests whether its attention is too soft. It was chosen on other seeds.
SHARPENING = 2
NO_LAYERS = "majority without layers"


@dataclasses.dataclass(frozen=True)
class Settings:
    longest: dict[str, int]  # by problem, the longest training string; list the slowest problems first
    models: dict[str, dict[str, Any]]  # by problem, fields of `Config`
    training: dict[str, dict[str, Any]]  # by problem, arguments of `training.train`
    seeds: dict[str, int]  # by problem, the models to train
    ranges: int  # the number of ranges of test lengths, up to 3; each is as wide as the range of training lengths
    examples: int  # strings in each evaluation


def exact_program(task: tasks.Algorithmic) -> rasp.Variable:
    """Return a program that predicts the next token of the answer, at any length."""
    end, separator = task.letters, task.letters + 1
    if task.problem == "sort":  # The start token equals `end`, and is the next larger token after the last letter.
        return aggregate(select(tokens, where(tokens == separator, -1, tokens), ">") & up_to_here, tokens, "min", end)
    if task.problem in ("majority", "parity"):
        ones = aggregate(up_to_here, tokens == 1, "sum")
        return where(tokens == separator, 2 * ones >= indices if task.problem == "majority" else ones % 2, end)
    start = aggregate(select(tokens, separator, "==") & up_to_here, indices, "first")
    return aggregate(select(indices, indices - start + 1, "==") & up_to_here, rasp.minimum(tokens, end), "first")


def tasks_of(settings: Settings, problem: str) -> tuple[tasks.Algorithmic, list[tasks.Algorithmic]]:
    """Return the training task, and a test for each range of lengths."""
    longest = settings.longest[problem]
    letters = 3 * longest if problem in ("sort", "unique copy") else 2
    starts = range(0, settings.ranges * longest, longest)
    tests = [tasks.Algorithmic(problem, start + 1, start + longest, letters) for start in starts]
    return tasks.Algorithmic(problem, 1, longest, letters, tests[-1].length), tests


def train_and_score(run: Run[Settings], problem: str, seed: int) -> Row:
    settings, name = run.settings, "majority" if problem == NO_LAYERS else problem
    task, tests = tasks_of(settings, name)
    config = settings.models[name] | {"length": task.positions} | ({"layers": 0} if problem == NO_LAYERS else {})
    (model,) = training.train_seeds(task, [seed], config, **settings.training[name])
    scores = [training.evaluate(model, test, settings.examples, run.seed) for test in tests]
    sharpened = model.with_attention(Softmax(SHARPENING * model.config.qk_dim**-0.5))
    return {
        "longest_test_string": [test.longest for test in tests],
        "accuracy": [score.sequence_accuracy for score in scores],
        "sharpened_accuracy": [
            training.evaluate(sharpened, test, settings.examples, run.seed).sequence_accuracy for test in tests
        ],
        "published_mean": PUBLISHED[name][: len(tests)],
        "token_error": [score.error for score in scores],
        "trivial_token_error": [score.baseline for score in scores],
    }


def score_program(run: Run[Settings], problem: str) -> Row:
    task, (*_, test) = tasks_of(run.settings, problem)
    model = rasp.compile(exact_program(task), task.vocab, test.length, classes=task.vocab)
    return {"compiled_accuracy": training.evaluate(model, test, run.settings.examples, run.seed).sequence_accuracy}


def measure(run: Run[Settings]) -> dict[str, Row]:
    """Return the accuracies for each problem, which are (ranges, seeds), and that of its compiled program."""
    problems = [*run.settings.longest, *([NO_LAYERS] if run.judged else [])]
    seeds = run.settings.seeds | {NO_LAYERS: run.settings.seeds["majority"]}
    cells = [{"problem": problem, "seed": seed} for problem in problems for seed in run.seeds(seeds[problem])]
    rows = run.sweep(train_and_score, cells, parallel=len(cells) > 1)
    programs = {row["problem"]: row for row in run.sweep(score_program, grid(problem=run.settings.longest))}
    return {
        each: programs.get(each, {})
        | {name: column(rows, name, problem=each).T for name in ("accuracy", "sharpened_accuracy")}
        for each in problems
    }


def too_soft(row: Row) -> str | None:
    """Return soft attention as the cause of a low accuracy on the longest strings, if sharpening it helps."""
    before, after = row["accuracy"][-1], row["sharpened_accuracy"][-1]
    if median(after - before).value <= 0:
        return None
    return (
        f"attention is too soft for three times the training length: with the scores times {SHARPENING} and no "
        f"further training, {(after > before).sum()} of {len(after)} seeds gain, and the median is "
        f"{median(after).value:.2f}"
    )


def judge(run: Run[Settings], rows: dict[str, Row]) -> None:
    settings = run.settings
    run.check("each compiled program is exact", all(rows[each]["compiled_accuracy"] == 1 for each in settings.longest))
    claim = functools.partial(run.claim, bound=THRESHOLD, source=SOURCE)
    for problem, longest in reversed(settings.longest.items()):
        trained, longer = map(median, rows[problem]["accuracy"][[0, -1]])
        origin, end = "paper" if longest == 50 else "extension", settings.ranges * longest
        statement = (
            f"{problem.capitalize()}: median accuracy at lengths {end - longest + 1} to {end} (published mean at 101 "
            f"to 150: {PUBLISHED[problem][-1]:.2f})"
        )
        # A model that does not fit its training lengths says nothing about longer ones.
        judged = run.judged and trained.value >= THRESHOLD
        known = too_soft(rows[problem]) if problem == "unique copy" and longest < 50 else None
        claim(statement, longer, ">=" if problem in GENERALISE else "<", origin=origin, judged=judged, known=known)
    if NO_LAYERS in rows:
        statement = "Majority without layers: median accuracy at the longest lengths"
        claim(statement, median(rows[NO_LAYERS]["accuracy"][-1]), "<", origin="control")


def draw(run: Run[Settings], rows: dict[str, Row]) -> None:
    problems, ranges = [problem for problem in PUBLISHED if problem in rows], run.settings.ranges
    for axes, problem in zip(run.figure(len(problems), aspect=0.75), problems, strict=True):
        longest = run.settings.longest[problem]
        plots.median_and_range(axes, range(ranges), rows[problem]["accuracy"], "trained: median and range")
        axes.plot(range(3), PUBLISHED[problem], linestyle="--", label="published mean, trained to 50")
        axes.plot(ranges - 1, rows[problem]["compiled_accuracy"], "k*", markersize=10, label="compiled program")
        axes.set_xticks(range(3), [f"{part * longest + 1}-{(part + 1) * longest}" for part in range(3)])
        axes.set(title=problem, xlabel="length of the string", ylim=(-0.03, 1.05))
        if problem == problems[0]:
            axes.set_ylabel("whole-answer accuracy")
            axes.legend(loc="lower left", fontsize=8)
    title = "Accuracy at the training lengths, and at up to two and three times as long"
    axes.figure.suptitle(f"{title}\n(the published means are for 1-50, 51-100 and 101-150 in every panel)")


def shape(layers: int, heads: int, width: int, mlp_factor: int = 2) -> dict[str, Any]:
    return {"layers": layers, "heads": heads, "width": width, "mlp_width": mlp_factor * width}


SHORT = {"steps": 3000, "learning_rate": 3e-3, "weight_decay": 0.1}
AUTHORS = {"steps": 30_000, "learning_rate": 1e-3, "weight_decay": 0.01, "batch_size": 64}
LAPTOP = Settings(
    longest={"unique copy": 10, "repeated copy": 10, "parity": 10, "sort": 10, "majority": 50},
    models={
        "unique copy": shape(2, 1, 64),
        "repeated copy": shape(2, 4, 32),
        "parity": shape(2, 4, 32),
        "sort": shape(1, 2, 48),
        "majority": shape(1, 1, 16),
    },
    training={
        "unique copy": {"steps": 24_000, "learning_rate": 1e-3, "weight_decay": 0.01},
        **dict.fromkeys(("repeated copy", "parity", "sort"), SHORT),
        "majority": SHORT | {"steps": 1500},
    },
    seeds=dict.fromkeys(PUBLISHED, 6) | {"unique copy": 12},
    ranges=3,
    examples=1024,
)
SMOKE = Settings(
    {"majority": 2}, {"majority": shape(0, 1, 8)}, {"majority": {"steps": 2}}, {"majority": 1}, ranges=1, examples=16
)
PAPER = Settings(
    longest=dict.fromkeys(LAPTOP.longest, 50),
    models={
        "unique copy": shape(2, 1, 64, 4),
        "repeated copy": shape(4, 4, 256, 4),
        "parity": shape(4, 2, 256, 4),
        "sort": shape(1, 2, 256, 4),
        "majority": shape(1, 1, 16, 4),
    },
    training={
        problem: AUTHORS | ({"learning_rate": 1e-4} if problem in ("sort", "parity") else {})
        for problem in LAPTOP.longest
    },
    seeds=LAPTOP.seeds,
    ranges=3,
    examples=2000,
)

EXPERIMENT = Experiment(
    name="rasp-generalisation",
    claim="Trained transformers generalise to longer strings on majority, sorting and unique copying, and not on "
    "parity or repeated copying, although compiled transformers solve all five.",
    paper="Huang et al., A formal framework for understanding length generalization in transformers (2410.02140)",
    differs="At laptop scale only majority has the paper's lengths. The others train on up to 10 letters, not 50. "
    "Unique copy has the authors' rate and about their steps, at half their batch, and the rest have smaller models "
    "and a tenth of the steps. The authors' model is a GPT-2, which ties its read-out to its embedding and starts from "
    "smaller weights. Unique copy has 12 seeds, since the first 6 left the interval too wide. "
    "The paper tunes each problem, and keeps only the runs that fit the training lengths; "
    "here every seed counts, and a problem is judged if the median seed fits. At the training lengths, test strings "
    "may repeat training strings.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("10 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
