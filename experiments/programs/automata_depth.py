"""Simulate automata in logarithmic depth, and counters in constant depth, with compiled RASP programs."""

import dataclasses
import itertools

import numpy as np

from attnlab import rasp
from attnlab.attention import ExactMatch, Softmax
from attnlab.experiments.programs.helpers import compiled, program_labels
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots

SOFTMAX, EXACT = "softmax", "exact match"
S5, COUNTER, HALVED = "S5", "counter mod 5", "S5, one round fewer"
# The next state, by state and token. A swap and a rotation of five states generate the unsolvable group S5.
TRANSITIONS = {
    S5: [[1, 1], [0, 2], [2, 3], [3, 4], [4, 0]],
    "walk between walls": [[max(state - 1, 0), min(state + 1, 5)] for state in range(6)],
    COUNTER: [[state, (state + 1) % 5] for state in range(5)],
}


@dataclasses.dataclass(frozen=True)
class Settings:
    automata: list[str]  # names from `TRANSITIONS`, with S5 and COUNTER among them
    lengths: dict[str, list[int]]  # for SOFTMAX and EXACT, in increasing order
    tokens: int  # the number of random tokens at each length, split into strings
    exhaustive_length: int | None  # all strings of this length are checked too


def simulate(run: Run[Settings], automaton: str, attention: str, length: int) -> Row:
    transitions = TRANSITIONS[S5 if automaton == HALVED else automaton]
    if automaton == COUNTER:
        program = rasp.library.prefix_sum % len(transitions)
    else:
        program = rasp.library.automaton(transitions, length, window=length // 2 if automaton == HALVED else None)
    model = rasp.compile(program, 2, length, Softmax() if attention == SOFTMAX else ExactMatch())
    if length == run.settings.exhaustive_length:
        strings = np.array(list(itertools.product(range(2), repeat=length)))
    else:
        strings = run.rng(length).integers(0, 2, (max(1, run.settings.tokens // length), length))
    truth = [program_labels.automaton(string, transitions) for string in strings.tolist()]
    return {"strings": len(strings), "errors": (rasp.read(model, strings) != truth).sum(), **compiled.sizes(model)}


def measure(run: Run[Settings]) -> list[Row]:
    settings = run.settings
    cells = grid(automaton=[HALVED], attention=[SOFTMAX], length=settings.lengths[SOFTMAX][:1])
    if settings.exhaustive_length:
        cells += grid(automaton=settings.automata, attention=[SOFTMAX], length=[settings.exhaustive_length])
    for attention, lengths in settings.lengths.items():
        cells += grid(automaton=settings.automata, attention=[attention], length=lengths)
    return run.sweep(simulate, cells)


def by_length(run: Run[Settings], rows: list[Row], quantity: str, automaton: str, attention: str) -> np.ndarray:
    swept = [row for row in rows if row["length"] in run.settings.lengths[attention]]
    return column(swept, quantity, automaton=automaton, attention=attention)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    ranges = " and ".join(f"{lengths[-1]:,} under {attention}" for attention, lengths in settings.lengths.items())
    statement = f"Wrong states on at least {settings.tokens:,} random tokens at each length, up to {ranges}"
    if settings.exhaustive_length:
        statement += f", and on all strings of length {settings.exhaustive_length}"
    simulated = [row for row in rows if row["automaton"] != HALVED]
    run.claim(statement, column(simulated, "errors").sum(), "==", 0, "paper", source=compiled.EXACT)
    statement = "Wrong states of S5 with one round of attention fewer"
    run.claim(statement, column(rows, "errors", automaton=HALVED).sum(), ">", 0, "control", source=compiled.NOT_EXACT)

    if fitted := {attention: lengths for attention, lengths in settings.lengths.items() if len(lengths) >= 3}:
        exponent = max(compiled.log_exponent(fitted[each], by_length(run, rows, "layers", S5, each)) for each in fitted)
        statement = "Largest exponent b of the depth for S5, fitted as log(length)^b"
        run.claim(statement, exponent, "<", compiled.LOGARITHMIC, "paper", source=compiled.HALFWAY)
        gain = max(np.ptp(by_length(run, rows, "layers", COUNTER, each)) for each in fitted)
        run.claim("Layers that the counter gains with the length", gain, "==", 0, "extension", source=compiled.CONSTANT)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    panels = run.figure(2)
    for axes, quantity in zip(panels, ("layers", "attending_layers"), strict=True):
        for (number, automaton), attention in itertools.product(enumerate(run.settings.automata), run.settings.lengths):
            axes.plot(
                run.settings.lengths[attention],
                by_length(run, rows, quantity, automaton, attention),
                label=f"{automaton}, {attention}",
                color=f"C{number}",
                linestyle="-" if attention == EXACT else "--",
                markersize=9 - 3 * (number % 3),
            )
        axes.set_xscale("log", base=2)
        axes.set(xlabel="tokens", ylabel=quantity.replace("_", " "), ylim=(0, None))
    panels[0].set_title("Depth of the compiled automata")
    panels[1].set_title("The layers among them that attend")
    plots.legend_on_right(panels[-1])


LAPTOP = Settings(list(TRANSITIONS), {SOFTMAX: [64, 256, 1024], EXACT: [2**8, 2**12, 2**16]}, 2**13, 10)
SMOKE = Settings([S5, COUNTER], {SOFTMAX: [4]}, tokens=64, exhaustive_length=None)
PAPER = Settings(list(TRANSITIONS), {SOFTMAX: [2**6, 2**10, 2**14], EXACT: [2**10, 2**14, 2**18]}, 2**20, 16)

EXPERIMENT = Experiment(
    name="automata-depth",
    claim="Depth logarithmic in the length simulates any automaton, S5 included, and constant depth simulates a "
    "counter.",
    paper="Liu, Ash, Goel, Krishnamurthy and Zhang, Transformers learn shortcuts to automata (2210.10749)",
    differs="Three automata are tested. Every MLP here has one hidden layer, so a round of attention takes several "
    "layers. The paper proves constant depth for all solvable automata; here only a counter has it. Its remainder is "
    "taken by float32's own rounding, which real arithmetic does not have, so the claim on its depth is an extension.",
    scales={"smoke": Scale("8 s", SMOKE), "laptop": Scale("30 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
