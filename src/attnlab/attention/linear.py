"""Low-rank attention: the weights are products of features, so the keys can be summed first."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnlab import _checks
from attnlab.attention.kernel import CheckedKernel, KeyMask, Keys, Outputs, Queries, Values, Weights, visible, wide

CHUNK = 128


def _elu(x: Array) -> Array:
    """elu(x) + 1, without the sum that would round small values to zero."""
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.minimum(x, 0)))


def _taylor(x: Array) -> Array:
    """Features whose product is 1 + s + s^2 / 2, for softmax's score s. That is a half at least."""
    x = x * x.shape[-1] ** -0.25
    rows, columns = np.triu_indices(x.shape[-1])
    squares = x[..., rows] * x[..., columns] * np.where(rows == columns, 0.5**0.5, 1).astype(x.dtype)
    return jnp.concatenate([jnp.ones_like(x[..., :1]), x, squares], -1)


FEATURES: dict[str, Callable[[Array], Array]] = {"elu": _elu, "relu": jax.nn.relu, "taylor": _taylor}


@dataclasses.dataclass(frozen=True)
class Linear(CheckedKernel):
    """Weights proportional to `features(q) . features(k)`, in linear time and memory.

    `features` is "elu" (plus one), "relu", "taylor" (exp to second order), or your own function of the last axis,
    whose products must not be negative. To save a model, make that function a frozen dataclass.
    """

    features: str | Callable[[Array], Array] = "elu"

    def __post_init__(self) -> None:
        if not callable(self.features):
            _checks.known("feature map", str(self.features), FEATURES)

    def feature_map(self, x: Array) -> Array:
        """The features of each vector along the last axis, in float32 or wider."""
        function = self.features if callable(self.features) else FEATURES[self.features]
        out = jax.eval_shape(function, wide(x))
        if out.shape[:-1] != x.shape[:-1]:
            raise ValueError(f"a feature map may change only the last axis, not {x.shape} to {out.shape}")
        if out.size > x.size:
            _checks.fits_in_memory(f"features of shape {out.shape}", out.size * out.dtype.itemsize, "use a smaller dim")
        return function(wide(x))

    def _weights(self, q: Queries, k: Keys, causal: bool, key_mask: KeyMask | None, rng: Array | None) -> Weights:
        mass = jnp.einsum("bqhf,bkhf->bhqk", self.feature_map(q), self.feature_map(k))
        mass = jnp.where(visible(jnp.arange(q.shape[1]), k.shape[1], causal, key_mask), mass, 0)
        return quotient(mass, mass.sum(-1, keepdims=True))

    def _attend(
        self, q: Queries, k: Keys, v: Values, causal: bool, key_mask: KeyMask | None, rng: Array | None
    ) -> Outputs:
        q, k, finite = self.feature_map(q), self.feature_map(k), jnp.isfinite(v)
        k = k if key_mask is None else jnp.where(key_mask[:, :, None, None], k, 0)
        # Two more columns sum the weights: of the values that are not finite, and of all.
        broken = ~finite.all(-1, keepdims=True)
        v = jnp.concatenate([jnp.where(finite, v, 0), broken, jnp.ones_like(broken)], -1)
        sums = _causal(q, k, v) if causal else jnp.einsum("bqhf,bhfd->bqhd", q, jnp.einsum("bkhf,bkhd->bhfd", k, v))
        return jnp.where(sums[..., -2:-1] > 0, jnp.nan, quotient(sums[..., :-2], sums[..., -1:]))


def quotient(sums: Array, total: Array) -> Array:
    """A row with no weight gives zeros, and one with a negative total NaN."""
    return jnp.where(total < 0, jnp.nan, sums / jnp.where(total == 0, 1, total))


def _causal(q: Array, k: Array, v: Array) -> Array:
    """Densely within a chunk, and through the running sum of `k (x) v` for the chunks before."""
    batch, length, heads, _ = q.shape
    size = min(CHUNK, length)

    def chunks(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def step(before: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v = chunk
        within = jnp.einsum("bhqk,bkhd->bqhd", jnp.tril(jnp.einsum("bqhf,bkhf->bhqk", q, k)), v)
        return before + jnp.einsum("bkhf,bkhd->bhfd", k, v), within + jnp.einsum("bqhf,bhfd->bqhd", q, before)

    start = jnp.zeros((batch, heads, q.shape[3], v.shape[3]), jnp.result_type(k, v))
    sums = jax.lax.scan(step, start, (chunks(q), chunks(k), chunks(v)))[1]
    return sums.swapaxes(0, 1).reshape(batch, -1, heads, v.shape[3])[:, :length]
