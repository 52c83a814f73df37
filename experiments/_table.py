"""A table as the policy for running sums: counts of the next sum, by step, previous sum and digit."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from attnlab.tasks import RunningSums

BATCH, TEST = 64, 256


def rollout(counts: Any, digits: Any, noise: float, rng: Any = None) -> Any:
    """The likeliest sums, or with `rng` draws from the counts, less the `noise` that the student knows of."""
    chances = jnp.maximum(counts - noise * counts.mean(-1, keepdims=True), 0) + 1e-9
    draws = jnp.zeros(digits.T.shape) if rng is None else jax.random.uniform(rng, digits.T.shape)

    def step(before: Any, now: Any) -> Any:
        row = now[0][before, now[1]]
        token = row.argmax(-1) if rng is None else (row.cumsum(-1) > (now[2] * row.sum(-1))[:, None]).argmax(-1)
        return token, token

    return jax.lax.scan(step, jnp.zeros_like(digits[:, 0], int), (chances, digits.T, draws))[1].T


@functools.partial(jax.jit, static_argnums=(0, 1))
def _learn(task: RunningSums, method: str, noise: float, rng: Any, counts: Any, first: int, last: int) -> Any:
    """The counts after some more batches, and their greedy accuracy on whole chains."""

    def batch(number: Any, counts: Any) -> Any:
        for_task, for_student, for_expert = jax.random.split(jax.random.fold_in(rng, number + 1), 3)
        drawn = task.sample(for_task, BATCH)
        digits = drawn.tokens[:, : task.horizon]
        labels = written = drawn.targets[:, task.horizon :]
        if method != "expert":
            written = rollout(counts, digits, noise, for_student if method == "sampled" else None)
            chances = task.expert(jnp.hstack([drawn.tokens[:, : task.prompt], written[:, :-1]]))[:, task.horizon :]
            labels = (chances.cumsum(-1)[..., :-1] < jax.random.uniform(for_expert, (*digits.shape, 1))).sum(-1)
        before = jnp.pad(written[:, :-1], ((0, 0), (1, 0)))
        return counts.at[jnp.arange(task.horizon), before, digits, labels].add(1)

    counts = jax.lax.fori_loop(first, last, batch, counts)
    digits = jax.random.randint(jax.random.fold_in(rng, 0), (TEST, task.horizon), 0, task.modulus)
    return counts, (rollout(counts, digits, noise) == digits.cumsum(1) % task.modulus).all(1).mean()


def needed(task: RunningSums, method: str, noise: float, seed: int, accuracy: float, most: int) -> float:
    """The trajectories after which the table first has that accuracy, to within a tenth; infinite past `most`."""
    counts, done = jnp.zeros((task.horizon, *[task.modulus] * 3), jnp.float32), 0
    while done < most // BATCH:
        last = min(math.ceil(1.1 * done + 0.1), most // BATCH)
        (counts, reached), done = _learn(task, method, noise, jax.random.key(seed), counts, done, last), last
        if reached >= accuracy:
            return done * BATCH
    return math.inf
