"""The one model class and its one forward pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from attnlab import _checks
from attnlab.attention.kernel import Kernel, as_key
from attnlab.model import inputs, named
from attnlab.model.config import Config, Part
from attnlab.model.layer import Layer, layer_norm, linear
from attnlab.model.start import random_table
from attnlab.model.trace import Directions, Trace


class Transformer(nnx.Module):
    """Embedding, layers, read-out. Trained and hand-built models alike are instances of this class.

    `directions` names ranges of the stream, for `Trace.read`.

    >>> model = Transformer(Config(vocab=4, outputs=5, length=16, width=8, layers=1, heads=2), rngs=nnx.Rngs(0))
    >>> model([[0, 1, 3]]).shape
    (1, 3, 5)
    """

    def __init__(self, config: Config, *, rngs: nnx.Rngs, directions: Mapping[str, slice] | None = None) -> None:
        inputs.require_x64(config.dtype, config.compute_dtype)
        _checks.fits_in_memory("this model's layers", _layer_bytes(config), "make it smaller")
        self.config = config
        self.directions = nnx.static(Directions(directions or {}, config.width))
        self.embedding = nnx.Param(random_table((config.vocab, config.width), config, rngs))
        self.positions: Any = config.positions.build(config, rngs) if config.positions is not None else None
        if self.positions is not None and not any(hasattr(self.positions, m) for m in ("embed", "rotate")):
            raise ValueError(f"the module of {config.positions} needs embed(index) or rotate(x, index)")
        self.layers = nnx.List([Layer(config, number, rngs) for number in range(config.layers)])
        self.final_norm = layer_norm(config, rngs)
        self.readout: Any = (
            linear(config.width, config.outputs, dataclasses.replace(config, compute_dtype=None), rngs)
            if config.readout is None
            else config.readout.build(config, rngs)
        )

    @classmethod
    def from_weights(
        cls,
        config: Config,
        weights: Mapping[str, ArrayLike],
        *,
        directions: Mapping[str, slice] | None = None,
        dtype: Any = None,
    ) -> Self:
        """A model with all its weights given, under the names of `weights()`.

        `dtype` stands in for JAX's default where the config has none.
        """
        typed = dataclasses.replace(config, dtype=dtype) if config.dtype is None else config
        empty = nnx.eval_shape(lambda: cls(typed, rngs=nnx.Rngs(0), directions=directions))
        if missing := sorted(empty.weights().keys() - weights.keys()):
            raise ValueError(f"this config needs weights that were not given: {', '.join(missing[:5])}")
        empty.config = config
        return empty.with_weights(weights)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the weights, the stream and the logits."""
        return self.embedding.dtype

    def __call__(
        self, tokens: Any, key_mask: ArrayLike | None = None, rng: Array | None = None
    ) -> Float[Array, "batch length outputs"]:
        """The logits for (batch, length) integers or (batch, length, vocab) floats.

        `key_mask` is (batch, length), False at padding, which may then hold anything. `rng` replaces the
        kernels' seeds. A token outside the vocabulary is refused; under `jit` the logits that can see it
        are NaN.
        """
        return _forward(self, *inputs.for_model(self, tokens, key_mask), as_key(rng), keep=False, maps=False)

    def trace(
        self, tokens: Any, key_mask: ArrayLike | None = None, rng: Array | None = None, *, maps: bool = True
    ) -> Trace:
        """Run the model and keep each layer's stream and, with `maps`, its dense attention weights."""
        tokens, key_mask = inputs.for_model(self, tokens, key_mask)
        (batch, length), config = tokens.shape[:2], self.config
        per_token = config.width + maps * config.heads * length
        size = config.layers * batch * length * per_token * max(self.dtype.itemsize, 4)
        _checks.fits_in_memory("this trace", size, "pass maps=False" if maps else "use a shorter input")
        return _forward(self, tokens, key_mask, as_key(rng), keep=True, maps=maps)

    def weights(self) -> dict[str, Array]:
        """Every weight by name, such as "layers.0.query.kernel"."""
        return named.arrays(self)

    def with_weights(self, weights: Mapping[str, ArrayLike]) -> Self:
        """A new model with these weights replaced, converted to the model's dtype."""
        inputs.require_x64(self.dtype)
        return named.replaced(self, weights)

    def with_attention(
        self, attention: Kernel | Part | Sequence[Kernel | Part], *, rngs: nnx.Rngs | None = None
    ) -> Self:
        """A new model on the same weights with another kernel, or one for each layer.

        `rngs` starts the weights of a new kernel that has some; by default it is `nnx.Rngs(0)`.
        """
        model = self.with_weights({})
        model.config = dataclasses.replace(self.config, attention=attention)
        config, rngs = dataclasses.replace(model.config, dtype=self.dtype), rngs or nnx.Rngs(0)
        for number, layer in enumerate(model.layers):
            if config.at_layer("attention", number) != self.config.at_layer("attention", number):
                layer.set_kernel(config, number, rngs)
        return model

    def with_layers(self, layers: int) -> Self:
        """A new model on the same weights that reads out after the first `layers` layers."""
        layers = _checks.whole("layers", layers, 0, self.config.layers)
        slots = {slot: getattr(self.config, slot) for slot in ("attention", "tokenwise")}
        cut: dict[str, Any] = {slot: each[:layers] for slot, each in slots.items() if isinstance(each, tuple)}
        model = self.with_weights({})
        model.config = dataclasses.replace(self.config, layers=layers, **cut)
        model.layers = nnx.List(list(model.layers)[:layers])
        return model


