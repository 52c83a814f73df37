"""Train models of each depth on the word problem of a group, and find the depth that each length needs.

As in the paper, training follows a curriculum of lengths: without one, even products of two elements are slow to learn.
"""

import dataclasses

import numpy as np
from flax import nnx

from attnlab import Config, Transformer, rasp, results, tasks, training
from attnlab.experiments.programs.automata_depth import S5, TRANSITIONS
from attnlab.experiments.programs.helpers import compiled
from attnlab.results import Experiment, LeastSize, Row, Run, Scale, Stages, column, grid, median, plots

SOLVED = 0.05  # the largest error at each position
STALLS = "some seeds stall at a length that others of the same depth solve, even with a second round of training there"


@dataclasses.dataclass(frozen=True)
class Settings:
    group: str
    depths: list[int]  # in increasing order
    curriculum: list[int]  # lengths, in increasing order; training ends after one whose last position is not half right
    steps: int  # of one round of training
    rounds: int  # the most rounds at each length; the next length follows as soon as one is solved
    width: int
    rate: float  # the learning rate of one layer, which is divided by the depth
    seeds: int


def train_at_depth(run: Run[Settings], depth: int, seed: int) -> Row:
    settings, longest = run.settings, run.settings.curriculum[-1]
    config = Config.for_task(tasks.Automaton(settings.group, longest), width=settings.width, layers=depth, heads=4)
    model, rng, reach, rounds = Transformer(config, rngs=nnx.Rngs(seed)), run.rng(seed), 0, 0
    options = {"batch_size": 128, "learning_rate": settings.rate / depth, "weight_decay": 0.1, "eval_every": 0}
    for length in settings.curriculum:
        task = tasks.Automaton(settings.group, length)
        for _ in range(settings.rounds):
            model = training.train(model, task, steps=settings.steps, seed=int(rng.integers(2**31)), **options)
            errors = [score.error for score in training.evaluate(model, task, 2048, seed).by_position.values()]
            reach, rounds = max(reach, int(np.cumprod(np.less_equal(errors, SOLVED)).sum())), rounds + 1
            if reach == length:
                break
        if errors[-1] > 0.5:
            break
    return {"longest_solved": reach, "last_length": length, "error_at_its_end": errors[-1], "rounds": rounds}


def construct(run: Run[Settings], length: int) -> Row:
    """The model of automata-depth follows all five points, so its depth is the same for any subgroup of S5."""
    return compiled.sizes(rasp.compile(rasp.library.automaton(TRANSITIONS[S5], length), 2, length))


@dataclasses.dataclass(frozen=True)
class Measurements:
    reach: dict[int, np.ndarray]  # by depth, the longest length that each seed solves
    needed: dict[int, LeastSize]  # by length, the least depth that solves it in most seeds
    constructed: list[Row]


def measure(run: Run[Settings]) -> Measurements:
    settings, lengths = run.settings, range(2, run.settings.curriculum[-1] + 1)
    seeds = [seed + 1 for seed in run.seeds(settings.seeds)]  # The settings were chosen on the seeds 0 and 401 to 404.
    rows = run.sweep(train_at_depth, grid(depth=settings.depths[::-1], seed=seeds), parallel=True)

    def least_depth(length: int) -> LeastSize:
        shortfalls = [row | {"shortfall": length - row["longest_solved"]} for row in rows]
        return results.least_size(shortfalls, "depth", "shortfall", at_most=0)

    return Measurements(
        {depth: column(rows, "longest_solved", depth=depth) for depth in settings.depths},
        {length: least_depth(length) for length in lengths},
        run.sweep(construct, grid(length=lengths)),
    )


def judge(run: Run[Settings], measured: Measurements) -> None:
    depths, longest = run.settings.depths, run.settings.curriculum[-1]
    if len(depths) > 1:
        statement = "Median of the tokens that a model solves beyond the next shallower one, where that gain is least"
        gains = np.diff([measured.reach[each] for each in depths], axis=0)
        run.claim(statement, median(gains.min(0)), ">", 0, "extension", source="depth would not matter")
    depth = (longest - 1).bit_length()
    if depth in depths:
        source = "each layer doubles the length, as in the construction; two tokens for each layer would be linear"
        gap = max(abs(measured.reach[each].max() - 2**each) for each in depths if each <= depth)
        statement = f"For 1 to {depth} layers, largest gap between 2^layers and the length that the best seed solves"
        best = ", ".join(f"{measured.reach[each].max():.0f}" for each in depths)
        known = f"the best seeds solve {best} tokens, so doubling is no sharp limit at these lengths"
        run.claim(statement, gap, "==", 0, "extension", source=source, known=known)
        statement = f"Median of the longest length that {depth} trained layers solve"
        run.claim(statement, median(measured.reach[depth]), ">=", longest, "extension", source=source, known=STALLS)
    statement = f"Median of the longest length that {depths[0]} trained layer solves"
    run.claim(statement, median(measured.reach[depths[0]]), "<", longest, "control", source="the longest length")


def draw(run: Run[Settings], measured: Measurements) -> None:
    by_depth, by_length = run.figure(2)
    depths, lengths, longest = run.settings.depths, list(measured.needed), run.settings.curriculum[-1]
    plots.median_and_range(by_depth, depths, list(measured.reach.values()), "trained: median and each seed")
    by_depth.plot(depths, np.minimum(2 ** np.array(depths), longest), "--", marker="", color="0.4", label="doubling")
    by_depth.set(xlabel="layers", ylabel=f"longest length solved, up to {longest}", xticks=depths, ylim=(0, None))
    by_depth.set_title(f"The word problem of {run.settings.group}")

    needed = np.array([(each.size, *each.interval) for each in measured.needed.values()])
    by_length.plot(lengths, needed[:, 0], label="trained, in most seeds, with the 95% interval")
    by_length.fill_between(lengths, *needed[:, 1:].clip(max=depths[-1] + 0.5).T, alpha=0.15, linewidth=0)
    by_length.plot(lengths, column(measured.constructed, "attending_layers"), "--", label="constructed, with attention")
    by_length.set(xscale="log", xlabel="tokens", ylabel="layers", yticks=depths, ylim=(0, depths[-1] + 0.5))
    by_length.set_title("The least depth")
    plots.label_x_ticks(by_length, lengths)
    for axes in (by_depth, by_length):
        plots.legend_below(axes)


SMOKE = Settings("Z3", depths=[1], curriculum=[2], steps=2, rounds=1, width=8, rate=9e-3, seeds=1)
LAPTOP = Settings("A5", [1, 2, 3], curriculum=[2, 3, 4, 6, 8], steps=2500, rounds=2, width=64, rate=9e-3, seeds=6)
PAPER = Settings("A5", [3, 6, 9, 12], [2, 4, 8, 16, 32, 64], steps=50_000, rounds=2, width=512, rate=2e-3, seeds=6)

EXPERIMENT = Experiment(
    name="depth-state-tracking",
    claim="Each further layer lets a trained model track the state of the group A5 over more tokens.",
    paper="Merrill and Sabharwal, A little depth goes a long way (2503.03961)",
    differs="The paper fits a multiple of the logarithm of the length to the depth of far deeper models. Eight tokens "
    "cannot tell such a law from a line, so it is not tested, and the claims are extensions. They were worded after "
    "trials in which about half the seeds of 3 layers reached 8 tokens. A length is solved if the error is at most 5% "
    "at each position, on samples that repeat training inputs for up to three tokens.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("13 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
