"""What every task promises. A new task is tested by being listed, with a change for each argument."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from attnlab import tasks

TASKS = {tasks.KHop(length=12, letters=3, max_hops=4): {"length": 13, "letters": 4, "max_hops": 5, "min_hops": 2}}
KEY = jax.random.key(0)

pytestmark = pytest.mark.parametrize("task", TASKS, ids=lambda task: type(task).__name__)


def test_batches_fit_the_sizes(task):
    batch = task.sample(KEY, 64)
    assert isinstance(task, tasks.Task)
    assert batch.tokens.shape == batch.targets.shape == batch.mask.shape == (64, task.length)
    assert set(np.unique(batch.tokens)) <= set(range(task.vocab))
    assert set(np.unique(batch.targets)) <= set(range(task.outputs))
    assert batch.mask.dtype == bool and batch.mask.any(1).all()


def test_the_key_alone_decides_also_under_jit(task):
    chex.assert_trees_all_equal(jax.jit(lambda key: task.sample(key, 64))(KEY), task.sample(KEY, 64))
    assert (task.sample(KEY, 64).tokens != task.sample(jax.random.key(1), 64).tokens).any()


def test_every_argument_changes_the_data_and_is_checked(task):
    assert TASKS[task].keys() == dataclasses.asdict(task).keys()
    for name, value in TASKS[task].items():
        other = dataclasses.replace(task, **{name: value})
        assert not np.array_equal(other.sample(KEY, 64).tokens, task.sample(KEY, 64).tokens)
        with pytest.raises(ValueError, match=name):
            dataclasses.replace(task, **{name: -1})
    with pytest.raises(ValueError, match="size"):
        task.sample(KEY, 0)
