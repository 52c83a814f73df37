"""Run the k-hop construction on very long strings with exact-match attention, and time it beside softmax."""

import dataclasses

import numpy as np

from attnlab import constructions, results, tasks
from attnlab.attention import ExactMatch, Softmax
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid

EXACT, SOFTMAX, TRUNCATED = "exact match", "softmax", "one layer fewer"
ANY_ERROR = "one wrong answer shows that the weakened model is not exact"


@dataclasses.dataclass(frozen=True)
class Settings:
    hops: int  # k
    lengths: list[int]  # lengths of the strings for exact-match attention, in increasing order
    softmax_lengths: list[int]  # lengths of the strings for softmax, in increasing order


def solve_string(run: Run[Settings], model: str, length: int) -> Row:
    hops = run.settings.hops
    # In a random string a hop goes back about as many positions as there are letters, so chains cross 5/8 of this one.
    letters = max(4, 5 * length // (8 * hops))
    string = run.rng(length).integers(0, letters, (1, length))
    transformer = constructions.khop(letters, length, hops, Softmax() if model == SOFTMAX else ExactMatch())
    if model == TRUNCATED:
        transformer = transformer.with_layers(transformer.config.layers - 1)
    answers, cost = results.measure(lambda model, tokens: model(tokens).argmax(-1), transformer, string)
    truth = np.asarray(tasks.khop_labels(string, hops))[0]
    sources = np.asarray(tasks.khop_sources(string, hops))[0]
    reach = (np.arange(length) - sources)[truth >= 0] / length
    return {
        "letters": letters,
        "layers": transformer.config.layers,
        "width": transformer.config.width,
        "errors": (np.asarray(answers)[0] != truth % (letters + 1)).sum(),  # "no answer", -1, is the last class
        "answered": (truth >= 0).mean(),
        "median_reach": np.median(reach) if len(reach) else 0.0,
        **dataclasses.asdict(cost),
    }


def measure(run: Run[Settings]) -> dict[str, list[Row]]:
    settings = run.settings
    lengths = {
        SOFTMAX: settings.softmax_lengths,
        TRUNCATED: [min(settings.lengths[-1], 2**16)],
        EXACT: settings.lengths,
    }
    return {model: run.sweep(solve_string, grid(model=[model], length=lengths[model])) for model in lengths}


def judge(run: Run[Settings], rows: dict[str, list[Row]]) -> None:
    longest, last = run.settings.lengths[-1], rows[EXACT][-1]
    wrong = {model: column(rows[model], "errors").sum() for model in rows}
    run.check("the median chain of hops crosses most of the longest string", last["median_reach"] > 0.5)
    statement = f"Wrong answers for {run.settings.hops:,} hops, on one random string of each length up to {longest:,}"
    run.claim(statement, wrong[EXACT] + wrong[SOFTMAX], "==", 0, "paper", source="the construction is exact")
    statement = f"Wrong answers on {rows[TRUNCATED][0]['length']:,} letters when the last layer is removed"
    run.claim(statement, wrong[TRUNCATED], ">", 0, "control", source=ANY_ERROR)
    # The time of a short string is mostly overhead, so it says nothing about the exponent.
    statement = "Exponent b of the running time, fitted as length^b (1 is linear, 2 is quadratic)"
    source = "chosen here, midway between linear and quadratic"
    exponent, _ = np.polyfit(np.log(run.settings.lengths), np.log(column(rows[EXACT], "seconds")), 1)
    run.claim(statement, exponent, "<", 1.5, "extension", judged=longest >= 2**16, source=source)


def draw(run: Run[Settings], rows: dict[str, list[Row]]) -> None:
    settings = run.settings
    (axes,) = run.figure()
    for model, lengths, power, growth, linestyle in (
        (EXACT, settings.lengths, 1, "linear growth", ":"),
        (SOFTMAX, settings.softmax_lengths, 2, "quadratic growth", "--"),
    ):
        seconds, wrong = column(rows[model], "seconds"), column(rows[model], "errors").sum()
        axes.loglog(lengths, seconds, label=f"{model}: {wrong} wrong answers")
        span = np.array([lengths[0], min(settings.lengths[-1], 4 * lengths[-1])])
        guide = seconds[-1] * (span / lengths[-1]) ** power
        axes.plot(span, guide, color="0.5", marker="", linestyle=linestyle, zorder=1, label=growth)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="letters in the string", ylabel="seconds, without compilation")
    axes.set_title(f"Time for {settings.hops:,} hops from every position")
    axes.legend(loc="lower right")


SMOKE = Settings(hops=64, lengths=[1024, 4096], softmax_lengths=[256, 512])
LAPTOP = Settings(hops=1024, lengths=[2**12, 2**14, 2**16, 2**18, 2**20], softmax_lengths=[2**11, 2**12, 2**13])
PAPER = Settings(hops=4096, lengths=[2**14, 2**16, 2**18, 2**20, 2**22], softmax_lengths=[2**12, 2**14, 2**16])

EXPERIMENT = Experiment(
    name="khop-long",
    claim="With exact-match attention, O(log k) layers solve k-hop on a million letters in sub-quadratic time.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper allows any token-wise function, and does not run long inputs. Here the token-wise functions "
    "are ReLU MLPs, attention is causal, and the kernel is exact match, which is ANNA with radius 0.",
    scales={"smoke": Scale("15 s", SMOKE), "laptop": Scale("30 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
