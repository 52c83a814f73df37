"""Check that a hand-built layer with one hashed head solves Match2, and time it on long strings."""

import dataclasses

import jax
import numpy as np

from attnlab import constructions, results, tasks
from attnlab.attention import Anna, ExactMatch, Kernel
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid

KERNELS: dict[str, Kernel] = {"exact match": ExactMatch(), "ANNA": Anna(tables=1, hashes=64)}
ANY_ERROR = "one wrong answer shows that the weakened model is not exact"


@dataclasses.dataclass(frozen=True)
class Settings:
    modulus: int  # two tokens are partners if their sum is 0 modulo this
    strings: int  # random strings of each length
    lengths: list[int]  # tokens in a string, in increasing order


def check_length(run: Run[Settings], kernel: str, length: int) -> Row:
    settings = run.settings
    task = tasks.Match2(length, settings.modulus, balanced=True)
    model = constructions.match2(length, settings.modulus, KERNELS[kernel])
    # The share of tokens with a partner varies from string to string, so several strings are drawn.
    batches = [task.sample(key, 1) for key in jax.random.split(jax.random.key(run.seed), settings.strings)]
    first = batches[0]
    predict = jax.jit(lambda model, tokens: model(tokens).argmax(-1))
    without_attention = model.with_weights({"layers.0.output.kernel": 0 * model.weights()["layers.0.output.kernel"]})
    row = {
        "errors": sum((predict(model, batch.tokens) != batch.targets).sum() for batch in batches),
        "share_with_a_partner": np.mean([batch.targets.mean() for batch in batches]),
        "error_without_attention": np.mean(predict(without_attention, first.tokens) != first.targets),
    }
    _, cost = results.measure(predict, model, first.tokens)
    return row | {"seconds": cost.seconds}


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(check_length, grid(kernel=KERNELS, length=run.settings.lengths))


def judge(run: Run[Settings], rows: list[Row]) -> None:
    strings = f"{run.settings.strings} random strings of each length up to {run.settings.lengths[-1]:,}"
    statement = f"Wrong answers under {' and '.join(KERNELS)}, on {strings}"
    run.claim(statement, column(rows, "errors").sum(), "==", 0, "paper", source="the construction is exact")
    rarer_class = np.minimum(column(rows, "share_with_a_partner"), 1 - column(rows, "share_with_a_partner"))
    statement = "Lowest error of the best constant answer at any length"
    run.claim(
        statement, rarer_class.min(), ">", 0.1, "control", source="chosen here to mean that both answers are common"
    )
    statement = "Mean error when the head's output is set to zero"
    run.claim(statement, column(rows, "error_without_attention").mean(), ">", 0, "control", source=ANY_ERROR)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    (axes,) = run.figure()
    for kernel in KERNELS:
        seconds, wrong = column(rows, "seconds", kernel=kernel), column(rows, "errors", kernel=kernel).sum()
        axes.loglog(run.settings.lengths, seconds, label=f"{kernel}: {wrong} wrong answers")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="tokens", ylabel="seconds, without compilation")
    axes.set_title(f"Time to solve Match2 modulo {run.settings.modulus:,}")
    axes.legend()


SMOKE = Settings(modulus=37, strings=8, lengths=[64])
LAPTOP = Settings(modulus=10_007, strings=4, lengths=[2**8, 2**12, 2**16, 2**20])
PAPER = dataclasses.replace(LAPTOP, modulus=100_003, lengths=[2**12, 2**16, 2**20, 2**22])

EXPERIMENT = Experiment(
    name="match2-construction",
    claim="One layer with one exact-match or ANNA head solves Match2 without error, on up to a million tokens.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="Matching pairs are planted in the strings, because in a long uniform string every token has a partner.",
    scales={"smoke": Scale("10 s", SMOKE), "laptop": Scale("30 s", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
