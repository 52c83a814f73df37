"""Tasks with real-valued tokens, each with its best possible prediction."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attnlab.tasks.task import Batch, at_the_end, compiled, require_number, require_size


@dataclasses.dataclass(frozen=True)
class LinearRegression:
    """In-context regression (arXiv 2208.01066): the tokens are x, y, x, y, ..., and each x's target is its y.

    x is standard normal, and `y = w . x + noise * normal`, with a new w of variance `1 / dim` for each example.
    An x fills a token's first `dim` coordinates and a y its last.
    """

    length: int = 31
    dim: int = 4
    noise: float = 0.0
    outputs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_size("length", self.length)
        require_size("dim", self.dim)
        require_number("noise", self.noise)

    @property
    def vocab(self) -> int:
        return self.dim + 1

    def bayes(self, tokens: Any) -> np.ndarray:
        """The mean of each y given the points before it, in the shape of the targets: ridge regression."""
        tokens = np.asarray(tokens, float)
        x, y, best = tokens[:, ::2, :-1], tokens[:, 1::2, -1], np.zeros((*tokens.shape[:2], 1))
        gram, moment = self.dim * self.noise**2 * np.eye(self.dim), np.zeros_like(x[:, 0])
        for point in range(1, x.shape[1]):
            gram = gram + x[:, point - 1, :, None] * x[:, point - 1, None]
            moment = moment + x[:, point - 1] * y[:, point - 1, None]
            inverse = np.linalg.pinv(gram, 1e-10, hermitian=True)
            best[:, 2 * point, 0] = np.einsum("bi,bij,bj->b", x[:, point], inverse, moment)
        return best

    @compiled
    def sample(self, rng: Array, size: int) -> Batch:
        for_x, for_w, for_noise = jax.random.split(rng, 3)
        x = jax.random.normal(for_x, (size, (self.length + 1) // 2, self.dim), jnp.float32)
        w = jax.random.normal(for_w, (size, 1, self.dim), jnp.float32) / self.dim**0.5
        y = (x * w).sum(-1, keepdims=True) + self.noise * jax.random.normal(for_noise, (*x.shape[:2], 1), jnp.float32)

        def in_turn(even: Array, odd: Array) -> Array:
            return jnp.stack([even, odd], 2).reshape(size, -1, even.shape[2])[:, : self.length]

        tokens = in_turn(jnp.dstack([x, jnp.zeros_like(y)]), jnp.dstack([jnp.zeros_like(x), y]))
        mask = jnp.broadcast_to(jnp.arange(self.length) % 2 == 0, (size, self.length))
        return Batch(tokens, in_turn(y, jnp.zeros_like(y)), mask)


@dataclasses.dataclass(frozen=True)
class SingleLocation:
    """Spiked single-location regression (arXiv 2509.21936): the label depends on one token, which is marked.

    Tokens are standard normal. One, at a uniform position, is shifted by `sqrt(signal)` along a hidden direction,
    and the label is its coordinate along a second, at right angles. `seed` picks the two.
    """

    length: int = 3
    dim: int = 16
    signal: float = 4.0
    seed: int = 0
    outputs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_size("length", self.length)
        require_size("dim", self.dim, 2)
        require_size("seed", self.seed, 0)
        require_number("signal", self.signal)

    @property
    def vocab(self) -> int:
        return self.dim

    def _directions(self) -> np.ndarray:
        return np.linalg.qr(np.random.default_rng(self.seed).standard_normal((self.dim, 2)))[0].T.astype(np.float32)

    def bayes(self, tokens: Any) -> np.ndarray:
        """The mean of the label given the tokens, (batch, 1, 1). The chance of each position is a softmax."""
        marks, labels = np.moveaxis(np.asarray(tokens, float) @ self._directions().T, 2, 0)
        chances = np.exp(self.signal**0.5 * (marks - marks.max(1, keepdims=True)))
        return ((chances * labels).sum(1) / chances.sum(1))[:, None, None]

    @compiled
    def sample(self, rng: Array, size: int) -> Batch:
        (for_tokens, for_place), (mark, label) = jax.random.split(rng), self._directions()
        marked = jax.random.randint(for_place, (size, 1, 1), 0, self.length) == jnp.arange(self.length)[:, None]
        tokens = jax.random.normal(for_tokens, (size, self.length, self.dim), jnp.float32)
        return at_the_end(tokens + marked * mark * self.signal**0.5, (tokens * marked * label).sum((1, 2))[:, None])