@functools.partial(jax.jit, static_argnames=("keep", "maps"))
def _forward(
    model: Transformer, tokens: Array, key_mask: Array | None, rng: Array | None, keep: bool, maps: bool
) -> Any:
    """The logits, or with `keep` the whole trace."""
    config = model.config

    def step(x: Array, numbered: tuple[Any, Layer]) -> tuple[Array, tuple[Array | None, Array | None]]:
        number, layer = numbered
        x, weights = layer(x, number, model.positions, key_mask, rng, maps)
        return x, (x if keep else None, weights)

    # As a context, the precision reaches users' kernels and parts too.
    with jax.default_matmul_precision(config.precision) if config.precision else contextlib.nullcontext():
        bad = inputs.unusable(tokens, config.vocab)
        if tokens.ndim == 2:
            embedded = model.embedding[...][jnp.where(bad, 0, tokens)]
        else:
            embedded = jnp.where(bad[..., None], 0, tokens).astype(model.dtype) @ model.embedding[...]
        if hasattr(model.positions, "embed"):
            embedded += model.positions.embed(jnp.arange(tokens.shape[1])).astype(model.dtype)
        x, kept = _through_layers(step, embedded, list(model.layers))
        logits = model.readout(x if model.final_norm is None else model.final_norm(x))

    spoiled = inputs.spoiled(bad, key_mask, config.causal)[..., None]
    if not keep:
        return jnp.where(spoiled, jnp.nan, logits)
    embedded, logits, *streams = (jnp.where(spoiled, jnp.nan, x) for x in (embedded, logits, *(x for x, _ in kept)))
    weights = tuple(jnp.where(spoiled[:, None], jnp.nan, w) for _, w in kept if maps)
    return Trace(embedded, tuple(streams), weights, logits, model.directions)


def _through_layers(step: Any, x: Array, layers: list[Layer]) -> tuple[Array, list[Any]]:
    """Apply `step` for each layer. Many layers of one shape become a scan, which compiles only one.

    The scan copies their weights, so it is for small layers, and for those with a part, which can be slow to compile.
    """
    shapes = [jax.tree.flatten(jax.tree.map(jax.typeof, layer)) for layer in layers]
    small = sum(leaf.size for leaf in jax.tree.leaves(layers)) < 2**19
    if len(layers) > 4 and (small or layers[0].tokenwise is not None) and all(shape == shapes[0] for shape in shapes):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        x, kept = jax.lax.scan(step, x, (jnp.arange(len(layers)), stacked))
        return x, [jax.tree.map(lambda each, at=number: each[at], kept) for number in range(len(layers))]
    kept = []
    for numbered in enumerate(layers):
        x, extra = step(x, numbered)
        kept.append(extra)
    return x, kept


def _layer_bytes(config: Config) -> int:
    per_layer = 2 * config.width * (config.heads * (config.qk_dim + config.v_dim) + config.hidden)
    return (config.layers * per_layer + config.width * config.outputs) * config.weight_dtype.itemsize
