"""The training state, and the compiled steps of gradient descent."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from jaxtyping import Float, Int

from deeppose.config import StageConfig
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.microbatching import (
    attach_pixels,
    choose_microbatch_size,
    detach_pixels,
    map_microbatches,
    split_into_microbatches,
)
from deeppose.networks.augmentations import apply_plugin_augmentations
from deeppose.networks.layers import set_matmul_precision
from deeppose.networks.network import Network
from deeppose.runtime.compilation import SCHEDULE_KEYS, reset_settings
from deeppose.runtime.devices import Devices
from deeppose.training.batch import LossFunction, TrainingBatch, crop_training_images
from deeppose.training.optimisers import compute_learning_rates, make_optimiser

DECAYED_SUFFIXES = ".kernel", ".down", ".up"  # the paths of kernels and LoRA matrices
BACKBONE_PREFIX = "backbone."
HOST_KEYS = "sigma", "warm_start"  # only sampling and initialisation read them

# Keyed by dotted path. JAX would sort the keys of a plain dict, and so lose the module's order.
NamedArrays = OrderedDict[str, jax.Array]

NetworkT = TypeVar("NetworkT", bound=Network)


class Weights(struct.PyTreeNode):
    """The variables of a network that training changes."""

    params: NamedArrays
    batch_stats: NamedArrays


class TrainState(struct.PyTreeNode):
    """Everything that a step changes. The field names are part of the checkpoint format."""

    weights: Weights
    optimiser_state: optax.OptState
    ema_weights: Weights | None = None  # the exponential moving average, if `ema_decay` is set

    def take_snapshot(self) -> "TrainState | None":
        """Return a copy on one device, which later steps do not donate.

        Return None if any value is not finite, or if a later step has already consumed this state.
        """
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self)):
            return None
        snapshot = _copy_arrays(jax.tree.map(lambda leaf: leaf.addressable_data(0), self))
        # NumPy reads a CPU's buffers in place, whereas XLA takes seconds to compile the check.
        is_cpu = jax.default_backend() == "cpu"
        is_finite = _are_finite(snapshot, np) if is_cpu else jax.jit(_are_finite)(snapshot)
        return snapshot if is_finite else None


class _StepArguments(NamedTuple):
    """What differs between steps apart from the batch. A block has one row for each step."""

    step: Int[Any, "*steps"]  # from 1; 0 pads a block
    learning_rate: Float[Any, "*steps"]


_Constants = tuple[NamedArrays, jax.Array]  # the frozen variables, and the random key's data
_Inputs = tuple[ImagePyramids | jax.Array, TrainingBatch]  # images or their features, and the batch


class Trainer(Generic[NetworkT]):
    """Holds a network's `state` and updates it.

    With `reuse_traces`, trainers that differ only in their weights and schedules share compiled
    functions. Code that may be redefined while the process runs, as a plug-in may, rules that out.
    """

    def __init__(
        self,
        network: NetworkT,
        devices: Devices,
        key: jax.Array,
        compute_losses: LossFunction,
        reuse_traces: bool = False,
    ) -> None:
        self._config, self.learns_scales = network.config, network.learns_scales
        self._layout, weights, frozen = _NetworkLayout.split_network(network)
        self._constants = devices.replicate_arrays((frozen, jax.random.key_data(key)))
        # A built-in network reads only whether sigma is one number, so stages can share a step.
        shares_stages = reuse_traces and not self._config.refinement.has_joint_sigmas
        network = reset_settings(network, SCHEDULE_KEYS + HOST_KEYS * shares_stages)
        layout, _, _ = _NetworkLayout.split_network(network)
        make_functions = _get_shared_functions if reuse_traces else _StepFunctions
        self._functions = make_functions(layout, network.config, devices, compute_losses)
        self.state: TrainState = self._functions.create_state(weights)

    def extract_features(self, images: ImagePyramids, batch: TrainingBatch[Any]) -> jax.Array:
        """Crop and augment `images`, and apply the network's frozen layers."""
        variables = self.state.weights, self._constants[0]
        return self._functions.extract_features(variables, (images, batch))

    def run_step(
        self, inputs: ImagePyramids | jax.Array, batch: TrainingBatch[Any], step: int
    ) -> Float[jax.Array, ""]:
        """Dispatch update number `step` (from 1) asynchronously, and return its mean loss.

        `inputs` is the batch's images, or the result of `extract_features` for them.
        """
        shared_inputs = self._constants, self._make_arguments(np.array(step))
        self.state, loss = self._functions.run_step(self.state, shared_inputs, (inputs, batch))
        return loss

    def run_block(
        self, images: ImagePyramids, batch: TrainingBatch[Any], steps: range, padded_length: int
    ) -> Float[jax.Array, " padded_length"]:
        """Dispatch the updates numbered `steps` in one call, and return their losses, then padding.

        Axis 0 of `batch`, and of `images` apart from its pixels, is the step. Every block is padded
        to `padded_length` and runs the same loop, so results do not depend on the division into
        blocks.
        """
        padded_steps = np.pad(steps, (0, padded_length - len(steps)))
        indices = np.minimum(np.arange(padded_length), len(steps) - 1)
        pixels, rows = detach_pixels((images, batch))
        # The devices divide axis 0 between them, so it must be the batch's.
        rows = jax.tree.map(lambda array: array.swapaxes(0, 1).take(indices, axis=1), rows)
        shared_inputs = self._constants, self._make_arguments(padded_steps)
        self.state, losses = self._functions.run_block(
            self.state, shared_inputs, attach_pixels(pixels, rows)
        )
        return losses

    def build_network(self) -> NetworkT:
        """Return a network with a copy of the current weights, or of their moving average."""
        weights = _copy_arrays(self.state.ema_weights or self.state.weights)
        return self._layout.merge_network(weights, self._constants[0])

    def _make_arguments(self, steps: Int[np.ndarray, "*steps"]) -> _StepArguments:
        learning_rates = compute_learning_rates(self._config, steps - 1)
        return _StepArguments(steps.astype(np.int32), learning_rates)


