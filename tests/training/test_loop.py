import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from attnlab import Config, Transformer, constructions, load, tasks, training
from attnlab.attention import Anna, ExactMatch, Hardmax, Softmax, cudnn
from attnlab.training import optimizers
from attnlab.training.request import Request
from attnlab.training.steps import products
from attnlab.training.steps.trainer import Trainer

TASK = tasks.KHop(length=8, letters=3, max_hops=1)


def new_model(task=TASK, seed=0, **changes):
    return Transformer(Config.for_task(task, **{"width": 8, "layers": 1, "heads": 2} | changes), rngs=nnx.Rngs(seed))


def train(model, task=TASK, **settings):
    return training.train(model, task, **{"steps": 6, "batch_size": 8, "eval_every": 0} | settings)


@dataclasses.dataclass(frozen=True)
class Doubling:
    """This regression task has real-valued inputs, and padding that holds NaN."""

    vocab = outputs = 2
    length = 3

    def sample(self, rng, size):
        unpadded = jnp.broadcast_to(jnp.arange(3) < 2, (size, 3))
        x = jnp.where(unpadded[..., None], jax.random.normal(rng, (size, 3, 2)), jnp.nan)
        return tasks.Batch(x, 2 * x, unpadded, key_mask=unpadded)


def test_one_step_of_sgd_is_the_gradient_of_the_mean_loss():
    model, batch = new_model(), TASK.sample(jax.random.key(5), 8)

    def loss(weights):
        logs = jax.nn.log_softmax(model.with_weights(weights)(batch.tokens))
        return -jnp.take_along_axis(logs, batch.targets[..., None], -1)[:, 1:].mean()

    before, records = jax.tree.map(np.array, model.weights()), []
    value, gradient = jax.jit(jax.value_and_grad(loss))(model.weights())
    trained = train(model, steps=1, optimizer=optax.sgd(0.5), data=batch, callback=records.append)
    chex.assert_trees_all_close(trained.weights(), jax.tree.map(lambda w, g: w - g / 2, before, gradient), atol=1e-6)
    assert records[0]["loss"] == pytest.approx(float(value), rel=1e-5)
    chex.assert_trees_all_equal(model.weights(), before)


@pytest.mark.parametrize("bfloat16", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_learns_classes(bfloat16):
    task = tasks.Symmetric((0, 0, 1, 1))
    trained = train(new_model(task), task, steps=300, learning_rate=0.02, bfloat16=bfloat16)
    score = training.evaluate(trained, task, 200)
    assert (
        score.error == 0 < score.baseline and trained.dtype == np.float32 and trained.config == new_model(task).config
    )


@pytest.mark.slow
def test_it_learns_a_regression_past_padding():
    trained = train(new_model(Doubling(), norm=False), Doubling(), steps=300, learning_rate=0.03)
    score = training.evaluate(trained, Doubling(), 200)
    assert score.error < 0.01 and score.baseline == pytest.approx(4, rel=0.2)


def test_a_tasks_own_loss_is_used():
    class Flat(tasks.Parity):
        def loss(self, outputs, targets):
            return 0 * outputs[..., 0] + 7

    records = []
    train(new_model(Flat(4), layers=0), Flat(4), callback=records.append)
    assert records[-1]["loss"] == pytest.approx(7)


@pytest.mark.slow
def test_frozen_weights_stay_bit_for_bit_under_decay():
    model = constructions.khop(3, 8, 1, start_token=True)
    trained = train(model, tasks.Parity(8), trainable="embeddings", weight_decay=0.5)
    moved = {name for name, x in trained.weights().items() if not np.array_equal(x, model.weights()[name])}
    assert moved == {"embedding", "positions.table", "readout.kernel"}


@pytest.mark.slow
def test_accumulation_seeds_and_reporting_change_no_update(x64):
    models = [new_model(seed=seed) for seed in (0, 1)]
    alone = train(models[1], seed=1).weights()
    chex.assert_trees_all_equal(train(models[1], seed=1, log_every=1, eval_every=2, eval_examples=4).weights(), alone)
    chex.assert_trees_all_close(train(models, accumulate=4)[1].weights(), alone, atol=1e-8)


@pytest.mark.slow
def test_a_fixed_set_is_memorised_but_fresh_samples_are_not():
    task, losses = tasks.Parity(20), {}
    for examples in (8, None):
        records = []
        train(
            new_model(task, width=16), task, steps=300, examples=examples, learning_rate=0.01, callback=records.append
        )
        losses[examples] = records[-1]["loss"]
    assert losses[8] < 0.05 and losses[None] > 0.6


def test_only_the_chosen_weights_move():
    model = new_model(layers=0)
    trained = train(model, trainable="readout.*", weight_decay=0.5)
    moved = {name for name, x in trained.weights().items() if not np.array_equal(x, model.weights()[name])}
    assert moved == {"readout.kernel", "readout.bias"}


@pytest.mark.slow
def test_bfloat16_weights_accumulate_updates_below_their_resolution():
    def scale_after_training(dtype):
        model = new_model(layers=0, dtype=dtype)
        trained = train(model, steps=200, learning_rate=1e-3)
        assert trained.dtype == model.dtype
        return np.asarray(trained.weights()["final_norm.scale"], float)

    reference = scale_after_training("float32")
    assert abs(reference - 1).max() > 0.05
    np.testing.assert_allclose(scale_after_training("bfloat16"), reference, atol=0.01)


def test_the_bfloat16_setting_reaches_nested_modules_but_not_the_readout():
    input_dtypes = {}

    def recording(name):
        def dot_general(x, *arguments, **options):
            input_dtypes[name] = x.dtype
            return jax.lax.dot_general(x, *arguments, **options)

        return dot_general

    class Nested(nnx.Module):
        def __init__(self, rngs):
            general = nnx.LinearGeneral(8, 8, dot_general=recording("general"), rngs=rngs)
            self.inner = nnx.Sequential(nnx.Linear(8, 8, dot_general=recording("linear"), rngs=rngs), general)

        def __call__(self, stream, attended):
            return stream + self.inner(attended)

    @dataclasses.dataclass(frozen=True)
    class Tokenwise:
        def build(self, config, rngs):
            return Nested(rngs)

    @dataclasses.dataclass(frozen=True)
    class Readout:
        def build(self, config, rngs):
            return nnx.Linear(8, config.outputs, dot_general=recording("readout"), rngs=rngs)

    model = nnx.eval_shape(lambda: new_model(tokenwise=Tokenwise(), readout=Readout()))
    products.configure(model, jnp.bfloat16)
    jax.eval_shape(lambda model: model(np.zeros((1, 8), int)), model)
    assert input_dtypes == {"linear": jnp.bfloat16, "general": jnp.bfloat16, "readout": jnp.float32}


def test_deterministic_is_an_option_that_xla_accepts(monkeypatch):
    options, jit = [], jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, **kw: options.append(kw.get("compiler_options")) or jit(f, **kw))
    settings = training.Settings(deterministic=True)
    trainer = Trainer(Request([new_model(layers=0)], TASK, settings, optax.sgd(1)))
    assert trainer.jit(jnp.negative)(1) == -1  # XLA refuses to compile with an option that it does not know.
    assert options.count(training.steps.trainer.DETERMINISTIC) == 3


