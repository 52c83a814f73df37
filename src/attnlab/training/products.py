"""A matrix product whose weight gradient is quick on a CPU.

JAX's own rule transposes the incoming gradient, and XLA then recomputes the whole residual sum with strided
reads for each layer. Transposing the input instead saves a fifth of a step. Only training uses it, since a
custom rule gives up forward-mode derivatives.
"""

import functools
import math
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from attnlab.model import Transformer


def prepare(model: Transformer, compute_dtype: Any) -> Transformer:
    """Set up a private copy of a model for a training step."""
    for layer in model.layers:
        for linear in vars(layer).values():
            if isinstance(linear, nnx.LinearGeneral):
                linear.dot_general = _dot_general
                linear.dtype = compute_dtype or linear.dtype
    return model


def _dot_general(x: Array, kernel: Array, dimensions: Any, **_: Any) -> Array:
    """The layers contract the last axes of x with the first of the kernel."""
    axes = len(dimensions[0][0])
    size = math.prod(kernel.shape[:axes])
    # The backward pass is traced outside the model's precision context, so the setting is carried along.
    out = _product(x.reshape(-1, size), kernel.reshape(size, -1), jax.config.values["jax_default_matmul_precision"])
    return out.reshape(x.shape[:-axes] + kernel.shape[axes:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: Array, kernel: Array, precision: Any) -> Array:
    return jax.lax.dot(x, kernel, precision=precision)


def _forward(x: Array, kernel: Array, precision: Any) -> tuple[Array, tuple[Array, Array]]:
    return _product(x, kernel, precision), (x, kernel)


def _backward(precision: Any, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return jax.lax.dot(gradient, kernel.T, precision=precision), jax.lax.dot(x.T, gradient, precision=precision)


_product.defvjp(_forward, _backward)
