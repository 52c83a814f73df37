"""The weights that a new model starts with. They keep the stream at unit scale."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from attnlab import _checks


def random_table(shape: tuple[int, ...], dtype: Any, rngs: nnx.Rngs) -> Array:
    size = math.prod(shape) * dtype.itemsize
    _checks.fits_in_memory(f"an embedding of shape {shape}", size, "make it smaller, or use Digits positions")
    return _normal(rngs.params(), shape).astype(dtype)


def random_matrix(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
    return (_normal(key, shape) * shape[0] ** -0.5).astype(dtype)


def _normal(key: Array, shape: Sequence[int]) -> Array:
    """Drawn in float32, so that a seed means one model in every dtype."""
    size = math.prod(shape)
    # Each new size costs half a second of compiling, so all small weights are cut from one size.
    return jax.random.normal(key, (max(size, 2**16),), jnp.float32)[:size].reshape(shape)
