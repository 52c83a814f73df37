import dataclasses

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from attnlab import Config, Transformer, tasks, training

TASK, KEY = tasks.RunningSums(2, 3, noise=0.3), jax.random.key(0)
MODEL = Transformer(Config.for_task(TASK, width=8, layers=0, heads=1), rngs=nnx.Rngs(0))


def constant(chances):
    return MODEL.with_weights({"readout.kernel": np.zeros((8, 3)), "readout.bias": np.log(chances)})


@pytest.mark.parametrize(
    ("loss", "on_path"),
    [
        (training.Distill("greedy"), 0.0),
        (training.Distill("sampled", noise=0.3), 0.2),
        (training.Distill("sampled", "reverse"), 0.2),
        (training.Distill("expert"), 0.8),
    ],
)
def test_the_loss_and_its_gradient_are_the_divergences_along_the_rollout(loss, on_path):
    """With the digits 0, 0 the right sums are 0, which the student writes one time in five and never greedily."""
    own, batch = np.array([0.2, 0.7, 0.1]), TASK.sample(KEY, 2**17)
    zeros = np.asarray(batch.tokens[:, :2] == 0).all(1)
    batch = jax.tree.map(lambda x: np.asarray(x)[zeros], batch)

    def exact(logits):
        student = (1 - loss.noise) * jax.nn.softmax(logits) + loss.noise / 3
        logs, experts = jax.numpy.log(student), np.array([[0.8, 0.1, 0.1], [1 / 3] * 3])
        each = -experts @ logs if loss.divergence == "forward" else (logs - np.log(experts)) @ student
        return each @ np.array([on_path, 1 - on_path])

    value, gradient = jax.jit(jax.value_and_grad(lambda m: loss(m, TASK, batch, KEY)[:, -1].mean()))(constant(own))
    np.testing.assert_allclose(value, exact(np.log(own)), atol=0.02)
    np.testing.assert_allclose(gradient.weights()["readout.bias"], jax.grad(exact)(np.log(own)), atol=0.02)


def test_a_run_with_its_own_loss_keeps_snapshots_and_ends_when_told(tmp_path):
    records, clean = [], dataclasses.replace(TASK, noise=0.0)
    how = {"loss": training.Distill(), "eval_task": clean, "steps": 64, "snapshots": 5, "eval_every": 16}
    how |= {"folder": tmp_path, "until": lambda record: record["step"] >= 16}
    trained = training.train(MODEL, TASK, callback=records.append, **how)
    snapshots = training.load_snapshots(tmp_path)
    assert list(snapshots) == [0, 1, 4, 16] and records[-1]["step"] == 16
    chex.assert_trees_all_equal([snapshots[0].weights(), snapshots[16].weights()], [MODEL.weights(), trained.weights()])
    assert records[-1]["sequence_accuracy"] == training.evaluate(trained, clean, 256).sequence_accuracy
    with pytest.raises(ValueError, match="loss"):
        training.train(MODEL, TASK, **how | {"loss": training.Distill("sampled")})


def test_a_sequence_is_right_only_if_all_of_it_is():
    score = training.evaluate(constant([0.8, 0.1, 0.1]), tasks.RunningSums(2, 3), 4096)
    assert (score.error, score.sequence_accuracy) == pytest.approx((2 / 3, 1 / 9), abs=0.02)


def test_a_task_without_an_expert_is_refused():
    with pytest.raises(ValueError, match="expert"):
        training.train(MODEL, tasks.Parity(2), loss=training.Distill())
