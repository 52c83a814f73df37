"""Learn to follow two pointers in one pass through a million tokens, and compare that with one hop for each step.

Trained end to end, two layers learn the first hop and not the second. Three stages get past that:

1. The first layer alone learns one hop.
2. The second layer starts with the first one's keys, values and output, and learns its queries. The first layer is
   frozen, and its output is scaled down to the size of the embedding, which it would otherwise drown.
3. All weights train with many hashes. A penalty on collisions between examples keeps the keys from crowding together.
"""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from attnlab import Config, Transformer, results, tasks, training
from attnlab.attention import Anna
from attnlab.experiments.anna.helpers.long_lookups import lookup_of_length, score_queries
from attnlab.model import Cache, ShortConv
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, median, plots

ONE_HOP, TWO_HOPS = tasks.Lookup(pairs=8, queries=8), tasks.Lookup(pairs=8, queries=5, hops=2)
GOAL, MOSTLY_RIGHT = 0.99, 0.9
# The penalty is its weight times log(1 + c), where c is the expected number of collisions with this many other keys.
PENALTY_WEIGHT, PENALTY_KEYS, PENALTY_KERNEL = 0.3, 2**18, Anna(1, 24)
# These sizes, and the steps, were chosen on seeds that are not judged.
IN_LAST_STAGE, IN_ONE_PASS, BY_STEPS = (Anna(32, 56), Anna(16, 44)), (Anna(128, 72), Anna(96, 64)), Anna(24, 40)


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: list[int]  # of the three stages
    one_layer_steps: int  # of the model that takes one hop for each step
    lengths: list[int]
    queries: int  # at each length, for each seed
    chain_hops: int  # the most hops that are generated
    seeds: int


def build(layers: int, seed: int, width: int = 128) -> Transformer:
    sizes = {"width": width, "layers": layers, "heads": 1, "head_dim": 64, "value_dim": 32, "mlp_width": 0}
    config = Config.for_task(ONE_HOP, **sizes, positions=None, projections=ShortConv(6), attention=Anna(16, 32))
    return Transformer(config, rngs=nnx.Rngs(seed))


@dataclasses.dataclass(frozen=True)
class LastHopLoss:
    """The cross-entropy of the last hop, with or without the penalty on collisions."""

    penalty: bool

    def __call__(self, model: Transformer, task: tasks.Task, batch: tasks.Batch, rng: Array) -> Array:
        trace = model.trace(batch.tokens, rng=rng, maps=False, heads=True)
        is_last = TWO_HOPS.hop_at(np.arange(task.length)) == 2
        losses = 2 * is_last * optax.softmax_cross_entropy_with_integer_labels(trace.logits, batch.targets)
        if not self.penalty:
            return losses
        # In the first layer every token must avoid false matches, since the second layer reads what it finds.
        first = expected_collisions(trace.queries[0], trace.keys[0], examples=1)
        second = expected_collisions(trace.queries[1][:, is_last], trace.keys[1], examples=4)
        return losses + PENALTY_WEIGHT * (jnp.log1p(first) + jnp.log1p(second))


def expected_collisions(q: Array, k: Array, examples: int) -> Array:
    """Estimate a query's collisions in one table from the keys in the tables of a few other examples."""
    q, k = (x[:, :, 0] * jax.lax.rsqrt((x * x).sum(-1) + 1e-9) for x in (q, k[:, : TWO_HOPS.table_length]))
    others = jnp.concatenate([jnp.roll(k, shift + 1, 0) for shift in range(examples)], 1)
    return PENALTY_KEYS * PENALTY_KERNEL.collision_chance(jnp.arccos((q @ others.mT).clip(-0.999, 0.999))).mean()


def add_second_layer(model: Transformer, first: Transformer) -> Transformer:
    """Put a trained layer into a two-layer model, as stage 2 describes."""
    trace = first.with_attention(Anna(16, 16)).trace(TWO_HOPS.sample(jax.random.key(0), 8).tokens, maps=False)
    shrink = trace.embedded.std() / jnp.sqrt(jnp.square(trace.streams[0] - trace.embedded).mean((0, 2)).max())
    weights = first.weights()
    maps = {name: x for name, x in weights.items() if "projections" in name and "query" not in name}
    copies = {name.replace("layers.0", "layers.1"): x for name, x in maps.items()}
    return model.with_weights(weights | copies | {name: shrink * x for name, x in maps.items() if "output" in name})


