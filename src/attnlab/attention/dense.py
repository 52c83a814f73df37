"""Kernels that score every query against every key: quadratic time, linear memory."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attnlab import _checks
from attnlab.attention.kernel import (
    CheckedKernel,
    KeyMask,
    Keys,
    Outputs,
    Queries,
    Values,
    Weights,
    visible,
    weighted_sum,
    wide,
)

# Past WHOLE_PAIRS scores a head, queries are taken BLOCK at a time.
WHOLE_PAIRS = 1024 * 1024
BLOCK = 128


class DenseKernel(CheckedKernel):
    """A kernel given by its weights before they are normalised, whose largest in a row is 1."""

    @abc.abstractmethod
    def _mass(self, q: Queries, k: Keys, allowed: Array) -> Weights: ...

    def _weights(self, q: Queries, k: Keys, causal: bool, key_mask: KeyMask | None, rng: Array | None) -> Weights:
        mass = self._mass(wide(q), wide(k), visible(jnp.arange(q.shape[1]), k.shape[1], causal, key_mask))
        return mass / _total(mass)

    def _attend(
        self, q: Queries, k: Keys, v: Values, causal: bool, key_mask: KeyMask | None, rng: Array | None
    ) -> Outputs:
        batch, queries, heads, dim = q.shape
        q, k, v = wide(q), wide(k), v.swapaxes(1, 2)

        def attend(q: Array, positions: Array) -> Array:
            mass = self._mass(q, k, visible(positions, k.shape[1], causal, key_mask))
            return (weighted_sum(mass, v) / _total(mass)).swapaxes(1, 2)

        if queries * k.shape[1] <= WHOLE_PAIRS or queries <= BLOCK:
            return attend(q, jnp.arange(queries))
        padded = jnp.pad(q, ((0, 0), (0, -queries % BLOCK), (0, 0), (0, 0)))
        blocks = padded.reshape(batch, -1, BLOCK, heads, dim).swapaxes(0, 1)
        positions = jnp.arange(padded.shape[1]).reshape(-1, BLOCK)
        # The checkpoint keeps the backward pass in linear memory too.
        out = jax.lax.map(lambda block: jax.checkpoint(attend)(*block), (blocks, positions))
        return out.swapaxes(0, 1).reshape(batch, -1, heads, v.shape[3])[:, :queries]


@dataclasses.dataclass(frozen=True)
class Softmax(DenseKernel):
    """Weights proportional to `exp(scale * q . k)`.

    With `cosine`, queries and keys are brought to unit length first. The default scale is `dim ** -0.5`,
    or 1 with `cosine`.
    """

    scale: float | None = None
    cosine: bool = False

    def __post_init__(self) -> None:
        _checks.flag("cosine", self.cosine)
        if self.scale is not None:
            _checks.settle(self, scale=0.0 if self.scale == 0 else _checks.positive("scale", self.scale))

    def scale_at(self, dim: int) -> float:
        """The factor on the scores when queries and keys have `dim` coordinates."""
        if self.scale is not None:
            return self.scale
        return 1.0 if self.cosine else dim**-0.5

    def _mass(self, q: Queries, k: Keys, allowed: Array) -> Weights:
        if self.cosine:
            q, k = unit(q), unit(k)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * self.scale_at(q.shape[3])
        scores = jnp.where(allowed, scores, -jnp.inf)
        any_key = allowed.any(-1, keepdims=True)
        top = jnp.where(any_key, jax.lax.stop_gradient(scores.max(-1, keepdims=True)), 0)
        return jnp.exp(scores - top)


@dataclasses.dataclass(frozen=True)
class Hardmax(DenseKernel):
    """Equal weight on the keys with the highest `q . k`: the limit of `Softmax` as its scale grows."""

    def _mass(self, q: Queries, k: Keys, allowed: Array) -> Weights:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
        best = allowed & (scores == jnp.where(allowed, scores, -jnp.inf).max(-1, keepdims=True))
        return jnp.where((allowed & jnp.isnan(scores)).any(-1, keepdims=True), jnp.nan, best.astype(q.dtype))


def _total(mass: Array) -> Array:
    """Each row's sum, or 1 for a row with no key."""
    total = mass.sum(-1, keepdims=True)
    return jnp.where(total == 0, 1, total)


def unit(x: Array) -> Array:
    """`x` at length 1 along its last axis. Zero stays zero, with a finite gradient."""
    largest = jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))
    x = x / jnp.where(largest == 0, 1, largest)  # so that the squares neither overflow nor vanish
    return x * jax.lax.rsqrt(jnp.where(largest == 0, 1, (x * x).sum(-1, keepdims=True)))
