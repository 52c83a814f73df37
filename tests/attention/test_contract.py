"""What every kernel promises. A new kernel is tested by being listed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnlab.attention import Anna, ExactMatch, Hardmax, Kernel, Linear, Race, Softmax, Taylor

KERNELS = [Softmax(), Hardmax(), Anna(tables=2, hashes=5), ExactMatch(), Linear("relu"), Linear(Taylor(4)), Race(2, 2)]
# Each kernel takes another route to the same numbers on long inputs.
SHORT, LONG = 65, 1100

pytestmark = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
both_routes = pytest.mark.parametrize("length", [SHORT, LONG])
causal_or_not = pytest.mark.parametrize("causal", [False, True])


def arrays(queries, keys=None, seed=0):
    """Few distinct vectors, so that there are ties and exact matches; and a mask."""
    rng, keys = np.random.default_rng(seed), keys or queries
    q, k = (rng.integers(-1, 2, (2, n, 2, 4)).astype(np.float32) for n in (queries, keys))
    return q, k, rng.standard_normal((2, keys, 2, 3), np.float32), rng.random((2, keys)) < 0.8


def mixed(weights, v):
    return np.einsum("bhqk,bkhd->bqhd", np.asarray(weights, float), v, optimize=True)


@pytest.mark.parametrize(("length", "causal"), [(1, True), (2, False), (SHORT, True), (LONG, False), (LONG, True)])
def test_output_is_weights_times_values(kernel, length, causal):
    q, k, v, mask = arrays(length)
    weights = np.asarray(kernel.weights(q, k, causal, mask))
    np.testing.assert_allclose(kernel(q, k, v, causal, mask), mixed(weights, v), atol=2e-5)
    assert isinstance(kernel, Kernel)
    assert weights.min() >= 0
    assert set(np.unique(weights.sum(-1).round(4))) <= {0, 1}
    assert not (weights * ~mask[:, None, None]).any()
    assert not (causal and np.triu(weights, 1).any())


@pytest.mark.parametrize(("queries", "keys"), [(63, 5), (2000, 601)])
def test_lengths_may_differ(kernel, queries, keys):
    q, k, v, _ = arrays(queries, keys)
    np.testing.assert_allclose(kernel(q, k, v), mixed(kernel.weights(q, k), v), atol=2e-5)


@both_routes
@pytest.mark.parametrize("later", ["other", 1e30, np.inf, np.nan])
def test_later_tokens_change_no_earlier_bit(kernel, length, later):
    *before, mask = arrays(length)
    cut, after = length // 2 + 3, [x.copy() for x in before]
    for x, other in zip(after, arrays(length, seed=1), strict=False):
        x[:, cut:] = other[:, cut:] if later == "other" else later
    np.testing.assert_array_equal(kernel(*after, True, mask)[:, :cut], kernel(*before, True, mask)[:, :cut])


@both_routes
@causal_or_not
def test_masked_keys_have_no_effect_and_empty_rows_are_zero(kernel, length, causal):
    q, k, v, mask = arrays(length)
    mask[0] = False
    clean = kernel(q, k, v, causal, mask)
    k[~mask], v[~mask] = np.nan, np.inf
    np.testing.assert_array_equal(kernel(q, k, v, causal, mask), clean)
    assert not clean[0].any() and clean[1].any()


@both_routes
def test_a_broken_value_reaches_just_the_queries_that_weigh_it(kernel, length):
    q, k, v, mask = arrays(length)
    mask[:, 9], q[:, 20], k[:, 9], v[:, 9] = True, 1, 1, np.nan
    reached = np.asarray(kernel.weights(q, k, True, mask))[..., 9].swapaxes(1, 2) > 0
    assert reached.any()
    np.testing.assert_array_equal(np.isnan(kernel(q, k, v, True, mask)).any(-1), reached)


@pytest.mark.parametrize(("length", "causal"), [(SHORT, True), (LONG, False), (LONG, True)])
def test_gradients_are_those_of_the_forward_pass(kernel, length, causal):
    q, k, v, mask = arrays(length)
    upstream = np.random.default_rng(2).standard_normal(v.shape, np.float32)
    weights = kernel.weights(q, k, causal, mask)
    k[~mask] = np.nan
    gradients = jax.jit(jax.grad(lambda *x: (kernel(*x, causal, mask) * upstream).sum(), (0, 1, 2)))(q, k, v)
    np.testing.assert_allclose(gradients[2], mixed(weights.swapaxes(2, 3), upstream), atol=1e-4)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@both_routes
def test_vmap(kernel, length):
    q, k, v, mask = arrays(length)
    other = arrays(length, seed=1)[0]
    both = jax.vmap(lambda q: kernel(q, k, v, True, mask))(np.stack([q, other]))
    np.testing.assert_allclose(both, [kernel(x, k, v, True, mask) for x in (q, other)], atol=1e-5)


@pytest.mark.parametrize(("dtype", "length", "tolerance"), [("float64", LONG, 1e-12), ("bfloat16", LONG, 2e-2)])
def test_the_output_has_the_dtype_of_the_values(kernel, dtype, length, tolerance, x64):
    q, k, v = (jnp.asarray(x, dtype) for x in arrays(length)[:3])
    out = kernel(q, k, v, causal=True)
    assert out.dtype == dtype
    np.testing.assert_allclose(out.astype(float), mixed(kernel.weights(q, k, True), v.astype(float)), atol=tolerance)


@pytest.mark.parametrize("capacity", [24, 64])  # Anna's buckets are found by probing, and by their code
def test_decoding_gives_the_causal_outputs(kernel, capacity):
    *whole, mask = arrays(24)
    whole[1][~mask], whole[2][~mask] = np.nan, np.inf

    @jax.jit
    def decoded(*whole):
        def step(cache, at):
            *token, real = (jax.lax.dynamic_slice_in_dim(x, at, 1, 1) for x in whole)
            return kernel.decode(cache, *token, at, real, None)[::-1]

        cache = kernel.start_cache(*(x[:, :11] for x in whole[:3]), capacity, whole[3][:, :11], None)
        return jax.lax.scan(step, cache, jnp.arange(11, 24))[1][:, :, 0].swapaxes(0, 1)

    np.testing.assert_allclose(decoded(*whole, mask), kernel(*whole, True, mask)[:, 11:], atol=2e-5, equal_nan=False)


def test_a_bias_is_added_to_the_scores_or_refused(kernel):
    q, k, v, mask = arrays(LONG)
    if not isinstance(kernel, Softmax | Hardmax):
        with pytest.raises(ValueError, match="cannot take a score bias"):
            kernel(q, k, v, bias=0.0)
        return
    # The product of one more coordinate is such a bias.
    a, b = q[..., :1] * (2 if isinstance(kernel, Softmax) else 1), k[..., 1:2]
    wider = (Softmax(0.5) if isinstance(kernel, Softmax) else kernel)(*map(np.block, ([q, a], [k, b])), v, True, mask)
    bias = np.einsum("bqhd,bkhd->bhqk", q[..., :1], b)
    np.testing.assert_allclose(kernel(q, k, v, True, mask, bias=bias), wider, atol=2e-5)


def test_memory_is_linear_and_there_is_no_host_callback(kernel):
    x = jax.ShapeDtypeStruct((1, 2**15, 1, 8), jnp.float32)
    step = jax.jit(jax.value_and_grad(lambda *x: kernel(*x, causal=True).sum(), (0, 1, 2)))
    assert step.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 2**30 / 4
    # Export refuses host callbacks.
    assert jax.export.export(step, platforms=["cuda", "tpu"])(x, x, x).platforms == ("cuda", "tpu")


def test_empty_input(kernel):
    q, k, v, _ = arrays(3)
    assert kernel(q[:, :0], k, v).shape == (2, 0, 2, 3)
    np.testing.assert_array_equal(kernel(q, k[:, :0], v[:, :0]), np.zeros_like(v))
    assert kernel.weights(q[:0], k[:0]).shape == (0, 2, 3, 3)


def test_refusals(kernel, monkeypatch):
    q, k, v, mask = arrays(5)
    for message, call in {
        "batch, length, heads, dim": lambda: kernel(q[0], k, v),
        "must hold floats": lambda: kernel(q.astype(int), k, v),
        "batch, heads and dim": lambda: kernel(q[..., :2], k, v),
        "batch, length and heads": lambda: kernel(q, k, v[:, :2]),
        "as many queries as keys": lambda: kernel(q[:, :2], k, v, causal=True),
        "key_mask must have shape": lambda: kernel(q, k, v, key_mask=mask[0]),
        "must be boolean": lambda: kernel(q, k, v, key_mask=np.where(mask, 0, -np.inf)),
        "one key": lambda: kernel(q, k, v, rng=3),
        "4.1e.03 GiB.*ATTNLAB_MAX_GIB": lambda: kernel.weights(*[jnp.ones((1, 2**20, 1, 1))] * 2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    monkeypatch.setenv("ATTNLAB_MAX_GIB", "1e-9")
    with pytest.raises(ValueError, match="over the limit of 1e-09 GiB"):
        kernel.weights(q, k)