def train_in_stages(run: Run[Settings], seed: int) -> Row:
    settings, model = run.settings, build(2, seed)
    model = model.with_weights({"embedding": 10 * model.weights()["embedding"]})  # of variance 1
    common = {"seed": seed, "eval_every": 0, "hash_schedule": "off"}
    early = [{"steps": n, "warmup": n // 15, "learning_rate": 1e-2, "schedule": "constant"} for n in settings.steps[:2]]
    first = training.train(model.with_layers(1).with_attention(Anna(16, 4)), ONE_HOP, **common, **early[0])
    model = add_second_layer(model, first).with_attention((Anna(16, 16), Anna(16, 4)))
    all_but_first = "layers.1.*,embedding,final_norm.*,readout.*"
    model = training.train(model, TWO_HOPS, loss=LastHopLoss(False), trainable=all_but_first, **common, **early[1])
    model = model.with_attention(IN_LAST_STAGE)
    model = training.train(
        model, TWO_HOPS, loss=LastHopLoss(True), steps=settings.steps[2], learning_rate=5e-3, **common
    )
    long_tasks = [lookup_of_length(length, settings.queries, hops=2) for length in settings.lengths]
    scores = [score_queries(model.with_attention(IN_ONE_PASS), task, settings.queries, seed) for task in long_tasks]
    return {"length": settings.lengths, "accuracy": [1 - score.error for score in scores]}


def train_one_layer(run: Run[Settings], hops: int, seed: int) -> Row:
    """Train one layer on one hop, and generate chains with it. As a control, train it on two hops in one pass."""
    settings = run.settings
    options = {"steps": settings.one_layer_steps, "learning_rate": 3e-2, "seed": seed, "eval_every": 0}
    if hops == 2:
        model = training.train(
            build(1, seed), TWO_HOPS, **options | {"steps": sum(settings.steps), "learning_rate": 1e-2}
        )
        return {"accuracy": 1 - score_queries(model, TWO_HOPS, settings.queries, seed).error}
    model = training.train(build(1, seed, width=64), ONE_HOP, **options).with_attention(BY_STEPS)
    task = tasks.Lookup(lookup_of_length(settings.lengths[-1], 1).pairs, settings.queries, hops=settings.chain_hops)
    cache, keys, answers = read_table(model, task, seed)
    found = follow_chains(model, cache, keys, task.hops)[0]
    return {"hop": list(range(1, task.hops + 1)), "accuracy": np.mean(found == answers, (0, 2)).tolist()}


def read_table(model: Transformer, task: tasks.Lookup, seed: int) -> tuple[Cache, Array, Array]:
    """Return the cache of one example's table, its queried keys, and the true value after each hop."""
    batch, size = task.sample(jax.random.key(seed), 1), task.key_tokens
    keys, answers = (x[0, task.table_length :].reshape(task.queries, -1, size) for x in (batch.tokens, batch.targets))
    capacity = task.table_length + 2 * size * task.queries * task.hops
    return model.prefill(batch.tokens[:, : task.table_length], capacity)[1], keys[:, 0], answers[:, 1:]


@functools.partial(jax.jit, static_argnames="hops", donate_argnames="cache")
def follow_chains(model: Transformer, cache: Cache, keys: Array, hops: int) -> tuple[Array, Cache]:
    """Take one hop for each step: append a key and its blanks, and take the letters at the blanks as the next key."""
    blanks = jnp.arange(2 * ONE_HOP.letters, ONE_HOP.vocab, dtype=keys.dtype)

    def hop(state: tuple[Cache, Array], _: None) -> tuple[tuple[Cache, Array], Array]:
        logits, cache = model.decode(state[0], jnp.append(state[1], blanks)[None])
        value = logits[0, -len(blanks) :].argmax(-1).astype(keys.dtype)
        return (cache, value), value

    def chain(cache: Cache, key: Array) -> tuple[Cache, Array]:
        (cache, _), values = jax.lax.scan(hop, (cache, key), length=hops)
        return cache, values

    cache, values = jax.lax.scan(chain, cache, keys)
    return values, cache


def time_hops(run: Run[Settings], length: int) -> Row:
    """Time a pass of the two layers, and a generated hop of the one layer. The weights are those before training."""
    task = tasks.Lookup(lookup_of_length(length, 1).pairs, run.settings.queries, hops=run.settings.chain_hops)
    model = build(1, 0, width=64).with_attention(BY_STEPS)
    cache, keys, _ = jax.block_until_ready(read_table(model, task, 0))
    seconds = []
    for part in np.array_split(keys, 4):  # The first call compiles.
        start = time.perf_counter()
        _, cache = jax.block_until_ready(follow_chains(model, cache, part, task.hops))
        seconds.append((time.perf_counter() - start) / (len(part) * task.hops))
    tokens = run.rng(length).integers(0, task.vocab, (1, length))
    _, cost = results.measure(lambda m, x: m(x).argmax(-1), build(2, 0).with_attention(IN_ONE_PASS), tokens)
    return {"seconds_per_hop": np.median(seconds[1:]), "seconds_per_pass": cost.seconds}


@dataclasses.dataclass(frozen=True)
class Measurements:
    in_one_pass: np.ndarray  # accuracy, (seeds, lengths)
    by_steps: np.ndarray  # accuracy, (seeds, hops)
    one_layer: np.ndarray  # accuracy, (seeds,)
    timings: list[Row]


def measure(run: Run[Settings]) -> Measurements:
    seeds = run.seeds(run.settings.seeds)
    staged = run.sweep(train_in_stages, grid(seed=seeds), parallel=True)
    one_layer = run.sweep(train_one_layer, grid(hops=[1, 2], seed=seeds), parallel=True)
    by_steps, control = (column(one_layer, "accuracy", hops=hops) for hops in (1, 2))
    return Measurements(
        column(staged, "accuracy"), by_steps, control, run.sweep(time_hops, grid(length=run.settings.lengths))
    )


def judge(run: Run[Settings], measured: Measurements) -> None:
    settings, solved = run.settings, "chosen here, as solving the task"
    at_length = f"at {settings.lengths[-1]:,} tokens"
    statement = f"Median accuracy of two hops in one pass {at_length}, after training on at most {ONE_HOP.length}"
    run.claim(statement, median(measured.in_one_pass[:, -1]), ">=", GOAL, "extension", source=solved)
    statement = (
        f"Median accuracy of one layer that is trained for as many steps on two hops, at {TWO_HOPS.length} tokens"
    )
    run.claim(
        statement, median(measured.one_layer), "<", MOSTLY_RIGHT, "control", source="chosen here, as mostly right"
    )
    statement = f"Median accuracy of two hops {at_length}, when one layer generates one hop for each step"
    run.claim(statement, median(measured.by_steps[:, 1]), ">=", GOAL, "extension", source=solved)


def draw(run: Run[Settings], measured: Measurements) -> None:
    settings, (in_one_pass, by_steps, of_time) = run.settings, run.figure(3, 1.15)
    plots.median_and_range(in_one_pass, settings.lengths, measured.in_one_pass.T, "two layers")
    in_one_pass.set(title="Two hops in one pass", xlabel="tokens", ylabel="accuracy: median and range")
    plots.median_and_range(by_steps, range(1, settings.chain_hops + 1), measured.by_steps.T, "one layer", color="C1")
    by_steps.set(title=f"One hop for each step,\nat {settings.lengths[-1]:,} tokens", xlabel="hops")
    by_steps.sharey(in_one_pass)
    of_time.plot(
        settings.lengths, column(measured.timings, "seconds_per_pass"), "o-", label="one pass, for all queries"
    )
    of_time.plot(settings.lengths, column(measured.timings, "seconds_per_hop"), "o-", label="one generated hop")
    of_time.set(title="Time", xlabel="tokens", ylabel="seconds", yscale="log")
    of_time.legend()
    for axes in (in_one_pass, of_time):
        axes.set_xscale("log", base=2)


LAPTOP = Settings([300, 700, 2400], 600, lengths=[2**8, 2**12, 2**16, 2**20], queries=1024, chain_hops=8, seeds=6)
SMOKE = Settings([2, 2, 2], 1, lengths=[TWO_HOPS.length], queries=4, chain_hops=2, seeds=1)
PAPER = dataclasses.replace(LAPTOP, steps=[1000, 3000, 20_000], one_layer_steps=10_000, queries=2048, seeds=12)

EXPERIMENT = Experiment(
    name="anna-hops",
    claim="Two ANNA layers that are trained on at most 96 tokens follow two pointers through a million in one pass, "
    "with an accuracy of 99% or more.",
    paper="Fast attention mechanisms: a tale of parallelism (2509.09001)",
    differs="The paper builds its models for several hops by hand, so this whole result is this project's extension. "
    "Training is in three stages, of which the first has the labels of one hop.",
    scales={
        "smoke": Scale("1 min", SMOKE, judged=False),
        "laptop": Scale("17 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
