"""Train one layer to look up keys in 96 tokens, and test it on up to a million, under ANNA and under its rivals.

All kernels get the same model, steps and choice of learning rates, which is made on a seed that is not judged. After
training, ANNA's hashes and the scale of the other kernels' scores are chosen on a long validation sample.
"""

import dataclasses

from flax import nnx

from attnlab import Config, Transformer, results, tasks, training
from attnlab.attention import Anna, Entmax, GatedDelta, Kernel, LearnedScale, Linear, Softmax
from attnlab.experiments.anna.helpers.long_lookups import LastRows, lookup_of_length, score_queries
from attnlab.model import Part, ShortConv
from attnlab.results import Experiment, Row, Run, Scale, Stages, grid, median, plots, select

TASK, WIDTH, GOAL = tasks.Lookup(pairs=8, queries=8), 64, 0.99
# The two learned scales start small. From the default, entmax gives each token to itself alone, and learns nothing.
KERNELS: dict[str, Kernel | Part] = {
    "ASEntmax": LearnedScale(Entmax(scale=1 / 256, beta=0)),
    "cosine softmax": Softmax(8, cosine=True),
    "ANNA": Anna(16, 32),
    "softmax": Softmax(WIDTH**-0.5),
    "softmax, learned scale": LearnedScale(Softmax(1 / 64)),
    "gated delta rule": GatedDelta(),
    "linear": Linear(),
}
AS_TRAINED, FEW_HASHES = "ANNA, 32 hashes as in late training", "ANNA, 12 hashes as in mid-training"
SWITCHED, UNSCALED = "cosine softmax, then ANNA", "softmax, scale as in training"
CHOICE_SEED = 2**30  # No run's judged seeds reach this one.


@dataclasses.dataclass(frozen=True)
class Settings:
    kernels: list[str]
    steps: int
    rates: list[float]  # the learning rates to choose from
    hashes: list[int]  # ANNA's choices for the longest length, at 32 tables
    sharpenings: list[float]  # the other kernels' choices of a factor on their scores
    choice_length: int  # the length at which the rate and that factor are chosen
    lengths: list[int]
    extra_length: int  # at which one ANNA model is also tested
    queries: int  # at each length, for each seed
    max_seconds: float  # a kernel is timed at the next length while a pass takes less than this
    seeds: int


def build(kernel: str, seed: int) -> Transformer:
    parts = {"positions": None, "projections": ShortConv(6), "attention": KERNELS[kernel]}
    return Transformer(Config.for_task(TASK, width=WIDTH, layers=1, heads=1, mlp_width=0, **parts), rngs=nnx.Rngs(seed))


def fit(settings: Settings, kernel: str, rate: float, seed: int) -> Transformer:
    return training.train(build(kernel, seed), TASK, steps=settings.steps, learning_rate=rate, seed=seed, eval_every=0)


def score(model: Transformer, length: int, queries: int, seed: int, sharpening: float = 1) -> training.Score:
    """Score a model at a length. A quadratic kernel computes only the rows of the queries, which is exact here."""
    task, kernel = lookup_of_length(length, queries), model.config.attention
    inner = kernel.kernel if isinstance(kernel, LearnedScale) else kernel
    if isinstance(inner, Softmax | Entmax) and inner.scale:
        rows = LastRows(dataclasses.replace(inner, scale=sharpening * inner.scale), task.length - task.table_length)
        model = model.with_attention(rows if inner is kernel else LearnedScale(rows)).with_weights(model.weights())
    return score_queries(model, task, queries, seed)


def validate(settings: Settings, model: Transformer, seed: int) -> tuple[float, float, float]:
    """Return the error, the loss and the factor on the scores of a model's best choice, on examples of their own."""
    has_scores = isinstance(model.config.attention, Softmax | LearnedScale)
    factors = settings.sharpenings if has_scores else [1]
    scores = {f: score(model, settings.choice_length, settings.queries, CHOICE_SEED + seed, f) for f in factors}
    return min((each.error, each.loss, factor) for factor, each in scores.items())


def train_at_rate(run: Run[Settings], kernel: str, rate: float) -> Row:
    model = fit(run.settings, kernel, rate, CHOICE_SEED)
    error, loss, _ = validate(run.settings, model, CHOICE_SEED)
    return {
        "validation_error": error,
        "validation_loss": loss,
        "short_error": training.evaluate(model, TASK, 256).error,
    }


def train_and_test(run: Run[Settings], kernel: str, rate: float, seed: int) -> Row:
    settings, model = run.settings, fit(run.settings, kernel, rate, seed)
    variants = {kernel: (model, 1.0)}
    if isinstance(model.config.attention, Softmax | LearnedScale):
        variants[kernel] = model, validate(settings, model, seed)[2]
    if kernel == "softmax":
        variants[UNSCALED] = model, 1
    if kernel in ("ANNA", "cosine softmax"):
        longest, hashed = lookup_of_length(settings.lengths[-1], settings.queries), model.with_attention(Anna())
        sized = training.size_for_length(hashed, longest, tables=[32], hashes=settings.hashes, seed=seed).model
        variants["ANNA" if kernel == "ANNA" else SWITCHED] = sized, 1
    if kernel == "ANNA":
        variants |= {AS_TRAINED: (model, 1), FEW_HASHES: (model.with_attention(Anna(16, 12)), 1)}
    points = [(name, length) for name in variants for length in (TASK.length, *settings.lengths)]
    points += [("ANNA", settings.extra_length)] * (kernel == "ANNA" and seed == run.seeds(settings.seeds)[0])
    return {
        "variant": [name for name, _ in points],
        "tested_with": [
            f"{variants[name][0].config.attention}, scores times {variants[name][1]:g}" for name, _ in points
        ],
        "length": [length for _, length in points],
        "accuracy": [
            1 - score(variants[name][0], length, settings.queries, seed, variants[name][1]).error
            for name, length in points
        ],
    }


