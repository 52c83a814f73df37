"""Parts for the `positions` slot. A token's position is its index, whatever the key mask says."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab import _checks
from attnlab.model.start import random_table

if TYPE_CHECKING:
    from attnlab.model.config import Config


@dataclasses.dataclass(frozen=True)
class Learned:
    """A table with one vector for each position, added to the stream."""

    def build(self, config: "Config", rngs: nnx.Rngs) -> nnx.Module:
        return _Table(random_table((config.length, config.width), config, rngs))


@dataclasses.dataclass(frozen=True)
class Digits:
    """The sum of one vector for each digit of the index in `base`: a million positions in 128 rows.

    The weight is (digits, base, width), lowest digit first. It can hold anything that is a sum over
    digits, such as the index itself or its binary code.
    """

    base: int = 32

    def __post_init__(self) -> None:
        _checks.settle(self, base=_checks.whole("base", self.base, 2))

    def count(self, length: int) -> int:
        """How many digits `length` positions need."""
        digits = 1
        while self.base**digits < length:
            digits += 1
        return digits

    def build(self, config: "Config", rngs: nnx.Rngs) -> nnx.Module:
        digits = self.count(config.length)
        table = random_table((digits, self.base, config.width), config, rngs)
        return _DigitTables(table / digits**0.5, config.length)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns coordinates i and i + dim/2 of queries and keys by `index * base ** (-2i/dim)` radians."""

    base: float = 10_000.0

    def __post_init__(self) -> None:
        _checks.settle(self, base=_checks.positive("base", self.base))

    def build(self, config: "Config", rngs: nnx.Rngs) -> nnx.Module:
        if config.qk_dim % 2:
            raise ValueError(f"Rotary turns pairs of coordinates: head_dim must be even, not {config.qk_dim}")
        return _Rotation(self.base)


@dataclasses.dataclass(frozen=True)
class Shares:
    """A linear map of four features of position i of n, counted from 1: i/n, 1/n, [i is even] and [i = 1]/n.

    n is the input's length with its padding, so appending a token moves every position.
    """

    FEATURES: ClassVar[int] = 4

    def build(self, config: "Config", rngs: nnx.Rngs) -> nnx.Module:
        return _Shares(random_table((self.FEATURES, config.width), config, rngs), config.length)


@dataclasses.dataclass(frozen=True)
class Offset:
    """Adds one vector at every position, with `rotary` if given. A program keeps its target's biases here."""

    rotary: Rotary | None = None

    def build(self, config: "Config", rngs: nnx.Rngs) -> nnx.Module:
        offset = jnp.zeros(config.width, config.weight_dtype)
        return _Offset(offset, self.rotary.build(config, rngs) if self.rotary else None)


class _Offset(nnx.Module):
    def __init__(self, offset: Array, rotation: Any) -> None:
        self.offset, self.rotation = nnx.Param(offset), rotation

    def embed(self, index: Int[Array, " length"]) -> Float[Array, "1 width"]:
        return self.offset[...][None]

    def rotate(self, x: Array, index: Int[Array, " length"]) -> Array:
        return x if self.rotation is None else self.rotation.rotate(x, index)


class _Table(nnx.Module):
    def __init__(self, table: Array) -> None:
        self.table = nnx.Param(table)
        self.limit = len(table)

    def embed(self, index: Int[Array, " length"]) -> Float[Array, "length width"]:
        return self.table[...][index]


class _DigitTables(nnx.Module):
    def __init__(self, table: Array, limit: int) -> None:
        self.table = nnx.Param(table)
        self.limit = limit

    def embed(self, index: Int[Array, " length"]) -> Float[Array, "length width"]:
        base = self.table.shape[1]
        first, *rest = (rows[index // base**place % base] for place, rows in enumerate(self.table[...]))
        return sum(rest, first)


class _Shares(nnx.Module):
    def __init__(self, table: Array, limit: int) -> None:
        self.table = nnx.Param(table)
        self.limit = limit

    def embed(self, index: Int[Array, " length"]) -> Float[Array, "length width"]:
        times_n = jnp.stack([index + 1, jnp.ones_like(index), index % 2 * len(index), index == 0], 1)
        return times_n.astype(self.table.dtype) / len(index) @ self.table[...]


class _Rotation(nnx.Module):
    def __init__(self, base: float) -> None:
        self.base = base

    def rotate(
        self, x: Float[Array, "batch length heads dim"], index: Int[Array, " length"]
    ) -> Float[Array, "batch length heads dim"]:
        half, dtype = x.shape[3] // 2, jnp.promote_types(x.dtype, jnp.float32)
        # In float32, index * frequency is off by 0.06 radians at a million. So count turns in 32-bit fixed
        # point, where whole turns drop out exactly, and leave only the remainder to floats.
        remainder, fixed = np.modf(self.base ** (-np.arange(half) / half) / (2 * np.pi) % 1 * 2**32)
        index = index[:, None, None]
        turns = (index.astype(jnp.uint32) * fixed.astype(np.uint32)).astype(dtype)
        angle = (turns + index.astype(dtype) * remainder.astype(dtype)) * (2 * np.pi / 2**32)
        cos, sin, a, b = jnp.cos(angle), jnp.sin(angle), x[..., :half], x[..., half:]
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)
