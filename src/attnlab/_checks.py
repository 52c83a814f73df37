"""Refusals that several packages share. Each is a ValueError that names the cause and the mend."""

import difflib
import math
import numbers
import os
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

MEMORY_VARIABLE = "ATTNLAB_MAX_GIB"
DEFAULT_GIB = 4.0


def whole(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """Return `value` as a plain int, if it is a whole number in the range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least or (most is not None and int(value) > most):
        span = f"at least {least}" if most is None else f"between {least} and {most}"
        raise ValueError(f"{name} must be {span}, not {value}")
    return int(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a plain float, if it is finite and above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def known(what: str, name: Any, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, with the nearest as a suggestion."""
    if name not in choices:
        near = difflib.get_close_matches(str(name), choices, n=1)
        mend = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(list(choices)[:30]) or 'none'}"
        raise ValueError(f"there is no {what} {name!r}: {mend}")


def broadcasts(name: str, shape: tuple[int, ...], target: tuple[int, ...], axes: str) -> None:
    if len(shape) > len(target) or any(a not in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False)):
        raise ValueError(f"{name} of shape {shape} does not broadcast to {axes} = {target}")


def hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def precise_enough(what: str, needed: int, dtype: Any, mend: str) -> None:
    """Refuse a dtype with fewer than `needed` significant bits."""
    if needed > (has := jnp.finfo(dtype).nmant + 1):
        raise ValueError(f"{what} needs {needed} bits of precision and {dtype} has {has}: {mend}")


def settle(instance: Any, **fields: Any) -> None:
    """Store checked values in a frozen dataclass, from its `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


def fits_in_memory(what: str, size: int, instead: str) -> None:
    """Refuse `what`, of `size` bytes, if it is over the limit. `instead` says what else the user can do."""
    text = os.environ.get(MEMORY_VARIABLE, DEFAULT_GIB)
    try:
        limit = positive(MEMORY_VARIABLE, float(text))
    except ValueError:
        raise ValueError(f"{MEMORY_VARIABLE} must be a number of GiB above zero, not {text!r}") from None
    if size > limit * 2**30:
        gib = f"{size / 2**30:.3g}" if size < 10**300 else "more than 1e290"
        raise ValueError(
            f"{what} would take {gib} GiB, over the limit of {limit:g} GiB: "
            f"{instead}, or raise the limit with the environment variable {MEMORY_VARIABLE}"
        )
