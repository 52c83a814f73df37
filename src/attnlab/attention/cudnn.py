"""Softmax attention through cuDNN's flash attention, for the inputs on which it agrees with the definition.

cuDNN takes only 16-bit floats. Like the definition, it computes scores and sums in float32, so the two differ by about
the rounding of the output. It gives the output and the gradient. Forward mode and higher derivatives, which it lacks,
use the definition.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import PyTree

from attnlab.attention.arrays import MAX_PAIRS_AT_ONCE, Keys, Outputs, Queries, Values, sees_marked_key
from attnlab.attention.linear_map import apply_linear

Inputs = tuple[Queries, Keys, Values]
Attention = Callable[[Queries, Keys, Values], Outputs]

# These are cuDNN's limits.
MIN_COMPUTE_CAPABILITY = 8.0
DIMS = range(8, 129, 8)

# Inside `with allowed(False)`, the definition is used. JAX's caches are keyed on this context.
allowed = jax.make_user_context(True)


class Options(NamedTuple):
    scale: float
    causal: bool
    window: int | None = None


def is_suitable(options: Options, q: Queries, k: Keys, v: Values) -> bool:
    """Return whether cuDNN can take these inputs, and they are long enough for it to matter."""
    return (
        allowed.value
        and q.dtype == k.dtype == v.dtype
        and q.dtype in (jnp.bfloat16, jnp.float16)
        and q.shape[1] * k.shape[1] > MAX_PAIRS_AT_ONCE
        and q.shape[3] == v.shape[3] in DIMS
        and (options.causal or options.window is None)
        and not jax.sharding.get_abstract_mesh().manual_axes  # JAX's binding fails the type checks of `shard_map`.
        and _has_recent_nvidia_gpu()
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def softmax_attention(definition: Attention, options: Options, q: Queries, k: Keys, v: Values) -> Outputs:
    """Compute `definition(q, k, v)`, which must be softmax attention with these options."""
    return _by_platform(lambda attend, *inputs: attend(*inputs), definition, options, q, k, v)


@softmax_attention.defjvp
def _softmax_attention_jvp(
    definition: Attention, options: Options, inputs: Inputs, tangents: Inputs
) -> tuple[Outputs, Outputs]:
    out = softmax_attention(definition, options, *inputs)
    gradient = functools.partial(_gradient, definition, options)
    return out, apply_linear(lambda *pair: jax.jvp(definition, *pair)[1], gradient, inputs, tangents, like=out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gradient(definition: Attention, options: Options, inputs: Inputs, cotangent: Outputs) -> Inputs:
    return _by_platform(_pull_back, definition, options, inputs, cotangent)


@_gradient.defjvp
def _gradient_jvp(definition: Attention, options: Options, primals: tuple, tangents: tuple) -> tuple[Inputs, Inputs]:
    return jax.jvp(functools.partial(_pull_back, definition), primals, tangents)


def _pull_back(attend: Attention, inputs: Inputs, cotangent: Outputs) -> Inputs:
    return jax.vjp(attend, *inputs)[1](cotangent)


def _by_platform(use: Callable[..., PyTree], definition: Attention, options: Options, *arguments: PyTree) -> PyTree:
    """Return `use(attention, *arguments)`, where the attention is cuDNN's on a GPU and the definition elsewhere."""
    # cuDNN's own rule for vmap needs all inputs to be mapped.
    fused = sequential_vmap(functools.partial(use, functools.partial(fused_attention, options)))
    return jax.lax.platform_dependent(*arguments, cuda=fused, default=functools.partial(use, definition))


def fused_attention(options: Options, q: Queries, k: Keys, v: Values) -> Outputs:
    """Call cuDNN on the finite vectors, and give NaN to the queries that can see any other.

    cuDNN multiplies a later value by a weight of zero, so a NaN there would otherwise reach earlier outputs.
    """
    scale, causal, window = options
    is_finite = [jnp.isfinite(x).all(-1, keepdims=True) for x in (q, k, v)]
    cleaned = [jnp.where(finite, x, 0) for finite, x in zip(is_finite, (q, k, v), strict=True)]
    reach = None if window is None else (window - 1, 0)
    out = jax.nn.dot_product_attention(
        *cleaned, scale=scale, is_causal=causal, local_window_size=reach, implementation="cudnn"
    )
    finite_q, finite_k, finite_v = is_finite
    if window is None:
        sees_nonfinite = sees_marked_key(~(finite_k & finite_v), causal)
    else:
        index = jnp.arange(k.shape[1])[:, None, None]
        sees_nonfinite = jax.lax.cummax(jnp.where(finite_k & finite_v, -window, index), 1) > index - window
    return jnp.where(~finite_q | sees_nonfinite, jnp.nan, out)


def _has_recent_nvidia_gpu() -> bool:
    device = jax.local_devices()[0]
    is_nvidia = "cuda" in device.client.platform_version.lower()
    return is_nvidia and float(device.compute_capability) >= MIN_COMPUTE_CAPABILITY