@pytest.mark.slow
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    optimizer = optax.sgd(lambda step: jnp.where(step < 5, 0.1, jnp.nan))
    with pytest.raises(ValueError, match=r"NaN.*step 4 are kept"):
        train(new_model(), steps=10, optimizer=optimizer, checkpoint_every=2, log_every=1, folder=tmp_path)
    good = train(new_model(), steps=4, optimizer=optimizer)
    chex.assert_trees_all_equal(load(tmp_path / "model").weights(), good.weights())
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 5


@pytest.mark.parametrize("length", [8, pytest.param(1100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kernel",
    [Softmax(), *(pytest.param(each, marks=pytest.mark.slow) for each in (Hardmax(), Anna(2, 4), ExactMatch(0.5)))],
    ids=str,
)
def test_the_step_lowers_for_accelerators(kernel, length):
    task, settings = dataclasses.replace(TASK, length=length), training.Settings(batch_size=2, bfloat16=True)
    model = new_model(task, attention=kernel)
    trainer = Trainer(Request([model], task, settings, optimizers.build(settings)))
    arguments = (*jax.eval_shape(trainer.start), np.int32(0), np.int32(1))
    exported = jax.export.export(trainer.advance, platforms=["cuda", "tpu"])(*arguments)
    assert exported.platforms == ("cuda", "tpu") and "callback" not in exported.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_step_does_not_call_cudnn(deterministic, monkeypatch):
    calls = []
    monkeypatch.setattr(cudnn, "_has_recent_nvidia_gpu", lambda: True)
    monkeypatch.setattr(cudnn, "softmax_attention", lambda definition, options, q, k, v: calls.append(options) or v)
    task = dataclasses.replace(TASK, length=1100)
    settings = training.Settings(batch_size=2, bfloat16=True, deterministic=deterministic)
    model = new_model(task, width=16, attention=Softmax(0.234))
    trainer = Trainer(Request([model], task, settings, optimizers.build(settings)))
    trainer.advance.trace(*trainer.abstract_start(), np.int32(0), np.int32(1))
    assert bool(calls) != deterministic


def test_errors_by_group_of_a_model_that_copies_its_input():
    copying = constructions.Builder(TASK.vocab, TASK.length)
    score = training.evaluate(copying.build(copying.tokens("letter", np.eye(TASK.vocab, TASK.outputs))), TASK, 300)
    # One hop never returns the letter itself, since no letter occurs twice in a row.
    assert (score.groups[0].error, score.groups[1].error) == (0, 1)
    assert score.error == score.groups[1].positions / score.positions < score.error_all


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("did you mean 'steps'", {"step": 5}),
        ("did you mean 'adamw'", {"optimizer": "adamww"}),
        ("does not split", {"accumulate": 3}),
        ("warmup", {"warmup": 6}),
        ("used as it is", {"optimizer": optax.sgd(1), "clip": 1}),
        ("did you mean 'embeddings'", {"trainable": "embedings"}),
        ("needs vocab=6", {"task": tasks.KHop(8, 3, 2)}),
        ("8 positions", {"task": tasks.KHop(9, 3, 1)}),
        ("GiB", {"examples": 10**9}),
        ("non-empty names", {"eval_sets": {"": TASK}}),
        ("eval_every above 0", {"eval_sets": {"test": TASK}}),
        ("8 positions", {"eval_sets": {"long": tasks.KHop(9, 3, 1)}, "eval_every": 1}),
        ("leave it out", {"task": tasks.Dataset([[0, 1]], [0]), "examples": 1}),
    ],
)
def test_refusals(message, settings, monkeypatch):
    monkeypatch.setenv("ATTNLAB_MAX_GIB", "4")
    with pytest.raises(ValueError, match=message):
        train(new_model(), **settings)


def test_a_tiny_cross_entropy_keeps_its_value_and_its_gradient():
    for gap in (-200.0, 0.0, 15.0, 18.0, 60.0):
        loss, gradient = jax.value_and_grad(training.losses.cross_entropy)(jnp.array([0.0, gap]), jnp.array(1))
        wrong = 1 / (1 + np.exp(gap))
        np.testing.assert_allclose([loss, *gradient], [np.logaddexp(0, -gap), wrong, -wrong], rtol=1e-5)
