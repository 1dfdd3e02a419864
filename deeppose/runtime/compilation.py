"""NNX modules compiled for inference."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from deeppose.config import StageConfig
from deeppose.networks.layers import prepare_for_inference
from deeppose.runtime.caches import get_cached_bytes
from deeppose.runtime.devices import Devices

JittedFunction = Any  # takes a flat list of weights and a tuple of batch inputs
ModuleT = TypeVar("ModuleT", bound=nnx.Module)

ALIGNMENT_BYTES = 64  # JAX uses a host array at such an offset without copying it
SCHEDULE_KEYS = (
    *("steps", "epochs", "check_every"),
    *("learning_rate", "schedule", "warm_up", "milestones", "decay_factor"),
)


class CompiledModule:
    """A compiled `module`. It takes the module's arguments and returns NumPy arrays."""

    def __init__(self, module: nnx.Module, devices: Devices | None = None) -> None:
        graph, state = nnx.split(reset_settings(prepare_for_inference(module)))
        devices = devices or Devices.from_local_process()
        self.weights, structure = jax.tree.flatten(devices.replicate_arrays(state))
        self.function = _compile_graph(graph, structure, devices)

    def __call__(self, *batch: Any) -> Any:
        return _copy_to_host(self.call_on_device(*batch))

    def call_on_device(self, *batch: Any) -> Any:
        """Dispatch the call and return device arrays, without waiting for them."""
        return self.function(self.weights, batch)


class CachedCompiledModule:
    """A `CompiledModule` for one device, whose weights and traces are cached on disk under `key`.

    A later process then neither calls `make_module` nor traces the module, which takes seconds.
    """

    def __init__(self, key: object, make_module: Callable[[], nnx.Module]) -> None:
        self._key = key
        self._get_compiled_module = functools.cache(lambda: CompiledModule(make_module()))
        self._function_by_shapes: dict[str, JittedFunction] = {}
        self._weights: list[jax.Array] | None = None
        self._load_lock = threading.Lock()

    def __call__(self, *batch: Any) -> Any:
        shapes = repr(jax.tree.map(np.shape, batch))
        with self._load_lock:
            if shapes not in self._function_by_shapes:
                self._function_by_shapes[shapes] = self._load_function(shapes, batch)
        return _copy_to_host(self._function_by_shapes[shapes](self._weights, batch))

    def _load_function(self, shapes: str, batch: Any) -> JittedFunction:
        content = get_cached_bytes([self._key, shapes], lambda: self._serialise_trace(batch))
        exported = jax.export.deserialize(bytearray(content))
        if self._weights is None:
            weight_types = exported.in_avals[: -len(jax.tree.leaves(batch))]
            packed_weights = get_cached_bytes(self._key, self._pack_weights)
            self._weights = _unpack_weights(packed_weights, weight_types)
        return jax.jit(exported.call)

    def _serialise_trace(self, batch: Any) -> bytes:
        module = self._get_compiled_module()
        return bytes(jax.export.export(module.function)(module.weights, batch).serialize())

    def _pack_weights(self) -> bytes:
        buffers = (np.asarray(weight).tobytes() for weight in self._get_compiled_module().weights)
        return b"".join(buffer + bytes(-len(buffer) % ALIGNMENT_BYTES) for buffer in buffers)


def reset_settings(module: ModuleT, keys: Sequence[str] = SCHEDULE_KEYS) -> ModuleT:
    """Return a copy of `module` whose configs have the default value for each of `keys`.

    A config is part of the key of a compiled function, which must read none of these settings.
    """
    module, defaults = nnx.clone(module), StageConfig().to_settings()
    for _, submodule in list(nnx.iter_modules(module)):
        if isinstance(config := getattr(submodule, "config", None), StageConfig):
            settings = {key: defaults[key] for key in keys}
            if config.optimiser.has_constant_rate:  # its optimiser's state has no step count
                del settings["schedule"]
            vars(submodule)["config"] = config.replace_settings(settings)
    return module


def _unpack_weights(content: memoryview, weight_types: Sequence[Any]) -> list[jax.Array]:
    arrays, offset = [], 0
    for weight_type in weight_types:
        arrays.append(np.ndarray(weight_type.shape, weight_type.dtype, content, offset))
        offset += arrays[-1].nbytes + -arrays[-1].nbytes % ALIGNMENT_BYTES
    return jax.device_put(arrays)


@functools.lru_cache(maxsize=32)
def _compile_graph(graph: nnx.GraphDef, structure: Any, devices: Devices) -> JittedFunction:
    return devices.compile_map(
        lambda weights, batch: nnx.merge(graph, structure.unflatten(weights))(*batch)
    )


def _copy_to_host(result: Any) -> Any:
    return jax.tree.map(np.array, result)  # a view, unlike a copy, would keep JAX's buffer alive
