"""The least and the greatest of a list, as two numbers."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from attnlab.tasks.task import Batch, as_strings, at_the_end, compiled, require_size


@dataclasses.dataclass(frozen=True)
class MinMax:
    """A regression: the last position's two outputs are the minimum and maximum of tokens `0..values-1`.

    The extremes of a uniform list hardly vary. So two ends are drawn first, and the list holds both and
    uniform tokens between them.
    """

    length: int = 16
    values: int = 16
    outputs: ClassVar[int] = 2

    def __post_init__(self) -> None:
        require_size("length", self.length, 2)
        require_size("values", self.values, 2)

    @property
    def vocab(self) -> int:
        return self.values

    def shortcuts(self, tokens: Array) -> dict[str, Array]:
        return {"the last token": tokens[..., None]}

    @compiled
    def sample(self, rng: Array, size: int) -> Batch:
        for_ends, for_rest, for_order = jax.random.split(rng, 3)
        ends = jax.random.randint(for_ends, (size, 2), 0, self.values, jnp.int32).sort(1)
        rest = jax.random.randint(for_rest, (size, self.length - 2), ends[:, :1], ends[:, 1:] + 1, jnp.int32)
        lists = jax.random.permutation(for_order, jnp.hstack([ends, rest]), axis=1, independent=True)
        return at_the_end(lists, minmax_labels(lists).astype(jnp.float32))


def minmax_labels(strings: Any) -> Int[Array, "batch 2"]:
    """The minimum and the maximum of each row."""
    strings = as_strings(strings)
    return jnp.stack([strings.min(1), strings.max(1)], 1)