@dataclass(frozen=True)
class _NetworkLayout:
    """A network without its arrays."""

    graph: nnx.GraphDef
    structure: Any

    @classmethod
    def split_network(cls, network: Network) -> tuple["_NetworkLayout", Weights, NamedArrays]:
        """Return the layout, the weights and the frozen variables of `network`."""
        graph, *states = nnx.split(network, nnx.Param, nnx.BatchStat, ...)
        params, batch_stats, frozen = (_flatten_variables(state) for state in states)
        return cls(graph, jax.tree.structure(states)), Weights(params, batch_stats), frozen

    def merge_network(self, weights: Weights, frozen: NamedArrays) -> Any:
        leaves = jax.tree.leaves((weights, frozen))
        return nnx.merge(self.graph, *jax.tree.unflatten(self.structure, leaves))


class _StepFunctions:
    """The compiled functions of a `Trainer`. They hold no arrays, and do not read the schedule."""

    def __init__(
        self,
        layout: _NetworkLayout,
        config: StageConfig,
        devices: Devices,
        compute_losses: LossFunction,
    ) -> None:
        self._merge_network, self._config = layout.merge_network, config
        self._devices, self._compute_losses = devices, compute_losses
        self.create_state = jax.jit(self._create_state)
        self.extract_features = devices.compile_map(self._compute_features)
        self.run_step = devices.compile_reduce(self._compute_step)
        self.run_block = devices.compile_reduce(self._compute_block)

    def _create_state(self, weights: Weights) -> TrainState:
        # A step donates its state, so the state must not share buffers with the network.
        ema_weights = _copy_arrays(weights) if self._config.optimiser.ema_decay else None
        optimiser_state = make_optimiser(self._config.optimiser, 0.0).init(weights.params)
        return TrainState(_copy_arrays(weights), optimiser_state, ema_weights)

    def _compute_features(
        self, variables: tuple[Weights, NamedArrays], inputs: tuple[ImagePyramids, TrainingBatch]
    ) -> jax.Array:
        network, (images, batch) = self._merge_network(*variables), inputs

        def process_microbatch(images: ImagePyramids, batch: TrainingBatch[Any]) -> jax.Array:
            crop_transforms = network.select_crop_transforms(batch.crop_transforms)
            batch = batch.replace(crop_transforms=crop_transforms)
            crops = crop_training_images(images, batch, self._config.crop.input_size)
            crops = apply_plugin_augmentations(crops, batch.augmentation_seeds, self._config)
            return network.apply_frozen_layers(crops, crop_transforms)

        microbatch_size = choose_training_microbatch_size(network, *batch.crop_transforms.shape[:2])
        return map_microbatches(process_microbatch, microbatch_size, images, batch)

    def _compute_block(
        self, state: TrainState, shared_inputs: tuple[_Constants, _StepArguments], inputs: _Inputs
    ) -> tuple[TrainState, jax.Array]:
        # Padding steps are computed and discarded. With a run-time count or a conditional, XLA
        # would copy a predicate from the GPU to the host, and wait for it, at every step.
        (constants, arguments), (pixels, rows) = shared_inputs, detach_pixels(inputs)

        def apply_step(state: TrainState, step_inputs: Any) -> tuple[TrainState, jax.Array]:
            arguments, rows = step_inputs
            updated, loss = self._compute_step(
                state, (constants, arguments), attach_pixels(pixels, rows)
            )
            return jax.tree.map(partial(jnp.where, arguments.step > 0), updated, state), loss

        rows = jax.tree.map(lambda array: array.swapaxes(0, 1), rows)
        return jax.lax.scan(apply_step, state, (arguments, rows))

    def _compute_step(
        self, state: TrainState, shared_inputs: tuple[_Constants, _StepArguments], inputs: Any
    ) -> tuple[TrainState, jax.Array]:
        ((frozen, key_data), arguments), (features, batch) = shared_inputs, inputs
        if isinstance(features, ImagePyramids):
            features = self._compute_features((state.weights, frozen), inputs)
        devices = self._devices
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data), arguments.step)
        # Devices hold unequal numbers of labelled joints, so each divides by the count over all.
        term_count = jnp.maximum(devices.sum_across_devices(batch.targets.mask.sum()), 1)

        def compute_loss(params: NamedArrays, microbatch: Any, key: jax.Array) -> Any:
            network = self._merge_network(state.weights.replace(params=params), frozen)
            features, batch = microbatch
            loss = self._compute_losses(network, features, batch, key).sum() / term_count
            return loss, _flatten_variables(nnx.state(network, nnx.BatchStat))

        network = self._merge_network(state.weights, frozen)
        microbatch_size = choose_training_microbatch_size(network, *batch.crop_transforms.shape[:2])
        with set_matmul_precision(network.dtype):
            (loss, batch_stats), gradients = _sum_over_microbatches(
                partial(jax.value_and_grad(compute_loss, has_aux=True), state.weights.params),
                microbatch_size,
                (features, batch),
                devices.derive_device_key(key),
            )
            loss, gradients = devices.sum_across_devices((loss, gradients))
            return self._apply_gradients(state, gradients, batch_stats, arguments), loss

    def _apply_gradients(
        self,
        state: TrainState,
        gradients: NamedArrays,
        batch_stats: NamedArrays,
        arguments: _StepArguments,
    ) -> TrainState:
        config, params = self._config.optimiser, state.weights.params.copy()
        optimiser = make_optimiser(config, arguments.learning_rate)
        updates, optimiser_state = optimiser.update(gradients, state.optimiser_state, params)
        for path, update in updates.items():
            if config.weight_decay and path.endswith(DECAYED_SUFFIXES):  # decoupled, as in AdamW
                update -= config.weight_decay * arguments.learning_rate * params[path]
            multiplier = config.backbone_lr_multiplier if path.startswith(BACKBONE_PREFIX) else 1
            params[path] += multiplier * update
        weights, ema_weights = Weights(params, batch_stats), state.ema_weights
        if ema_weights:  # the decay warms up, or the average would retain the initial weights
            update_rate = jnp.maximum(1 - config.ema_decay, 9 / (8 + arguments.step))
            ema_weights = optax.incremental_update(weights, ema_weights, update_rate)
        return TrainState(weights, optimiser_state, ema_weights)


