"""What every task promises. A new task is tested by being listed, with a change for each argument."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from attnlab import tasks

TASKS = {
    tasks.KHop(length=12, letters=3, max_hops=4): {"length": 13, "letters": 4, "max_hops": 5, "min_hops": 2},
    tasks.Parity(length=5): {"length": 6},
    tasks.Symmetric((0, 1, 1, 0)): {"values": (1, 1, 0, 0), "even_counts": False},
    tasks.Dyck(length=8): {"length": 10, "hard": 1},
    tasks.Match2(length=6, modulus=11): {"length": 7, "modulus": 13, "balanced": True},
    tasks.MinMax(length=5, values=7): {"length": 6, "values": 9},
    tasks.Recall(length=8, pairs=3, keys=5, values=4): {"length": 9, "pairs": 2, "keys": 6, "values": 3},
    tasks.Copy(length=6, letters=3): {"length": 8, "letters": 4},
    tasks.LinearRegression(length=5, dim=2): {"length": 6, "dim": 3, "noise": 0.1},
    tasks.SingleLocation(dim=3): {"length": 4, "dim": 4, "signal": 1, "seed": 1},
    tasks.RunningSums(3, 4, 0.3): {"horizon": 4, "modulus": 5, "noise": 0, "absorbing": False, "chain": False},
    tasks.MixedLengths(tasks.Copy(letters=3), (2, 4)): {"task": tasks.Copy(), "lengths": (4,), "argument": "letters"},
}
KEY = jax.random.key(0)

pytestmark = pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)


def test_batches_fit_the_sizes(task):
    batch = task.sample(KEY, 64)
    assert isinstance(task, tasks.Task)
    assert batch.tokens.shape[:2] == batch.targets.shape[:2] == batch.mask.shape == (64, task.length)
    if batch.tokens.dtype.kind == "f":
        assert batch.tokens.shape[2:] == (task.vocab,)
    else:
        assert batch.tokens.ndim == 2 and set(np.unique(batch.tokens)) <= set(range(task.vocab))
    if batch.targets.dtype.kind == "f":
        assert batch.targets.shape[2:] == (task.outputs,)
    else:
        assert set(np.unique(batch.targets)) == set(range(task.outputs))
    assert batch.mask.dtype == bool and batch.mask.any(1).all()


def test_the_key_alone_decides_also_under_jit(task):
    chex.assert_trees_all_equal(jax.jit(lambda key: task.sample(key, 64))(KEY), task.sample(KEY, 64))
    assert (task.sample(KEY, 64).tokens != task.sample(jax.random.key(1), 64).tokens).any()


def test_no_trivial_guess_solves_it(task):
    assert tasks.baseline(task, task.sample(KEY, 64))[1] > 0.05


def test_every_argument_changes_the_data_and_is_checked(task):
    assert TASKS[task].keys() == dataclasses.asdict(task).keys()
    for name, value in TASKS[task].items():
        other = dataclasses.replace(task, **{name: value})
        a, b = other.sample(KEY, 64), task.sample(KEY, 64)
        assert not (np.array_equal(a.tokens, b.tokens) and np.array_equal(a.targets, b.targets))
        with pytest.raises(ValueError, match=name):
            dataclasses.replace(task, **{name: -1})
    with pytest.raises(ValueError, match="size"):
        task.sample(KEY, 0)
