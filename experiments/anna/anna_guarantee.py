"""Check that hash tables sized by the theory meet ANNA's definition, and collide at the predicted rate.

The definition has three conditions. A query's weights are non-negative and sum to 1, no key farther than c * r from it
has any weight, and every key within r has a minimum weight. Distances are angles.
"""

import dataclasses
import math

import jax
import numpy as np
from scipy import stats

from attnlab.attention import Anna, size_anna
from attnlab.results import Estimate, Experiment, Row, Run, Scale, Stages, column, grid, select, share

DIM = 64
FAILURE_RATE = 0.1
SIGNIFICANCE = 1e-3
DEGREES = range(5, 180, 10)
SIZED, FEW_TABLES, FEW_HASHES = KERNELS = ("as sized", "a tenth of the tables", "half the hashes")


@dataclasses.dataclass(frozen=True)
class Settings:
    length: int  # queries, and keys, in a trial
    trials: int  # trials for each radius; the undersized kernels get a fifth as many
    radii: list[tuple[float, float]]  # pairs of the radius r in degrees and the approximation factor c
    tables: int  # tables over which collisions are counted
    hashes: list[int]  # numbers of hashes per table for which collisions are counted


def random_directions(rng: np.random.Generator, count: int) -> np.ndarray:
    return stats.uniform_direction(DIM).rvs(count, random_state=rng)


def rotate_randomly(rng: np.random.Generator, x: np.ndarray, angle: float) -> np.ndarray:
    """Return unit vectors at `angle` from the unit vectors `x`, in random directions."""
    orthogonal = rng.standard_normal(x.shape)
    orthogonal -= (orthogonal * x).sum(-1, keepdims=True) * x
    return np.cos(angle) * x + np.sin(angle) * orthogonal / np.linalg.norm(orthogonal, axis=-1, keepdims=True)


