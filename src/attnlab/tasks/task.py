"""What a task is."""

import dataclasses
import numbers
from typing import Any, Protocol, runtime_checkable

import jax
from jaxtyping import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Examples of a task.

    Attributes:
        tokens: The model's input: (batch, length) integers, or (batch, length, vocab) floats.
        targets: The right output at each position.
        mask: (batch, length), True at the positions that are scored.
        key_mask: (batch, length), False at padding, if there is any.
        groups: (batch,) integers by which errors are reported, such as the number of hops.
    """

    tokens: Array
    targets: Array
    mask: Array
    key_mask: Array | None = None
    groups: Array | None = None


@runtime_checkable
class Task(Protocol):
    """A frozen dataclass with the sizes that a model for it needs, and a `sample` that works under jit."""

    @property
    def vocab(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    @property
    def length(self) -> int: ...

    def sample(self, rng: Array, size: int) -> Batch:
        """`size` examples, drawn on the device."""
        ...


def require_size(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**31:
        raise ValueError(f"{name} must be a whole number from {least} to 2**31 - 1, not {value!r}")
