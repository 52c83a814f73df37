"""Running sums as a chain of thought, written by an expert who may slip (arXiv 2606.30923)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnlab.tasks.task import Batch, compiled, continued, require_flag, require_number, require_size


@dataclasses.dataclass(frozen=True)
class RunningSums:
    """`horizon` digits, the separator `modulus`, and their running sums, as next-token targets.

    Without `chain` only the last sum follows. With the chance `noise`, the expert writes a uniform digit in place of
    a sum. If `absorbing`, it only guesses once the chain holds a wrong sum; else it goes on with the right ones.
    Test on the same task with `noise=0`.
    """

    horizon: int = 8
    modulus: int = 7
    noise: float = 0.0
    absorbing: bool = True
    chain: bool = True

    def __post_init__(self) -> None:
        require_size("horizon", self.horizon)
        require_size("modulus", self.modulus, 2)
        require_number("noise", self.noise, 1)
        require_flag("absorbing", self.absorbing)
        require_flag("chain", self.chain)

    @property
    def vocab(self) -> int:
        return self.modulus + 1

    @property
    def outputs(self) -> int:
        return self.modulus

    @property
    def length(self) -> int:
        return self.horizon + (self.horizon if self.chain else 1)

    @property
    def prompt(self) -> int:
        """The number of tokens up to and with the separator."""
        return self.horizon + 1

    def expert(self, tokens: Array) -> Float[Array, "batch length outputs"]:
        """The noisy expert's chances for the next token, after each prefix from the separator on."""
        sums = self._sums(tokens[:, : self.horizon])
        noise = jnp.where(self._lost(tokens[:, self.prompt :], sums), 1, self.noise)[..., None]
        chances = (1 - noise) * jax.nn.one_hot(sums, self.modulus) + noise / self.modulus
        return jnp.pad(chances, ((0, 0), (self.horizon, 0), (0, 0)), constant_values=1 / self.modulus)

    @compiled
    def sample(self, rng: Array, size: int) -> Batch:
        for_digits, for_slips, for_guesses = jax.random.split(rng, 3)
        digits = jax.random.randint(for_digits, (size, self.horizon), 0, self.modulus, jnp.int32)
        written = sums = self._sums(digits)
        if self.noise:
            guesses = jax.random.randint(for_guesses, sums.shape, 0, self.modulus, jnp.int32)
            written = jnp.where(jax.random.uniform(for_slips, sums.shape, jnp.float32) < self.noise, guesses, sums)
            written = jnp.where(self._lost(written[:, :-1], sums), guesses, written)
        return continued(digits, self.modulus, written)

    def _sums(self, digits: Array) -> Array:
        sums = jax.lax.associative_scan(lambda a, b: (a + b) % self.modulus, jnp.asarray(digits), axis=1)
        return sums if self.chain else sums[:, -1:]

    def _lost(self, written: Array, sums: Array) -> Array:
        """At each step, whether the expert only guesses, given what was written before it."""
        return self.absorbing & (jnp.cumsum(jnp.pad(written != sums[:, :-1], ((0, 0), (1, 0))), 1) > 0)
