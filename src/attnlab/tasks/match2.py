"""Match2: does a token have a partner with which it sums to zero?"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from attnlab.tasks.task import Batch, as_strings, compiled, require_flag, require_size


@dataclasses.dataclass(frozen=True)
class Match2:
    """Class 1 at position i if `x[i] + x[j] = 0 mod modulus` for some j, which may be later, or i itself.

    Tokens are uniform, so on long strings nearly every label is 1. With `balanced`, both classes are common
    at any size: a random share of each string is planted pairs, and the rest have no partner.
    """

    length: int = 32
    modulus: int = 37
    balanced: bool = False
    outputs: ClassVar[int] = 2
    causal: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_flag("balanced", self.balanced)
        require_size("length", self.length, 2 if self.balanced else 1)
        require_size("modulus", self.modulus, 5 if self.balanced else 2)

    @property
    def vocab(self) -> int:
        return self.modulus

    def shortcuts(self, tokens: Array) -> dict[str, Array]:
        return {"its own partner": tokens == -tokens % self.modulus}

    @compiled
    def sample(self, rng: Array, size: int) -> Batch:
        if self.balanced:
            tokens = jax.vmap(self._planted)(jax.random.split(rng, size))
        else:
            tokens = jax.random.randint(rng, (size, self.length), 0, self.modulus, jnp.int32)
        return Batch(tokens, match2_labels(tokens, self.modulus), jnp.ones(tokens.shape, bool))

    def _planted(self, rng: Array) -> Array:
        keys, index, pairs = jax.random.split(rng, 5), jnp.arange(self.length), (self.modulus - 1) // 2
        # One side of each pair {a, -a}. Half of them are planted with their partner, and half never.
        sides = jax.random.permutation(keys[0], jnp.arange(1, pairs + 1, dtype=jnp.int32))
        sides *= jax.random.rademacher(keys[1], (pairs,), jnp.int32)
        planted = index < 2 * jax.random.randint(keys[2], (), 0, self.length // 2 + 1, jnp.int32)
        low, high = jnp.where(planted, 0, pairs // 2), jnp.where(planted, pairs // 2, pairs)
        tokens = sides[jax.random.randint(keys[3], (self.length,), low, high, jnp.int32)]
        tokens = jnp.where(planted & (index % 2 == 1), -jnp.roll(tokens, 1), tokens)
        return jax.random.permutation(keys[4], tokens % self.modulus)


def match2_labels(strings: Any, modulus: int) -> Int[Array, "batch length"]:
    """1 at each token that has a partner in its row, else 0."""
    require_size("modulus", modulus)
    strings = as_strings(strings, modulus)
    return jax.vmap(lambda row: jnp.isin(-row % modulus, row, method="binary_search"))(strings).astype(jnp.int32)
