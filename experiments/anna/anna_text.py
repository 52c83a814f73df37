"""Train small byte-level language models on novels with planted facts, and ask for facts in a million held-out bytes.

Each model has three layers. The first looks far, with the parts of anna-length, and the other two model the text. Its
lookup is trained first, on facts alone: in a mix with text, no trial found it within these steps. Only its queries,
keys and values are kept, since the rest grows large and would drown the text.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from attnlab import Config, Transformer, results, training
from attnlab.attention import Anna, Kernel, Softmax
from attnlab.experiments.anna.helpers.planted_text import FIRST_BYTE, ITEM_BYTES, PlantedText, novels
from attnlab.model import Rotary, ShortConv
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots, select

FACTS_ALONE, MIXED = PlantedText(96, facts=8, questions=8), PlantedText(192, facts=8, questions=8)
IDLE_ON_TEXT = "in the ANNA layer 99% of the bytes of a text attend to no key, so the model has one layer fewer for it"
WIDTH, WINDOW, BYTES_PER_FACT = 64, 32, 256
ANNA, SOFTMAX, WINDOWS = "windows with ANNA", "full softmax", "windows only"
# The kernel of the first layer, and that of the other two.
KERNELS: dict[str, tuple[Kernel, Kernel]] = {
    ANNA: (Anna(16, 32), Softmax(window=WINDOW)),
    SOFTMAX: (Softmax(8, cosine=True), Softmax()),
    WINDOWS: (Softmax(8, cosine=True, window=WINDOW), Softmax(window=WINDOW)),
}
# The first layer's kernel on long inputs, after anna-length: more tables and hashes, or a raised scale.
FOR_LONG_INPUTS: dict[str, Kernel] = {
    ANNA: Anna(32, 40),
    SOFTMAX: Softmax(32, cosine=True),
    WINDOWS: KERNELS[WINDOWS][0],
}


@dataclasses.dataclass(frozen=True)
class Settings:
    models: list[str]
    lookup_steps: int
    steps: int
    lengths: list[int]  # in increasing order
    longest_for_softmax: int  # the longest input on which every row of full attention is computed
    questions: int  # at each length, for each seed
    seeds: int


def build(name: str, seed: int) -> Transformer:
    far, near = KERNELS[name]
    parts: dict[str, Any] = {"positions": (None, Rotary(), Rotary()), "projections": ShortConv(6)}
    config = Config.for_task(
        MIXED, width=WIDTH, layers=3, heads=1, mlp_width=2 * WIDTH, attention=(far, near, near), **parts
    )
    return Transformer(config, rngs=nnx.Rngs(seed))


def fit(settings: Settings, name: str, seed: int) -> Transformer:
    model, options = build(name, seed), {"learning_rate": 1e-2, "seed": seed, "eval_every": 0}
    lookup = Transformer(dataclasses.replace(model.with_layers(1).config, mlp_width=0), rngs=nnx.Rngs(seed))
    learned = training.train(
        lookup, FACTS_ALONE, steps=settings.lookup_steps, hash_schedule="4,4,4", **options
    ).weights()
    of_text, of_facts = model.weights()["embedding"][:FIRST_BYTE], learned["embedding"][FIRST_BYTE:]
    kept = {name: x for name, x in learned.items() if name.startswith("layers.") and ".output." not in name}
    model = model.with_weights(kept | {"embedding": np.vstack([of_text, of_facts * of_text.std() / of_facts.std()])})
    return training.train(model, MIXED, steps=settings.steps, batch_size=16, **options)


def recall(model: Transformer, task: PlantedText, questions: int, seed: int) -> float:
    """Return the share of the questions at which all three letters are right."""
    right = []
    for key in jax.random.split(jax.random.key(seed), -(-questions // task.questions)):
        batch, asking = task.sample_held_out(key, 1), -ITEM_BYTES * task.questions
        is_right = (model(batch.tokens)[0, asking:].argmax(-1) == batch.targets[0, asking:]) | ~batch.mask[0, asking:]
        right.append(is_right.reshape(-1, ITEM_BYTES).all(1))
    return float(np.mean(right))


def lengths_of(settings: Settings, name: str) -> list[int]:
    return [length for length in settings.lengths if name != SOFTMAX or length <= settings.longest_for_softmax]


def train_and_test(run: Run[Settings], name: str, seed: int) -> Row:
    settings, model = run.settings, fit(run.settings, name, seed)
    lengths = lengths_of(settings, name)
    asked = [PlantedText(n, n // BYTES_PER_FACT, min(settings.questions, n // 32)) for n in lengths]
    for_long_inputs, text = model.with_attention({0: FOR_LONG_INPUTS[name]}), novels(MIXED.length)
    trace = model.trace(text.sample_held_out(jax.random.key(0), 8).tokens, maps=False, coverage=True)
    return {
        "bits_per_byte": training.evaluate(model, text, 4 * settings.questions).bits_per_byte,
        "bits_per_byte_for_long_inputs": training.evaluate(for_long_inputs, text, 4 * settings.questions).bits_per_byte,
        "text_bytes_with_no_key": np.asarray(trace.empty_queries)[0, 0],
        "short_recall": recall(model, MIXED, settings.questions, seed),
        "length": lengths,
        "recall": [recall(for_long_inputs, task, settings.questions, seed) for task in asked],
    }


def time_passes(run: Run[Settings], name: str) -> Row:
    model, lengths = build(name, 0).with_attention({0: FOR_LONG_INPUTS[name]}), lengths_of(run.settings, name)
    texts = [novels(length).sample_held_out(jax.random.key(0), 1).tokens for length in lengths]
    costs = [results.measure(lambda m, x: m(x).argmax(-1), model, text, repeats=3)[1] for text in texts]
    return {"length": lengths, "seconds": [cost.seconds for cost in costs]}


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    settings = run.settings
    seeds = [seed + 1 for seed in run.seeds(settings.seeds)]  # The recipe was chosen on the seed 0.
    trained = run.sweep(train_and_test, grid(name=settings.models, seed=seeds), parallel=True)
    return trained, run.sweep(time_passes, grid(name=settings.models))


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    rows, longest, goal = measured[0], run.settings.lengths[-1], "the goal, which was set before any trial"
    for name, relation, origin in ((ANNA, ">=", "extension"), (WINDOWS, "<", "control")):
        if name in run.settings.models:
            statement = f"Median recall among {longest // BYTES_PER_FACT:,} facts in {longest:,} held-out bytes, {name}"
            run.claim(statement, median(column(rows, "recall", name=name)[:, -1]), relation, 0.9, origin, source=goal)
    if SOFTMAX in run.settings.models:
        ratios = column(rows, "bits_per_byte", name=ANNA) / column(rows, "bits_per_byte", name=SOFTMAX)
        statement = f"Median ratio of held-out bits per byte, of {ANNA} to {SOFTMAX} from the same seed"
        run.claim(statement, median(ratios), "<=", 1.03, "extension", source=goal, known=IDLE_ON_TEXT)


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (rows, timings), (of_bits, of_recall, of_time) = measured, run.figure(3, 1.15)
    for number, name in enumerate(run.settings.models):
        bits, lengths, colour = column(rows, "bits_per_byte", name=name), lengths_of(run.settings, name), f"C{number}"
        of_bits.plot([name.replace(" ", "\n", 1)] * len(bits), bits, "o", color=colour, alpha=0.7)
        recalls = np.column_stack([column(rows, "short_recall", name=name), column(rows, "recall", name=name)])
        plots.median_and_range(of_recall, [MIXED.length, *lengths], recalls.T, name, color=colour)
        of_time.plot(lengths, select(timings, name=name)[0]["seconds"], color=colour, label=name)
    of_bits.set(title=f"Held-out text, {MIXED.length} bytes at a time", ylabel="bits per byte, for each seed")
    of_bits.margins(x=0.25)
    of_recall.set(title="Planted facts", ylabel="recall: median and range", ylim=(-0.03, 1.03))
    of_time.set(title="One whole forward pass", ylabel="seconds", yscale="log")
    for axes in (of_recall, of_time):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("bytes")
        axes.legend()


SMOKE = Settings([ANNA], 1, 1, lengths=[256], longest_for_softmax=256, questions=1, seeds=1)
LAPTOP = Settings(list(KERNELS), 500, 1000, [2**12, 2**16, 2**20], longest_for_softmax=2**16, questions=256, seeds=6)
PAPER = dataclasses.replace(LAPTOP, steps=20_000, longest_for_softmax=2**20, questions=2048)

EXPERIMENT = Experiment(
    name="anna-text",
    claim="A byte-level language model with an ANNA layer recalls 90% of the facts that are planted in a million "
    "bytes, with bits per byte within 3% of full softmax.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper trains on no text, so this whole result is this project's extension. The facts are written in "
    "bytes that the text does not use, and are not sentences. The models are tiny and briefly trained, so far context "
    "hardly helps them to predict the text. All share one recipe and one learning rate, which was not tuned.",
    scales={
        "smoke": Scale("20 s", SMOKE, judged=False),
        "laptop": Scale("15 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
