import math

import jax.numpy as jnp
import numpy as np
import pytest

from attnlab.attention import Linear, Taylor

Q, K = np.random.default_rng(0).standard_normal((2, 1, 9, 1, 4), np.float32)
SCORES = Q[0, :, 0] @ K[0, :, 0].T / 2


def products(f):
    return f(Q[0, :, 0]) @ f(K[0, :, 0]).T


@pytest.mark.parametrize(
    ("features", "mass"),
    [
        ("elu", products(lambda x: np.where(x > 0, x, np.expm1(x)) + 1)),
        ("relu", products(lambda x: x.clip(0))),
        ("taylor", 1 + SCORES + SCORES**2 / 2),
        (jnp.square, products(np.square)),
    ],
)
def test_feature_maps(features, mass):
    expected = mass / np.maximum(mass.sum(1, keepdims=True), 1e-30)
    np.testing.assert_allclose(Linear(features).weights(Q, K)[0, 0], expected, atol=1e-6)


def test_bad_feature_maps():
    with pytest.raises(ValueError, match="did you mean 'taylor'"):
        Linear("tailor")
    with pytest.raises(ValueError, match="only the last axis"):
        Linear(jnp.ravel)(Q, K, K)
    with pytest.raises(ValueError, match="GiB"):
        Linear("taylor")(*[jnp.ones((1, 8, 1, 2048))] * 3)
    assert np.isnan(Linear(jnp.negative)(Q, -Q[:, :1], K[:, :1])[0, 0]).all()


@pytest.mark.parametrize("degree", [2, 6])
def test_taylor_features_multiply_to_the_series(degree, x64):
    q, k = np.random.default_rng(0).standard_normal((2, 9, 3))
    taylor, scores = Taylor(degree, scale=0.7), 0.7 * (q * k).sum(-1)
    series = sum(scores**power / math.factorial(power) for power in range(degree + 1))
    np.testing.assert_allclose((taylor(q) * taylor(k)).sum(-1), series, rtol=1e-12)
    assert taylor(q).shape == (9, taylor.rank(3))
    for message, call in {"must be even": lambda: Taylor(3), "lower the degree": lambda: Taylor(64)(q.T)}.items():
        with pytest.raises(ValueError, match=message):
            call()
