import numpy as np
import pytest
from flax import nnx

from attnlab import Config, Transformer, load, mpc, save
from attnlab.attention import Anna, ExactMatch, Linear
from attnlab.model import Polynomial, Rotary

BASE = dict(vocab=5, outputs=3, length=12, width=8, layers=2, heads=2, attention=Linear())


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, None),
        ({"attention": (Linear("taylor"), Linear("relu")), "positions": Rotary(), "causal": False}, Anna(3, 9)),
        ({"residual": False, "norm": False, "bias": False, "mlp_width": 0, "readout": Polynomial()}, ExactMatch()),
    ],
)
def test_the_logits_are_the_same_with_padding_and_after_saving(changes, kernel, x64, tmp_path):
    model, rng = Transformer(Config(**BASE | changes), rngs=nnx.Rngs(0)), np.random.default_rng(0)
    model = model.with_weights({name: x + 0.1 * rng.standard_normal(x.shape) for name, x in model.weights().items()})
    tokens, mask = rng.integers(0, 5, (3, 12)), rng.random((3, 12)) < 0.7
    save(mpc.from_low_rank(model, kernel), tmp_path)
    compiled = load(tmp_path)
    assert compiled.config.layers == 3 and isinstance(compiled.config.attention, Anna | ExactMatch)
    np.testing.assert_allclose(compiled(tokens, mask), model(tokens, mask), atol=1e-11)


def test_other_kernels_are_refused():
    with pytest.raises(ValueError, match="Linear kernels"):
        mpc.from_low_rank(Transformer(Config(**BASE | {"attention": Anna()}), rngs=nnx.Rngs(0)))
