import math

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from attnlab import Config, Transformer, constructions, load, save, universal
from attnlab.attention import Anna, ExactMatch, Hardmax, Softmax
from attnlab.model import Digits, Rotary

TOKENS = np.random.default_rng(1).integers(0, 7, (32, 10))

pytestmark = pytest.mark.usefixtures("x64")


def config(**changes):
    sizes = {"vocab": 7, "outputs": 3, "length": 10, "width": 6, "layers": 2, "heads": 2, "head_dim": 4}
    return Config(**sizes | {"norm": False, "mlp_width": 0} | changes)


def target(seed=0, **changes):
    model, rng = Transformer(config(**changes), rngs=nnx.Rngs(seed)), np.random.default_rng(seed)
    return model.with_weights({n: rng.normal(0, 0.3, x.shape) for n, x in model.weights().items() if "bias" in n})


def error(program, model, tokens=TOKENS, **how):
    expected = np.asarray(model(tokens, **how), float)
    return np.abs(program(tokens, **how)[..., : model.config.outputs] - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    ("layers", "heads", "outputs", "head_dim", "residual", "width"),
    [(2, 4, 4, 4, False, 224), (3, 2, 8, 4, True, 424), (4, 1, 8, 8, False, 72), (0, 3, 5, 1, True, 5)],
)
def test_width(layers, heads, outputs, head_dim, residual, width):
    sizes = config(layers=layers, heads=heads, outputs=outputs, head_dim=head_dim, residual=residual)
    assert universal.width(sizes) == universal.sparse(sizes).config.width == width


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"residual": False, "causal": False, "value_dim": 9, "positions": Digits(3)},
        {"layers": 4, "heads": 1, "bias": False, "positions": None},
        {"positions": Rotary(), "attention": Softmax(3, cosine=True)},
        {"attention": (Anna(2, 3, seed=1), ExactMatch(grid=4))},
    ],
)
def test_both_machines_compute_the_target(changes):
    model = target(**changes)
    for machine, tolerance in ((universal.sparse(model.config), 1e-12), (universal.random(model.config, 0), 1e-8)):
        program = universal.encode(model, machine)
        assert error(program, model) < tolerance
        for name, weight in machine.weights().items():
            assert name.startswith(("embedding", "positions")) or np.array_equal(program.weights()[name], weight)


@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 1, "outputs": 2, "vocab": 9, "length": 12},
        {"heads": 1, "head_dim": 2, "width": 3, "attention": Softmax(scale=2)},
        {"residual": False, "width": 20},
        {"layers": 0},
    ],
)
def test_a_machine_takes_other_targets(changes):
    model = target(**changes)
    assert error(universal.encode(model, universal.random(config(), 0)), model) < 1e-8


def test_anna_hashes_alike_in_a_larger_machine():
    model = target(attention=Anna(2, 3), heads=1, head_dim=3, layers=1)
    program = universal.encode(model, universal.sparse(config(attention=Anna(2, 3))))
    assert error(program, model, rng=jax.random.key(5)) < 1e-12


def test_biases_hold_for_real_input_masks_and_any_length(tmp_path):
    model, rng = target(positions=None), np.random.default_rng(0)
    save(universal.random(model.config, jax.random.key(0)), tmp_path / "machine")
    save(universal.encode(model, load(tmp_path / "machine")), tmp_path / "program")
    program = load(tmp_path / "program")
    assert error(program, model, rng.normal(size=(4, 30, 7)), key_mask=rng.random((4, 30)) < 0.5) < 1e-8
    assert error(universal.encode(program, universal.sparse(model.config)), model) < 1e-8


def test_hardmax_runs_on_the_sparse_machine():
    model = constructions.khop(6, 9, 2, Hardmax(), start_token=True)
    tokens = np.pad(TOKENS[:, 1:] % 6, ((0, 0), (1, 0)), constant_values=6)
    assert error(universal.encode(model, universal.sparse(model.config)), model, tokens) < 1e-12


def test_many_targets_share_one_factorisation_and_one_compilation(monkeypatch):
    encoder = universal.Encoder(universal.random(config(), 0))
    monkeypatch.delattr(np.linalg, "svd")
    run = jax.jit(chex.assert_max_traces(lambda program: program(TOKENS), n=1))
    for seed in range(3):
        program, report = encoder(target(seed))
        np.testing.assert_allclose(run(program), target(seed)(TOKENS), atol=1e-8)
        assert 0 < report.error < 1e-8 and 10 < report.condition < 1e8


def test_float32_needs_a_wide_machine():
    with jax.enable_x64(False):
        model = target(layers=5, heads=1)
        wide = universal.random(model.config, 0, 2 * universal.width(model.config))
        assert error(universal.encode(model, wide), model) < 1e-4
        with pytest.raises(ValueError, match=r"precision is too low.*a wider machine or float64"):
            universal.encode(model, universal.random(model.config, 0))


def test_one_coordinate_too_few():
    narrow = universal.random(config(), 0, universal.width(config()) - 1)
    with pytest.raises(ValueError, match="has width 90 and needs 91"):
        universal.encode(target(), narrow)
    program, report = universal.Encoder(narrow, tolerance=math.inf)(target(), TOKENS)
    assert report.condition == math.inf
    assert report.error == pytest.approx(error(program, target())) and report.error > 1e-3


@pytest.mark.parametrize(
    ("message", "of_target", "of_machine"),
    [
        ("an MLP", {"mlp_width": 4}, {}),
        ("a norm", {"norm": True}, {}),
        ("layers=3", {"layers": 3}, {}),
        ("heads=3", {"heads": 3}, {}),
        ("head_dim=5", {"head_dim": 5}, {}),
        ("outputs=4", {"outputs": 4}, {}),
        ("causal=False", {"causal": False}, {}),
        ("with a residual path needs", {}, {"residual": False}),
        ("fewer layers", {"residual": False, "layers": 1}, {"residual": False}),
        ("Rotary", {"positions": Rotary()}, {}),
        ("with_attention", {"attention": Anna(seed=1)}, {"attention": Anna()}),
        ("with_attention", {"attention": Softmax(2, True)}, {"attention": Softmax(1, True)}),
        ("loses the constant", {"attention": Anna(), "residual": False}, {"attention": Anna()}),
    ],
)
def test_targets_outside_the_class(message, of_target, of_machine):
    with pytest.raises(ValueError, match=message):
        universal.encode(target(**of_target), universal.sparse(config(**of_machine)))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("norm=False", lambda: universal.width(config(norm=True))),
        ("width 3,906,249,992.*GiB", lambda: universal.sparse(config(layers=12, heads=4, outputs=8))),
        ("GiB", lambda: universal.random(config(), 0, 10**6)),
        ("above 1e1000", lambda: universal.sparse(config(layers=10**9))),
        ("ties", lambda: universal.random(config(attention=Hardmax()), 0)),
        ("ties", lambda: universal.Encoder(universal.random(config(), 0).with_attention(ExactMatch()))),
        ("rng", lambda: universal.random(config(), None)),
        ("no biases", lambda: universal.Encoder(target())),
        ("must be a Transformer", lambda: universal.encode(config(), universal.sparse(config()))),
        ("too low", lambda: universal.encode(target(), universal.sparse(config(dtype="bfloat16")))),
    ],
)
def test_other_refusals(message, call):
    with pytest.raises(ValueError, match=message):
        call()
