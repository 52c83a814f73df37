"""Run one ANNA layer as a protocol for massively parallel computation (MPC), and count its rounds and memory."""

import dataclasses

import numpy as np

from attnlab import mpc
from attnlab.attention import Anna
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid

DIM, TABLES = 4, 2
LEVELS = 4  # each machine exchanges messages with about N^(1 / LEVELS) others
SPREAD, SPREAD_CAUSAL, ONE_BUCKET = CASES = ("spread", "spread, causal", "one bucket, causal")
BEYOND_ROUNDING = "chosen here, as far more than rounding explains"
ROUNDING = "exact in real numbers; the allowance for rounding is chosen here"


@dataclasses.dataclass(frozen=True)
class Settings:
    machines: list[int]  # numbers N of machines, in increasing order; there are two machines for each token


def run_protocol(run: Run[Settings], machines: int, case: str) -> Row:
    causal, length = case != SPREAD, machines // 2
    q, k, v = run.rng(machines).standard_normal((3, length, 1, DIM), np.float32)
    if case == ONE_BUCKET:
        q, k = np.ones_like(q), np.ones_like(k)
    kernel = Anna(TABLES, machines.bit_length() - 1, run.seed)  # as in the paper, the hashes grow as log N
    layer = mpc.AnnaLayer(kernel, length, 1, DIM, DIM, causal, LEVELS)
    execution = mpc.interpret(layer, layer.inputs(q, k, v))
    outputs = execution.outputs[1::2]  # every second machine holds a query

    def difference(anna: Anna) -> float:
        return np.abs(outputs - np.asarray(anna(q[None], k[None], v[None], causal))[0]).max()

    other_hashes = dataclasses.replace(kernel, seed=run.seed ^ 1)
    return {
        "rounds": execution.rounds,
        "load": execution.load,  # the most words that a machine holds, sends or receives
        "limit": layer.memory,
        "difference": difference(kernel),
        # Equal queries and keys share a bucket under any hyperplanes.
        "difference_to_other_planes": None if case == ONE_BUCKET else difference(other_hashes),
    }


def measure(run: Run[Settings]) -> list[Row]:
    largest_first = run.sweep(run_protocol, grid(machines=run.settings.machines[::-1], case=CASES), parallel=True)
    return largest_first[::-1]


def by_case(rows: list[Row], name: str) -> np.ndarray:
    """Return a column as a (cases, sizes) array."""
    return np.array([column(rows, name, case=case) for case in CASES])


def judge(run: Run[Settings], rows: list[Row]) -> None:
    sizes = run.settings.machines
    several_sizes = len(sizes) > 1
    statement = f"Largest difference between the protocol and the ANNA kernel, on {len(rows)} inputs in float32"
    run.claim(statement, column(rows, "difference").max(), "<", 1e-4, "paper", source=ROUNDING)
    statement = f"Change in the number of rounds between {sizes[0]:,} and {sizes[-1]:,} machines"
    change = np.ptp(by_case(rows, "rounds"), axis=1).max()
    run.claim(statement, change, "==", 0, "paper", judged=several_sizes, source="the paper's O(1) rounds")
    # The interpreter has already checked every load against the protocol's limit.
    loads = by_case(rows, "load").max(0)
    exponent = np.polyfit(np.log(sizes), np.log(loads), 1)[0] if several_sizes else None
    statement = "Exponent b at which the largest load on one of N machines grows, as N^b"
    source = "the protocol's limit, N^(1/2); a machine that held everything would have 1"
    run.claim(statement, exponent, "<=", 2 / LEVELS, "paper", judged=several_sizes, source=source)
    statement = "Smallest difference between the outputs of the protocol and of an ANNA kernel with other hashes"
    smallest = np.min([row["difference_to_other_planes"] for row in rows if row["case"] != ONE_BUCKET])
    run.claim(statement, smallest, ">", 1e-4, "control", source=BEYOND_ROUNDING)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    sizes = run.settings.machines
    rounds, load = run.figure(2)
    for number, label in enumerate(("random keys", "random keys, causal", "equal keys, causal")):
        rounds.plot(sizes, by_case(rows, "rounds")[number], label=label)
        load.loglog(sizes, by_case(rows, "load")[number], label=label)
    load.plot(sizes, column(rows, "limit", case=SPREAD), "--", color="0.4", marker="", label="the protocol's limit")
    load.plot(sizes, np.multiply(sizes, DIM), ":", color="0.4", marker="", label="size of all keys and values")
    rounds.set(ylabel="rounds", ylim=(0, 1.2 * by_case(rows, "rounds").max()), title="Rounds for one ANNA layer")
    load.set(ylabel="words held, sent or received", title="Largest load on one machine")
    for axes in (rounds, load):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("machines N (two for each token)")
        axes.legend()


SMOKE = Settings(machines=[16])
LAPTOP = PAPER = Settings(machines=[16, 256, 4096, 65536])

EXPERIMENT = Experiment(
    name="anna-to-mpc",
    claim="An ANNA layer runs as a massively parallel (MPC) protocol in a constant number of rounds, on machines with "
    "sublinear memory.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="There are two machines for each token, and the protocol uses a radix sort. The causal form is this "
    "project's extension.",
    scales={"smoke": Scale("20 s", SMOKE), "laptop": Scale("1 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