_get_shared_functions = lru_cache(maxsize=8)(_StepFunctions)


@jax.jit
def _copy_arrays(tree: Any) -> Any:
    """Return `tree` in new buffers, which survive the donation of the originals."""
    return jax.tree.map(jnp.copy, tree)


def _are_finite(tree: Any, namespace: ModuleType = jnp) -> Any:
    flags = [namespace.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]
    return namespace.stack(flags).all()


def choose_training_microbatch_size(network: Network, batch_size: int, crop_count: int) -> int:
    """Return how many instances a step processes at a time while it accumulates gradients.

    Only jointly processed crops make memory grow with the skeleton. BatchNorm needs the full batch.
    """
    has_batch_stats = jax.tree.leaves(nnx.state(network, nnx.BatchStat))
    if network.has_independent_crops or crop_count == 1 or has_batch_stats:
        return batch_size
    return choose_microbatch_size(batch_size, crop_count)


def _flatten_variables(state: nnx.State) -> NamedArrays:
    return NamedArrays(
        (jax.tree_util.keystr(path, simple=True, separator="."), array)
        for path, array in jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    )


def _sum_over_microbatches(
    function: Callable[[Any, jax.Array], Any], microbatch_size: int, batch: Any, key: jax.Array
) -> Any:
    """Return the sum of `function(microbatch, key)` over the pytree `batch`, computed serially."""
    if (microbatch_count := len(jax.tree.leaves(batch)[0]) // microbatch_size) == 1:
        return function(batch, key)
    arguments = (
        split_into_microbatches(batch, microbatch_size),
        jax.random.split(key, microbatch_count),
    )
    shapes = jax.eval_shape(function, *jax.tree.map(lambda array: array[0], arguments))

    def add_result(total: Any, arguments: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*arguments)), None

    return jax.lax.scan(add_result, jax.tree.map(jnp.zeros_like, shapes), arguments)[0]
