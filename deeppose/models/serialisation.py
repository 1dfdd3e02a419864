"""The file format of models, localisers and classifiers: safetensors, with JSON metadata."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

from deeppose.config import Precision, Recipe
from deeppose.errors import ModelError, OutputError, PluginError
from deeppose.models.hub import download_hub_file, is_hub_name
from deeppose.models.metadata import METADATA_KEY, Metadata
from deeppose.models.migrations.model_files import FORMAT_VERSION, migrate_weights
from deeppose.models.migrations.weight_keys import sort_in_legacy_order
from deeppose.models.model_card import CARD_FILE, render_model_card
from deeppose.models.packed_digests import PACKED_DIGESTS_KEY, pack_digests
from deeppose.models.quantisation import dequantise_arrays, quantise_arrays
from deeppose.networks.backbones.base import Backbone
from deeppose.networks.kernels import may_fuse_attention
from deeppose.networks.layers import Frozen, ModuleT
from deeppose.networks.network import Network
from deeppose.networks.plugins import compute_plugin_digests
from deeppose.networks.pretrained import get_variables, load_pretrained_weights
from deeppose.runtime.compilation import CachedCompiledModule, CompiledModule
from deeppose.runtime.devices import Devices, get_matmul_dtype
from deeppose.utils.files import lock_output
from deeppose.utils.hashing import hash_bytes, hash_stream
from deeppose.utils.outputs import OutputManifest, reserve_output

MetadataT = TypeVar("MetadataT", bound=Metadata)

MODEL_FILE = "model.safetensors"  # in a run directory or a hub repository
_STORED_VARIABLES = nnx.Not(Frozen)  # frozen weights are downloaded instead
_DTYPES = {"I8": np.int8, "F16": np.float16, "F32": np.float32}


class Weights(Generic[ModuleT]):
    """A `module` in memory, with its `metadata`. `path` is the file that it came from."""

    def __init__(self, path: Path, metadata: Any, module: ModuleT) -> None:
        self.path, self.metadata, self._module = path, metadata, module

    @property
    def module(self) -> ModuleT:
        return self._module

    @cached_property
    def digest(self) -> str:
        """A digest of the metadata and of every weight."""
        arrays = (np.asarray(v[...]).tobytes() for v in get_variables(self.module).values())
        return hash_bytes(self.metadata.model_dump_json().encode(), hash_stream(arrays).encode())

    def compile_module(
        self, make_module: Callable[[], nnx.Module], cache_key_parts: object
    ) -> Callable[..., Any]:
        return CompiledModule(make_module())


class FileWeights(Weights[ModuleT]):
    """The `content` of a file. Building its module takes seconds, so that is done on demand."""

    def __init__(self, path: Path, metadata: Any, content: bytes, dtype: DTypeLike) -> None:
        self.path, self.metadata, self._content, self._dtype = path, metadata, content, dtype

    @cached_property
    def digest(self) -> str:
        return hash_bytes(self._content)

    @cached_property
    def module(self) -> ModuleT:
        """The module, with the file's weights and the backbone's frozen pretrained weights."""
        module: Any = nnx.eval_shape(lambda: self.metadata.build_module(self._dtype))
        try:
            arrays = dequantise_arrays(_parse_arrays(self._content))
        except ValueError as error:
            raise ModelError(f"{self.path} is corrupt: {error}; get a fresh copy") from None
        arrays = migrate_weights(arrays, self.metadata.format)
        variables = {
            key: variable
            for key, variable in get_variables(module).items()
            if key in arrays or not isinstance(variable, Frozen)
        }
        if {k: v.shape for k, v in variables.items()} != {k: v.shape for k, v in arrays.items()}:
            if any(".module." in key for key in arrays.keys() - variables.keys()):
                raise PluginError(
                    f"{self.path} was trained with a plug-in backbone or head; give its `plugin`"
                )
            raise ModelError(f"{self.path}: the weights do not match its recipe; get a fresh copy")
        _load_frozen_weights(module)
        for key, variable in variables.items():
            if not np.isfinite(array := arrays[key].astype(np.float32)).all():
                raise ModelError(f"{self.path} is corrupt: {key} is not finite; get a fresh copy")
            variable.set_value(jax.device_put(array))
        return module

    def compile_module(
        self, make_module: Callable[[], nnx.Module], cache_key_parts: object
    ) -> Callable[..., Any]:
        # The weights of a built module may have been edited, and so may a plug-in's code.
        is_built = "module" in vars(self)
        may_differ_from_file = is_built or compute_plugin_digests(*self.metadata.recipe.stages)
        # `jax.export` rejects cuDNN's attention, and the cache holds programs for one device.
        is_exportable = not may_fuse_attention(self._dtype)
        if (
            may_differ_from_file
            or not is_exportable
            or Devices.from_local_process().local_count > 1
        ):
            return super().compile_module(make_module, cache_key_parts)
        return CachedCompiledModule([self.digest, self._dtype, cache_key_parts], make_module)


class StoredModule(Generic[MetadataT, ModuleT]):
    """The base class of `Model`, `Localiser` and `Classifier`: metadata and weights."""

    metadata_type: ClassVar[type[Any]]
    about: MetadataT

    def __init__(self, weights: Weights[ModuleT]) -> None:
        self.about, self._weights = weights.metadata, weights

    @classmethod
    def from_file(cls, source: str | Path, precision: Precision | None = None) -> Self:
        """Read a file, a directory or a hub name. `precision` overrides that of the recipe."""
        metadata = cls.metadata_type.from_file(path := get_model_file(source))
        recipe: Recipe | None = getattr(metadata, "recipe", None)  # a classifier has none
        dtype = get_matmul_dtype(precision or (recipe.precision if recipe else "float32"))
        return cls(FileWeights(path, metadata, path.read_bytes(), dtype))

    @classmethod
    def from_module(cls, module: ModuleT, metadata: MetadataT, path: Path) -> Self:
        """Wrap a `module` that has no file. `path` appears only in error messages."""
        return cls(Weights(path, metadata, module))

    @property
    def weights(self) -> Weights[ModuleT]:
        return self._weights

    @property
    def module(self) -> ModuleT:
        return self.weights.module

    def save(
        self, path: str | Path, half: bool = False, force: bool = False, int8: bool = False
    ) -> None:
        """Write a safetensors file with the metadata and all but the unchanged frozen weights.

        Args:
            path: The file to write.
            half: Store float16 weights, which halves the file's size.
            force: Overwrite `path` even if it is not an earlier output of the same kind.
            int8: [Quantise](model-card.md#smaller-files) the large matrices, which makes the file
                about a quarter of its size. They are converted back to floats on loading.

        Example:
            ```python
            deeppose.load_model("runs/mine").at("balanced").save("mine.safetensors", half=True)
            ```
        """
        with reserve_output(Path(path), self.about.kind, force) as manifest:
            assert manifest
            manifest.write_output(Path(path), self._serialise_module(half, int8))

    def save_pretrained(
        self, directory: str | Path, half: bool = False, force: bool = False, int8: bool = False
    ) -> None:
        """Write a directory to [upload to the hub](model-card.md#sharing-a-model), with a card.

        Args:
            directory: Where to write `model.safetensors` and a generated `README.md`.
            half: Store float16 weights, which halves the file's size.
            force: Overwrite those files even if they were edited, or are not earlier outputs.
            int8: Quantise the large matrices, as in `save`.

        Example:
            ```python
            deeppose.load_model("runs/mine").save_pretrained("my-model")
            ```
        """
        if is_hub_name(directory):
            raise OutputError(f"{directory} is a hub name; give a local directory, then upload it")
        directory = Path(directory).resolve()
        model_path, card_path = directory / MODEL_FILE, directory / CARD_FILE
        # The manifest is beside the directory, so that it is not uploaded.
        manifest = OutputManifest("save_pretrained", directory.parent, force)
        manifest.check_outputs([model_path, card_path])
        with lock_output(model_path):
            manifest.write_output(model_path, self._serialise_module(half, int8))
            manifest.write_output(card_path, self._render_card().encode())

    def _serialise_module(self, half: bool, int8: bool) -> bytes:
        """Return the content of a file that loads with the current weights, frozen ones too."""
        _load_frozen_weights(pretrained := nnx.clone(self.module))
        originals = get_variables(pretrained, Frozen)
        arrays = {
            key: np.asarray(variable[...])
            for key, variable in get_variables(self.module).items()
            if key not in originals or not np.array_equal(variable[...], originals[key][...])
        }
        for key, array in arrays.items():
            if not np.isfinite(array).all():
                raise ModelError(f"the weight {key} is not finite; restore it before saving")
            if half and np.abs(array).max(initial=0) > np.finfo(np.float16).max:
                raise ModelError(f"the weight {key} is too large for float16; omit `half`")
        return _serialise_arrays(arrays, self._get_metadata_to_save(), half, int8)

    def _render_card(self) -> str:
        networks = [item for _, item in nnx.iter_modules(self.module) if isinstance(item, Network)]
        hub_files = (item.backbone.hub_file for item in networks if item.config.backbone.pretrained)
        configs = (network.config for network in networks)
        return render_model_card(
            self._get_metadata_to_save(),
            sum(array.size for array in _get_stored_arrays(self.module).values()),
            list(dict.fromkeys(filter(None, hub_files))),
            # Prediction does not need the plug-ins of training.
            [
                key
                for key in compute_plugin_digests(*configs)
                if key.startswith(("backbone", "head"))
            ],
        )

    def _get_metadata_to_save(self) -> MetadataT:
        return self.about

    def compile_submodule(
        self, make_module: Callable[[], nnx.Module], *cache_key_parts: object
    ) -> Callable[..., Any]:
        """Compile `make_module()`, through the disk cache if a file determines the result.

        `cache_key_parts` distinguish it from the other modules that are made from these weights.
        """
        return self.weights.compile_module(make_module, cache_key_parts)


def get_model_file(source: str | Path) -> Path:
    """Return the model file of `source`, which is a hub name, a directory or already a file."""
    if is_hub_name(source):
        return download_hub_file(source, MODEL_FILE)
    return Path(source, MODEL_FILE) if Path(source).is_dir() else Path(source)


def serialise_module(module: nnx.Module, metadata: Metadata, half: bool = False) -> bytes:
    """Return the content of a model file, with float16 weights if `half`."""
    return _serialise_arrays(_get_stored_arrays(module), metadata, half)


def compute_weights_digest(module: nnx.Module) -> str:
    """Return a digest of the stored weights of `module` that is independent of the file format."""
    arrays = _get_stored_arrays(module)
    return hash_bytes(*(arrays[key].tobytes() for key in sort_in_legacy_order(arrays)))


def _load_frozen_weights(module: nnx.Module) -> None:
    for _, submodule in nnx.iter_modules(module):
        if isinstance(submodule, Backbone):
            load_pretrained_weights(submodule, Frozen)


def _serialise_arrays(
    arrays: dict[str, np.ndarray], metadata: Metadata, half: bool, int8: bool = False
) -> bytes:
    arrays = {  # contiguous, because safetensors ignores strides
        key: np.ascontiguousarray(array, np.float16 if half else np.float32)
        for key, array in arrays.items()
    }
    version = FORMAT_VERSION if int8 else metadata.min_format
    fields = {"format": version, "kind": metadata.kind, **metadata.model_dump(mode="json")}
    if int8:
        arrays = quantise_arrays(arrays)
        if manifest := fields.get("training_images"):  # a classifier has none
            arrays[PACKED_DIGESTS_KEY], manifest["trained"] = pack_digests(manifest["trained"])
    return safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(fields)})


def _parse_arrays(content: bytes) -> dict[str, np.ndarray]:
    return {
        key: np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], entry["data"])
        for key, entry in safetensors.deserialize(content)
        if entry["dtype"] in _DTYPES
    }


def _get_stored_arrays(module: nnx.Module) -> dict[str, np.ndarray]:
    return {key: np.asarray(v[...]) for key, v in get_variables(module, _STORED_VARIABLES).items()}
