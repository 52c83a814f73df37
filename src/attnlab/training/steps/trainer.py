"""The compiled part of training. One call takes many steps, and samples their batches on the device."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from attnlab._util.errors import InputError
from attnlab.attention import cudnn
from attnlab.model import Transformer
from attnlab.tasks import Batch
from attnlab.training import job_size, losses, optimizers
from attnlab.training.distillation import Rollout
from attnlab.training.optimizers import Weights
from attnlab.training.request import Request
from attnlab.training.steps.objective import Kernels, Objective, depends_on_split
from attnlab.training.steps.placement import AXIS, Placement, choose_devices

# On a CPU, microbatches are halved until their residual stream has at most this many numbers and fits in the cache.
CPU_MICROBATCH_NUMBERS = 2**17
# Determinism turns XLA's autotuning off. Its untuned Triton products fail to compile for some shapes, unlike cuBLAS.
DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}


class State(NamedTuple):
    """These arrays change during training. Random keys derive from the seed and the step, so they need no state."""

    weights: Weights  # the trainable ones, in float32 or wider
    optimizer: PyTree
    loss_sum: Array  # over the steps since the last record


class Constants(NamedTuple):
    """These arrays stay the same throughout a run. They are arguments of the step, so they are not compiled in."""

    frozen_weights: Weights
    seed: Array
    training_set: Batch | None


class Trainer:
    """A trainer compiles and runs the steps of a request.

    Every array of a `State` or of `Constants` has a leading axis with one entry for each model.

    Args:
        request: What to train.
        devices: The devices to compile for, in place of those that the settings choose.
    """

    def __init__(self, request: Request, devices: Sequence[jax.Device] | None = None) -> None:
        settings, template = request.settings, request.models[0]
        self.request = request
        self.trainable = optimizers.trainable_names(template, settings.trainable)
        self.batch_size = min(settings.batch_size, settings.examples or settings.batch_size)
        self._loss_dtype = jnp.promote_types(template.dtype, jnp.float32)
        self._placement = Placement(devices or choose_devices(settings), settings.shard_weights)
        self.microbatches = self._count_microbatches()

        replicated = self._placement.sharding()
        state_shardings = constant_shardings = replicated
        if settings.shard_weights:
            state_shardings, constant_shardings = jax.tree.map(lambda x: x.sharding, self.abstract_start())
        self._start = self.jit(jax.vmap(self._start_one), (state_shardings, constant_shardings))
        self.advance = self.jit(self._advance, (state_shardings, replicated), donate_argnums=(0,), static_argnums=(4,))

    def jit(self, function: Callable[..., PyTree], shardings: PyTree = None, **arguments: Any) -> jax.stages.Wrapped:
        """Compile a function for the run's devices. By default its results are replicated on all of them."""
        options = DETERMINISTIC if self.request.settings.deterministic else None
        shardings = self._placement.sharding() if shardings is None else shardings
        return jax.jit(function, out_shardings=shardings, compiler_options=options, **arguments)

    def kernels_at(self, step: int) -> Kernels:
        """Return the layers in which the hash schedule has another kernel at this step, with those kernels."""
        caps = self.request.settings.hash_caps()
        cap = caps[max(first for first in caps if first <= step)]
        own = self.request.models[0].config.anna_layers().items()
        return tuple((layer, dataclasses.replace(kernel, hashes=cap)) for layer, kernel in own if kernel.hashes > cap)

    def master_weights(self, weights: Weights) -> Weights:
        """Return the trainable weights in float32 or wider. In bfloat16, small updates would be rounded away."""
        return {
            name: weights[name].astype(jnp.promote_types(weights[name].dtype, jnp.float32)) for name in self.trainable
        }

    def require_memory(self) -> None:
        """Refuse a run whose step is too large, before any of its arrays is allocated."""
        job_size.require_call_fits(
            "each training step",
            self.advance,
            *self.abstract_start(),
            np.int32(0),
            np.int32(1),
            self.kernels_at(self.request.settings.steps - 1),
        )

    def start(self) -> tuple[State, Constants]:
        """Return the arrays of step 0. They are copies, so donating them leaves the starting models intact."""
        weights, seeds, data = self._stacked_inputs(np.stack)
        return self._start(jax.device_put(weights, self._placement.of_weights(weights)), seeds, data)

    def abstract_start(self) -> tuple[State, Constants]:
        """Return the shapes, dtypes and shardings of what `start` returns."""
        inputs = self._stacked_inputs(lambda each: jax.ShapeDtypeStruct((len(each), *each[0].shape), each[0].dtype))
        state, constants = shapes = jax.eval_shape(jax.vmap(self._start_one), *inputs)
        of_weights, replicated = self._placement.of_weights, self._placement.sharding()
        shardings = of_weights(state), Constants(of_weights(constants.frozen_weights), replicated, replicated)  # type: ignore[arg-type]
        return jax.tree.map(
            lambda x, sharding: x.update(sharding=sharding), shapes, jax.tree.broadcast(shardings, shapes)
        )

    def models(self, state: State) -> list[Transformer]:
        """Return the models that a state stands for. They hold copies, which outlive the state's donation."""
        optimizer_state = state.optimizer if optimizers.has_separate_result(state.optimizer) else ()
        arrays = jax.tree.map(self._placement.copy_of, (optimizer_state, state.weights))
        return [
            model.with_weights(optimizers.result_weights(*jax.tree.map(operator.itemgetter(index), arrays)))
            for index, model in enumerate(self.request.models)
        ]

    def training_sets(self, constants: Constants) -> list[Batch] | None:
        """Return each model's training set, or None if the data is endless."""
        count = len(self.request.models)
        if self.request.data is not None:
            return [self.request.data] * count
        if constants.training_set is None:
            return None
        stacked = jax.tree.map(np.asarray, constants.training_set)
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(count)]

    def reset_loss_sum(self, state: State) -> State:
        zeros = np.zeros(state.loss_sum.shape, state.loss_sum.dtype)
        return state._replace(loss_sum=jax.device_put(zeros, self._placement.sharding()))

    def loss_and_gradient(self, weights: Weights, constants: Constants, step: ArrayLike) -> tuple[Array, Weights]:
        """Return one model's mean loss on the batch of a step, and its gradient, without the setting `bfloat16`."""
        objective = Objective(self.request, constants.frozen_weights, constants.seed, step)
        return self._accumulate(objective, weights, self._sample_batch(constants, step))

    def _stacked_inputs(self, stack: Callable[[Sequence[Any]], object]) -> tuple[Weights, np.ndarray, Batch | None]:
        request, count = self.request, len(self.request.models)
        weights = jax.tree.map(lambda *arrays: stack(arrays), *(model.weights() for model in request.models))
        seeds = request.settings.seed + np.arange(count, dtype=np.uint32)
        return weights, seeds, jax.tree.map(lambda x: stack([np.asarray(x)] * count), request.data)

    def _count_microbatches(self) -> int:
        count = requested = self.request.settings.accumulate
        if self.batch_size % count:
            raise InputError(
                f"a batch of {self.batch_size} does not split into {count} microbatches: change it, or accumulate"
            )
        devices = self._placement.devices
        if devices[0].platform == "cpu":
            example_numbers = self.request.task.length * self.request.models[0].config.width
            size = self.batch_size // count
            while size % (2 * len(devices)) == 0 and size // len(devices) * example_numbers > CPU_MICROBATCH_NUMBERS:
                size, count = size // 2, count * 2
        if count > 1 and self.request.has_custom_objective and depends_on_split(self.request, self.batch_size // count):
            if requested > 1:
                warnings.warn(
                    f"accumulate={requested} is ignored, because it would change the update: the loss or the model "
                    "draws random numbers for each example, or uses a statistic of the batch. To save memory anyway, "
                    "lower batch_size and wrap the optimizer in optax.MultiSteps.",
                    stacklevel=4,  # the caller of `train`
                )
            return 1
        return count

    def _start_one(self, weights: Weights, seed: Array, data: Batch | None) -> tuple[State, Constants]:
        request, trained = self.request, self.master_weights(weights)
        frozen = {name: x for name, x in weights.items() if name not in trained}
        if data is None and request.settings.examples:
            data = request.task.sample(losses.stream(seed, losses.TRAINING_SET), request.settings.examples)
        optimizer_state = request.optimizer.init(trained)
        optimizers.require_supported(optimizer_state, trained)
        return State(trained, optimizer_state, jnp.zeros((), self._loss_dtype)), Constants(frozen, seed, data)

    def _advance(
        self, state: State, constants: Constants, start: Array, stop: Array, kernels: Kernels = ()
    ) -> tuple[State, Array]:
        """Take the steps from `start` up to `stop`. Return the new state, and whether each model is still finite."""

        def advance_one(state: State, constants: Constants) -> tuple[State, Array]:
            # The bounds are not compiled in, so the result does not depend on where the run pauses.
            state = jax.lax.fori_loop(start, stop, functools.partial(self._step, constants, kernels), state)
            finite = [jnp.isfinite(x).all() for x in (state.loss_sum, *state.weights.values())]
            return state, jnp.stack(finite).all()

        if len(constants.seed) > 1:
            return jax.vmap(advance_one)(state, constants)
        unbatched = jax.tree.map(lambda x: x[0], (state, constants))
        return jax.tree.map(lambda x: x[None], advance_one(*unbatched))

    def _step(self, constants: Constants, kernels: Kernels, step: Array, state: State) -> State:
        request, batch = self.request, self._sample_batch(constants, step)
        objective = Objective(
            request, constants.frozen_weights, constants.seed, step, request.settings.bfloat16, kernels
        )

        def loss(weights: Weights) -> Array:
            return self._mean(objective.summed_loss(weights, batch, objective.roll_out(weights, batch)), batch)

        # With deterministic operations, XLA crashes on a program that has two equal calls of cuDNN's gradient.
        with cudnn.allowed(not request.settings.deterministic):
            value, gradient = self._accumulate(objective, state.weights, batch)
            updates, optimizer_state = optimizers.compute_updates(
                request.optimizer, state.optimizer, state.weights, loss, value, gradient
            )
        return State(optax.apply_updates(state.weights, updates), optimizer_state, state.loss_sum + value)

    def _sample_batch(self, constants: Constants, step: ArrayLike) -> Batch:
        """Return one model's batch at a step. A larger training set is sampled with replacement."""
        rng = jax.random.fold_in(losses.stream(constants.seed, losses.DATA), step)
        batch = constants.training_set
        if batch is None:
            batch = self.request.task.sample(rng, self.batch_size)
        if len(batch.tokens) > self.batch_size:
            rows = jax.random.randint(rng, (self.batch_size,), 0, len(batch.tokens), jnp.int32)
            batch = jax.tree.map(lambda x: x[rows], batch)
        # Every device draws the whole batch, so that no task's sampler makes the devices talk to each other.
        return self._placement.constrain(dataclasses.replace(batch, groups=None))

    def _accumulate(self, objective: Objective, weights: Weights, batch: Batch) -> tuple[Array, Weights]:
        """Return the mean loss of a batch and its gradient, as sums over the microbatches."""

        def loss(weights: Weights, microbatch: Batch, rollout: Rollout | None) -> Array:
            return self._mean(objective.summed_loss(weights, microbatch, rollout), batch)

        def add(total: PyTree, examples: tuple[Batch, Rollout | None]) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(weights, *examples)), None

        count = self.microbatches
        rollout = objective.roll_out(weights, self._placement.constrain(batch, AXIS))
        split = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (batch, rollout))
        zeros = jnp.zeros((), self._loss_dtype), jax.tree.map(jnp.zeros_like, weights)
        total, _ = jax.lax.scan(add, zeros, self._placement.constrain(split, None, AXIS), unroll=count == 1)
        return total

    def _mean(self, summed_loss: Array, batch: Batch) -> Array:
        """Divide a summed loss by the number of scored positions in the whole batch."""
        scored_positions = jnp.maximum(jnp.count_nonzero(batch.mask), 1)
        return summed_loss.astype(self._loss_dtype) / scored_positions.astype(self._loss_dtype)
