"""Compile the programs of the RASP library for growing lengths, and check them on strings of up to a million tokens."""

import dataclasses
import time

import numpy as np

from attnlab import rasp, results
from attnlab.experiments.programs.helpers import compiled, program_labels
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots, select

HOPS, BASE = 21, 10
PROGRAMS = {name: getattr(rasp.library, name) for name in program_labels.LABELLERS}
PROGRAMS |= {"khop": rasp.library.khop(HOPS), "addition": rasp.library.addition(BASE)}
LABELLERS = program_labels.LABELLERS | {
    "khop": lambda string: program_labels.khop(string, HOPS),
    "addition": lambda string: program_labels.addition(string, BASE),
}
VOCABS = {"prefix_sum": 10, "dyck1": 2, "parity": 2, "khop": 8, "addition": BASE**2}
DEFAULT_VOCAB = 256
# This program has 2 layers while float32 can recover its sum from a mean, and a scan beyond that. The growth of its
# depth is fitted at lengths that all take the scan.
CHANGES_ROUTE, LONG_ROUTE_LENGTHS = "prefix_sum", (2**16, 2**18, 2**20)


@dataclasses.dataclass(frozen=True)
class Settings:
    programs: list[str]  # names from `PROGRAMS`
    lengths: list[int]  # the lengths at which all of them run, in increasing order
    longest_programs: list[str]  # those that also run at the longest length
    longest: int


def draw_string(rng: np.random.Generator, program: str, length: int, vocab: int) -> np.ndarray:
    """Draw a string whose answers depend on distant tokens. On uniform tokens, several programs hardly vary."""
    if program == "dyck1":  # The absolute value of a random walk is balanced again and again, until one flip.
        string = (np.diff(abs(rng.choice([-1, 1], length).cumsum()), prepend=0) < 0).astype(int)
        string[3 * length // 4 :] = rng.integers(0, 2, length - 3 * length // 4)
        return string
    if program == "running_max":
        return rng.integers(0, 1 + vocab * np.arange(length) // length)
    if program == "addition":  # Most columns sum to 9, and pass their carry on.
        first = rng.integers(0, BASE, length)
        second = np.where(rng.random(length) < length**-0.5, rng.integers(0, BASE, length), BASE - 1 - first)
        return BASE * first + second
    if program in VOCABS:
        return rng.integers(0, vocab, length)
    # Under Zipf's law, some tokens fill most of the string, and others are rare.
    weights = rng.permutation(1.0 / np.arange(1, vocab + 1) ** 2)
    return rng.choice(vocab, length, p=weights / weights.sum())


def run_program(run: Run[Settings], program: str, length: int) -> Row:
    vocab = VOCABS.get(program, DEFAULT_VOCAB)
    string = draw_string(run.rng(program, length), program, length, vocab)
    truth = LABELLERS[program](string.tolist())
    start = time.perf_counter()
    model = rasp.compile(PROGRAMS[program], vocab, length)
    build_seconds = time.perf_counter() - start
    # The output is compared as it is, without the rounding of `rasp.read`.
    values, cost = results.measure(lambda model, tokens: model(tokens)[0, :, 0], model, string[None])
    row = {"errors": (np.asarray(values) != truth).sum(), "distinct_answers": len(set(truth)), **compiled.sizes(model)}
    if length == run.settings.lengths[0]:
        truncated = model.with_layers(model.config.layers - 1)
        row["errors_without_last_layer"] = (rasp.read(truncated, string[None])[0] != truth).sum()
        if program == CHANGES_ROUTE:
            row["long_route_layers"] = [
                rasp.compile(PROGRAMS[program], vocab, n).config.layers for n in LONG_ROUTE_LENGTHS
            ]
    total_seconds = build_seconds + cost.compile_seconds + cost.seconds
    return row | {"seconds": cost.seconds, "total_seconds": total_seconds, "peak_gib": cost.peak_gib}


def measure(run: Run[Settings]) -> list[Row]:
    settings = run.settings
    cells = grid(program=settings.programs, length=settings.lengths)
    return run.sweep(run_program, [*cells, *grid(program=settings.longest_programs, length=[settings.longest])])


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    statement = (
        f"Wrong values of {len(settings.programs)} programs on one random string of each length up to "
        f"{settings.lengths[-1]:,}, and of {', '.join(settings.longest_programs)} on {settings.longest:,} tokens"
    )
    run.claim(statement, column(rows, "errors").sum(), "==", 0, "extension", source=compiled.EXACT)
    statement = "Fewest wrong values of any program when its last layer is removed, at the shortest length"
    truncated = column(rows, "errors_without_last_layer", length=settings.lengths[0])
    run.claim(statement, truncated.min(), ">", 0, "control", source=compiled.NOT_EXACT)
    judge_growth(run, rows)


def judge_growth(run: Run[Settings], rows: list[Row]) -> None:
    def exponent(program: str, size: str) -> float:
        own = select(rows, program=program)
        if program == CHANGES_ROUTE and size == "layers":
            return compiled.log_exponent(LONG_ROUTE_LENGTHS, own[0]["long_route_layers"])
        return compiled.log_exponent(column(own, "length"), column(own, size))

    sizes = ("layers", "width", "mlp_width")
    largest = max(exponent(program, size) for program in run.settings.programs for size in sizes)
    statement = "Largest exponent b of any program's depth, width or MLP width, fitted as log(length)^b"
    judged = len(run.settings.lengths) >= 3
    run.claim(statement, largest, "<", compiled.LOGARITHMIC, "extension", judged=judged, source=compiled.HALFWAY)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    panels = run.figure(3)
    labels = {"layers": "layers", "width": "width of the stream", "seconds": "seconds, without compilation"}
    for axes, (quantity, label) in zip(panels, labels.items(), strict=True):
        for number, name in enumerate(run.settings.programs):
            lengths, values = column(rows, "length", program=name), column(rows, quantity, program=name)
            linestyle = "-" if name in run.settings.longest_programs else [":", "--"][number % 2]
            axes.plot(lengths, values, label=name, linestyle=linestyle)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="tokens", ylabel=label)
    panels[0].set_title("Depth of the compiled models")
    panels[1].set_title("Width of the compiled models")
    errors, values = column(rows, "errors").sum(), column(rows, "length").sum()
    panels[2].set_title(f"Time of one forward pass\n({errors} wrong values in {values:,})")
    panels[2].set_yscale("log")
    plots.legend_on_right(panels[2])


LAPTOP = Settings(list(PROGRAMS), [2**8, 2**12, 2**16], ["hist", "reverse", "sort", "induction"], longest=2**20)
SMOKE = Settings(["induction"], [2**4], ["induction"], longest=2**10)
PAPER = dataclasses.replace(LAPTOP, longest_programs=list(PROGRAMS))

EXPERIMENT = Experiment(
    name="rasp-long",
    claim="RASP programs compile to transformers of logarithmic size that are exact on 65,536 tokens, and the four "
    "that are run on a million are exact there too.",
    paper="Weiss, Goldberg and Yahav, Thinking like transformers (2106.06981)",
    differs="The paper defines the language, and builds no weights, so every claim here is an extension. Values are "
    "integers, attention is exact match, and the answers come from plain Python loops. The depth of prefix_sum jumps "
    "from 2 layers to a scan, so its growth is fitted from 65,536 tokens on.",
    scales={"smoke": Scale("8 s", SMOKE), "laptop": Scale("1 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