def time_passes(run: Run[Settings], kernel: str, hashes: int) -> Row:
    """Time whole forward passes on one example, with every row of the attention."""
    model, lengths, seconds = build(kernel, 0), [], [0.0]
    model = model.with_attention(Anna(32, hashes)) if kernel == "ANNA" else model
    for length in run.settings.lengths:
        if seconds[-1] < run.settings.max_seconds:
            tokens = run.rng(length).integers(0, TASK.vocab, (1, length))
            seconds.append(results.measure(lambda m, x: m(x).argmax(-1), model, tokens, repeats=3)[1].seconds)
            lengths.append(length)
    return {"length": lengths, "seconds": seconds[1:]}


@dataclasses.dataclass(frozen=True)
class Measurements:
    accuracy: dict[str, dict[int, list[float]]]  # by variant and length, for each seed
    timings: list[Row]


def measure(run: Run[Settings]) -> Measurements:
    settings = run.settings
    trials = run.sweep(train_at_rate, grid(kernel=settings.kernels, rate=settings.rates), parallel=True)
    ranked = sorted(trials, key=lambda row: (row["short_error"] + row["validation_error"], row["validation_loss"]))
    rates = {kernel: select(ranked, kernel=kernel)[0]["rate"] for kernel in settings.kernels}
    cells = [
        {"kernel": k, "rate": rate, "seed": seed} for k, rate in rates.items() for seed in run.seeds(settings.seeds)
    ]
    accuracy: dict[str, dict[int, list[float]]] = {}
    for row in run.sweep(train_and_test, cells, parallel=True):
        for variant, length, value in zip(row["variant"], row["length"], row["accuracy"], strict=True):
            accuracy.setdefault(variant, {}).setdefault(length, []).append(value)
    return Measurements(accuracy, run.sweep(time_passes, grid(kernel=settings.kernels, hashes=settings.hashes[-1:])))


def judge(run: Run[Settings], measured: Measurements) -> None:
    longest = run.settings.lengths[-1]
    claims = [
        ("ANNA", "ANNA, sized for the length", ">=", "extension"),
        (FEW_HASHES, "the same weights with the 12 hashes of the middle of their training", "<", "control"),
        (SWITCHED, "a cosine softmax model that is switched to ANNA and sized in the same way", "<", "control"),
    ]
    for variant, description, relation, origin in claims:
        if variant in measured.accuracy:
            statement = f"Median accuracy at {longest:,} tokens, after training on {TASK.length}, of {description}"
            accuracy = median(measured.accuracy[variant][longest])
            run.claim(statement, accuracy, relation, GOAL, origin, source="chosen here, as solving the task")


def draw(run: Run[Settings], measured: Measurements) -> None:
    of_anna, of_rivals, of_time = run.figure(3, 1.15)
    colours = {name: f"C{number}" for number, name in enumerate(["ANNA", *(k for k in KERNELS if k != "ANNA")])}
    colours |= {UNSCALED: "grey", AS_TRAINED: "C9", FEW_HASHES: "C8", SWITCHED: "black"}
    for variant in (name for name in reversed(colours) if name in measured.accuracy):
        by_length = {n: values for n, values in measured.accuracy[variant].items() if n <= run.settings.lengths[-1]}
        axes = of_anna if "ANNA" in variant else of_rivals
        plots.median_and_range(axes, list(by_length), list(by_length.values()), variant, color=colours[variant])
    if extra := measured.accuracy["ANNA"].get(run.settings.extra_length):
        of_anna.plot([run.settings.extra_length], extra[:1], "*", color=colours["ANNA"], label="ANNA, one seed")
    for row in measured.timings:
        of_time.plot(row["length"], row["seconds"], "o-", color=colours[row["kernel"]], label=row["kernel"])
    of_anna.set(title=f"ANNA, trained on {TASK.length} tokens", ylabel="accuracy: median and range", ylim=(-0.03, 1.03))
    of_rivals.set(title="The rivals, trained in the same way", ylim=(-0.03, 1.03))
    of_time.set(title="One whole forward pass", ylabel="seconds", yscale="log")
    for axes in (of_anna, of_rivals, of_time):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("tokens")
        if axes.lines:
            plots.legend_below(axes, columns=1 if axes is of_anna else 2)


LAPTOP = Settings(
    kernels=list(KERNELS),
    steps=600,
    rates=[3e-3, 1e-2, 3e-2],
    hashes=[24, 32, 48],
    sharpenings=[1, 4, 16],
    choice_length=2**16,
    lengths=[4**power for power in range(4, 11)],
    extra_length=2**22,
    queries=128,
    max_seconds=2,
    seeds=6,
)
SMOKE = Settings(["ANNA"], 2, [1e-2], [32], [1], TASK.length, [TASK.length], TASK.length, 8, max_seconds=1, seeds=1)
PAPER = dataclasses.replace(LAPTOP, steps=10_000, choice_length=2**20, queries=2048, max_seconds=30, seeds=12)

EXPERIMENT = Experiment(
    name="anna-length",
    claim="An ANNA model that is trained on 96 tokens looks up keys in a million, with an accuracy of 99% or more.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper tests no length beyond that of training, so this whole result is this project's extension. "
    "Cosine softmax is as accurate once its scale is raised, but its time is quadratic.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("32 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
