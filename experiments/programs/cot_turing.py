"""Run the five-state busy beaver as a chain of thought, and compare it with a direct simulation."""

import dataclasses
import time

import jax
import numpy as np

from attnlab import rasp
from attnlab.attention import ExactMatch, Hardmax, Kernel
from attnlab.experiments.programs.helpers import compiled, program_labels
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, plots

# Marxen and Buntrock's machine, which halts after 47,176,870 steps.
BUSY_BEAVER = "1RB1LC_1RC1RB_1RD0LE_1LA1LD_1RZ0LA"
EXACT, HARDMAX = "exact match", "hardmax"
KERNELS: dict[str, Kernel] = {EXACT: ExactMatch(), HARDMAX: Hardmax()}
# The time is that of the last steps of a run, this many at a time.
TIMED_STEPS, TIMINGS = 128, 5
# In much longer runs float32 cannot find the head from a mean, and the compiler adds the moves by pointer doubling.
ONE_ROUTE = 100_000


@dataclasses.dataclass(frozen=True)
class Settings:
    generated: int  # steps that the model generates one by one
    checked: list[int]  # steps that a model of that length predicts in one pass, in increasing order
    timed: dict[str, list[int]]  # for each kernel, the lengths of the runs in which a step is timed


def true_run(steps: int) -> np.ndarray:
    return np.array([program_labels.turing_run(BUSY_BEAVER, steps)])


def generate(run: Run[Settings], steps: int) -> Row:
    model, truth = rasp.library.turing_machine(BUSY_BEAVER, steps), true_run(steps)
    return {"wrong_steps": (model.generate(truth[:, :1], steps) != truth[:, 1:]).sum(), **compiled.sizes(model)}


def check_in_one_pass(run: Run[Settings], steps: int) -> Row:
    """If each next token of the true run is predicted, then by induction generation gives that run."""
    model, truth = rasp.library.turing_machine(BUSY_BEAVER, steps), true_run(steps)
    row = {"wrong_steps": (rasp.read(model, truth[:, :-1]) != truth[:, 1:]).sum(), **compiled.sizes(model)}
    if steps == run.settings.checked[0]:
        without_attention = {name: 0 * x for name, x in model.weights().items() if name.endswith("output.kernel")}
        answers = rasp.read(model.with_weights(without_attention), truth[:, :-1])
        row["wrong_without_attention"] = (answers != truth[:, 1:]).sum()
    return row


def time_step(run: Run[Settings], kernel: str, steps: int) -> Row:
    """One model, built for the kernel's longest run, serves all lengths."""
    model = rasp.library.turing_machine(BUSY_BEAVER, run.settings.timed[kernel][-1], KERNELS[kernel])
    tokens = true_run(steps - 1)
    _, cache = model.prefill(tokens[:, : -TIMED_STEPS * (TIMINGS + 1)], steps)
    seconds = []
    for chunk in np.split(tokens[:, -TIMED_STEPS * (TIMINGS + 1) :], TIMINGS + 1, axis=1):
        jax.block_until_ready(cache)
        start = time.perf_counter()
        _, cache = jax.block_until_ready(model.decode(cache, chunk))
        seconds.append((time.perf_counter() - start) / TIMED_STEPS)
    return {"layers": model.config.layers, "seconds_per_step": seconds[1:]}  # The first call compiles.


@dataclasses.dataclass(frozen=True)
class Measurements:
    generated: list[Row]
    checked: list[Row]
    timed: list[Row]


def measure(run: Run[Settings]) -> Measurements:
    settings = run.settings
    timed = [cell for kernel, steps in settings.timed.items() for cell in grid(kernel=[kernel], steps=steps)]
    return Measurements(
        run.sweep(generate, grid(steps=[settings.generated])),
        run.sweep(check_in_one_pass, grid(steps=settings.checked)),
        run.sweep(time_step, timed),
    )


def judge(run: Run[Settings], measured: Measurements) -> None:
    settings = run.settings
    statement = (
        f"Steps that differ from the direct simulation, among {settings.generated:,} that the model generates and in "
        f"runs of up to {settings.checked[-1]:,} that it predicts in one pass"
    )
    wrong = measured.generated[0]["wrong_steps"] + column(measured.checked, "wrong_steps").sum()
    run.claim(statement, wrong, "==", 0, "extension", source=compiled.EXACT)
    if len(short := [row for row in measured.checked if row["steps"] <= ONE_ROUTE]) >= 3:
        exponent = max(compiled.log_exponent(column(short, "steps"), column(short, x)) for x in ("layers", "width"))
        statement = f"Larger exponent b of the depth and the width, fitted as log(steps)^b up to {ONE_ROUTE:,} steps"
        run.claim(statement, exponent, "<", compiled.LOGARITHMIC, "extension", source=compiled.HALFWAY)
    statement = f"Wrong steps among {settings.checked[0]:,} without attention, where the model cannot read the tape"
    run.claim(statement, measured.checked[0]["wrong_without_attention"], ">", 0, "control", source=compiled.NOT_EXACT)


def draw(run: Run[Settings], measured: Measurements) -> None:
    of_time, of_size = run.figure(2)
    for kernel, steps in run.settings.timed.items():
        microseconds = 1e6 * column(measured.timed, "seconds_per_step", kernel=kernel)
        label = f"{kernel}, {column(measured.timed, 'layers', kernel=kernel)[0]} layers"
        plots.median_and_range(of_time, steps, microseconds, label)
    of_time.set(yscale="log", ylabel="microseconds: median and range", title="One more step of the busy beaver")
    for name in ("layers", "width"):
        of_size.plot(run.settings.checked, column(measured.checked, name), label=name)
    of_size.set(ylim=(0, None), title="Size of the exact-match model for a run")
    for axes in (of_time, of_size):
        axes.set(xscale="log", xlabel="steps in the run")
        axes.legend()


SMOKE = Settings(generated=8, checked=[8], timed={})
LAPTOP = Settings(
    100_000, [10**power for power in range(2, 7)], {EXACT: [1000, 4000, 16_000, 100_000], HARDMAX: [1000, 4000, 16_000]}
)
PAPER = Settings(
    1_000_000,
    [10**power for power in range(2, 7)],
    {EXACT: [10**3, 10**4, 10**5, 10**6], HARDMAX: [10**3, 10**4, 10**5]},
)

EXPERIMENT = Experiment(
    name="cot-turing",
    claim="A transformer of a size logarithmic in the steps generates a Turing machine's run as a chain of thought.",
    paper="Brösamle and Eckstein, The expressive power of low precision softmax transformers with (summarized) "
    "chain-of-thought (2605.18079)",
    differs="The paper uses softmax, with activations of very few bits. This model uses exact-match attention, under "
    "which a step does not cost more as the run grows, and holds positions as float32 integers, which take a number of "
    "bits logarithmic in the steps. So all claims are extensions. One machine is run, on a blank tape. The model for "
    "a million steps adds up the head's moves in another way, which takes one more layer for each doubling.",
    scales={"smoke": Scale("5 s", SMOKE), "laptop": Scale("1 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