def attention_weights(anna: Anna, q: np.ndarray, k: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (queries, keys) weights of one head, with newly drawn hyperplanes."""
    key = jax.random.key(rng.integers(2**31))
    return np.asarray(anna.weights(q[None, :, None], k[None, :, None], rng=key))[0, 0]


def trial_count(settings: Settings, kernel: str) -> int:
    return settings.trials if kernel == SIZED else settings.trials // 5


def check_conditions(run: Run[Settings], degrees: float, factor: float, kernel: str) -> Row:
    """Measure how often each of the three conditions is violated."""
    length, radius, rng = run.settings.length, math.radians(degrees), run.rng(degrees, factor, kernel)
    anna = size_anna(radius, factor, length, FAILURE_RATE)
    if kernel == FEW_TABLES:
        anna = dataclasses.replace(anna, tables=anna.tables // 10)
    elif kernel == FEW_HASHES:
        anna = dataclasses.replace(anna, hashes=anna.hashes // 2)

    violations = []
    for _ in range(trial_count(run.settings, kernel)):
        # This is the hardest input: every query has a key just inside r, and half have one just outside c * r.
        near_keys = random_directions(rng, length // 2)
        q = rotate_randomly(rng, np.tile(near_keys, (2, 1)), 0.999 * radius)
        k = np.vstack([near_keys, rotate_randomly(rng, q[: length // 2], 1.001 * factor * radius)])
        weights, cosines = attention_weights(anna, q, k, rng), q @ k.T
        near, far = cosines >= math.cos(radius), cosines < math.cos(factor * radius)
        min_weight = 1 / (((~far).sum(1, keepdims=True) - 1) * anna.tables + 1)
        not_normalised = weights.min() < 0 or not np.allclose(weights.sum(1), 1, rtol=0, atol=1e-5)
        violations.append([not_normalised, weights[far].any(), (weights < min_weight * (1 - 1e-6))[near].any()])
    conditions = ("not_summing_to_1", "far_key_has_weight", "near_key_too_light")
    rates = dict(zip(conditions, np.mean(violations, 0), strict=True))
    return {"tables": anna.tables, "hashes": anna.hashes, **rates, "failure_rate": np.any(violations, 1).mean()}


def count_collisions(run: Run[Settings], hashes: int, degrees: float) -> Row:
    """Count the tables in which two vectors at this angle collide, and test the count against the prediction."""
    anna, rng, angle = Anna(run.settings.tables, hashes), run.rng(hashes, degrees), math.radians(degrees)
    q = random_directions(rng, 1)
    k = np.vstack([q, rotate_randomly(rng, q, angle)])
    # The first key equals the query and collides in every table, so the ratio of the weights is the collision rate.
    equal_key_weight, other_key_weight = attention_weights(anna, q, k, rng)[0]
    count = round(float(other_key_weight / equal_key_weight) * anna.tables)
    one_hash = 1 - angle / math.pi
    predicted = one_hash**hashes
    return {
        "collision_rate": count / anna.tables,
        "predicted": predicted,
        "p_value": stats.binomtest(count, anna.tables, predicted).pvalue,
        "p_value_one_more_hash": stats.binomtest(count, anna.tables, predicted * one_hash).pvalue,
    }


def measure(run: Run[Settings]) -> tuple[list[Row], list[Row]]:
    settings = run.settings
    cells = [{"degrees": r, "factor": c, "kernel": kernel} for r, c in settings.radii for kernel in KERNELS]
    conditions = run.sweep(check_conditions, cells)
    return conditions, run.sweep(count_collisions, grid(hashes=settings.hashes, degrees=DEGREES))


def violations(settings: Settings, kernel: str, rate: float) -> Estimate:
    trials = trial_count(settings, kernel)
    return share(np.arange(trials) < round(rate * trials))


def judge(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    (conditions, collisions), judged = measured, run.settings.trials >= 50
    rates = {kernel: column(conditions, "failure_rate", kernel=kernel) for kernel in KERNELS}
    source = "the probability of failure for which the kernel is sized"
    statement = "Highest share of trials that violate ANNA's definition, with tables and hashes sized by the theory"
    highest = violations(run.settings, SIZED, rates[SIZED].max())
    run.claim(statement, highest, "<=", FAILURE_RATE, "paper", judged=judged, source=source)
    for kernel in (FEW_TABLES, FEW_HASHES):
        statement = f"Lowest share of trials that violate ANNA's definition, with only {kernel}"
        lowest = violations(run.settings, kernel, rates[kernel].min())
        run.claim(statement, lowest, ">", FAILURE_RATE, "control", judged=judged, source=source)

    level = SIGNIFICANCE / len(collisions)
    source = f"a significance of {SIGNIFICANCE:g}, chosen here, with Bonferroni's correction"
    statement = "Lowest p-value of the collision counts under the predicted rate, (1 - angle / pi)^hashes"
    run.claim(statement, column(collisions, "p_value").min(), ">", level, "extension", source=source)
    statement = "Lowest p-value of the collision counts under a wrong rate, that of one more hash"
    run.claim(statement, column(collisions, "p_value_one_more_hash").min(), "<", level, "control", source=source)


def draw(run: Run[Settings], measured: tuple[list[Row], list[Row]]) -> None:
    settings, (conditions, counts) = run.settings, measured
    failures, collisions = run.figure(2)
    positions = np.arange(len(settings.radii))
    for kernel, offset, hatch in zip(KERNELS, (-0.25, 0, 0.25), ("", "//", ".."), strict=True):
        label = "sized by the theory" if kernel == SIZED else kernel
        shares = column(conditions, "failure_rate", kernel=kernel)
        intervals = np.array([violations(settings, kernel, rate).interval for rate in shares])
        errors = np.abs(intervals.T - shares)
        bars = failures.bar(positions + offset, shares, 0.23, yerr=errors, capsize=3, hatch=hatch, label=label)
        failures.bar_label(bars, fmt="%.2f", fontsize=8)
    failures.axhline(FAILURE_RATE, color="0.2", linestyle="--", label="guaranteed maximum")
    labels = [
        f"r = {row['degrees']}°, c = {row['factor']}\n{row['tables']} tables\n{row['hashes']} hashes"
        for row in select(conditions, kernel=SIZED)
    ]
    failures.set_xticks(positions, labels)
    failures.set(ylabel="share of trials, with 95% interval", ylim=(0, 1.35), yticks=np.linspace(0, 1, 6))
    failures.set_title(f"Violations of ANNA's definition, with {settings.length:,} keys")
    failures.legend(ncols=2, loc="upper center")

    angles = np.arange(181)
    for hashes in settings.hashes:
        rates = column(counts, "collision_rate", hashes=hashes)
        (dots,) = collisions.plot(DEGREES, rates, linestyle="", label=f"hashes = {hashes}")
        collisions.plot(angles, (1 - angles / 180) ** hashes, marker="", color=dots.get_color(), linewidth=1)
    collisions.set(xlabel="angle between query and key, in degrees", ylabel="share of tables with a collision")
    collisions.set_title("Collisions: measured (dots) and predicted (lines)")
    collisions.legend()


SMOKE = Settings(length=64, trials=10, radii=[(10, 9)], tables=2048, hashes=[4])
LAPTOP = Settings(length=1024, trials=100, radii=[(10, 9), (5, 12), (15, 6)], tables=4096, hashes=[1, 4, 12, 40])
PAPER = dataclasses.replace(LAPTOP, length=8192, trials=500, tables=65536)

EXPERIMENT = Experiment(
    name="anna-guarantee",
    claim="With tables and hashes sized from the radius r, the factor c and the length, ANNA meets the three "
    "conditions of its definition with the guaranteed probability.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper allows any family of locality-sensitive hashes. Here a hash is the sign of a random "
    "projection, distances are angles, and the sizes come from a union bound with explicit constants.",
    scales={"smoke": Scale("10 s", SMOKE), "laptop": Scale("1 min", LAPTOP), "paper": Scale("not timed", PAPER)},
    run=Stages(measure, judge, draw),
)
