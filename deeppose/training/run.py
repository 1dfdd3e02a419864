"""A run directory: its settings, log and checkpoints. docs/training.md lists the files."""

import json
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import tomli_w
from flax import nnx
from pydantic import BaseModel, TypeAdapter

from deeppose.config import Recipe, load_recipe
from deeppose.data.splits import SplitIndices, choose_split_indices
from deeppose.errors import ConfigError, DataError, ModelError, OutputError, PluginError
from deeppose.evaluation.stage_predictions import StagePredictions
from deeppose.models.migrations import runs
from deeppose.models.serialisation import MODEL_FILE, Metadata, serialise_module
from deeppose.networks.plugins import compute_plugin_digests
from deeppose.runtime.devices import Devices
from deeppose.runtime.distributed import check_equal_across_processes
from deeppose.skeleton import Skeleton
from deeppose.training import checkpoints, tensorboard
from deeppose.training.step import TrainState
from deeppose.utils import files

RUN_FORMAT = 3
LIBRARIES = ("deeppose", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
LOCK_FILE, LOG_FILE, VALIDATION_FILE = ".lock", "log.jsonl", "validation.npz"
RUN_FILE, RECIPE_FILE, SPLIT_FILE = "run.json", "recipe.toml", "split.json"

LogCallback = Callable[[int, dict[str, float]], object]  # receives a stage's step and its metrics


@dataclass(frozen=True)
class DatasetIdentity:
    """What identifies a training data set, wherever it is stored. `name` is only for messages."""

    name: str = field(compare=False)
    protocol: str
    fingerprint: str


class RunMetadata(BaseModel):
    """The part of run.json that resuming needs, after migration to the current format."""

    data: list[DatasetIdentity]
    skeleton: Skeleton | None = None
    plugins: dict[str, str] | None = None  # their digests; None if the run does not record them
    # A migration may set these. Otherwise they come from split.json, and from analysing the loss.
    split_indices: list[SplitIndices] | None = None
    learned_scales: list[bool] | None = None


class Run:
    """An open run. If several processes train it together, only the first one writes."""

    def __init__(
        self,
        directory: Path,
        devices: Devices,
        split_indices: list[SplitIndices],
        learned_scales: list[bool] | None = None,
        on_log: LogCallback | None = None,
    ) -> None:
        self.directory, self.devices, self.split_indices = directory, devices, split_indices
        self.model_path, self.validation_path = directory / MODEL_FILE, directory / VALIDATION_FILE
        self.is_writer = devices.process_index == 0
        self._learned_scales, self._on_log = learned_scales, on_log
        self._checkpoints = checkpoints.Checkpoints(directory / "checkpoints")
        self._start_time = time.monotonic()

    def get_learns_scales(self, stage_number: int) -> bool | None:
        """Return whether a stage's checkpoints have learned scales, or None to infer that."""
        return self._learned_scales[stage_number - 1] if self._learned_scales else None

    def copy_finished_stages(self, parent_directory: Path) -> None:
        """Copy the finished stages of a shorter run, unless this run already has a model."""
        if not self.model_path.exists():
            for name in (LOG_FILE, VALIDATION_FILE, MODEL_FILE):
                if (source := parent_directory / name).exists() or name == MODEL_FILE:
                    files.write_atomically(self.directory / name, source.read_bytes())

    def append_log(self, stage_number: int, step: int, **values: Any) -> None:
        """Add an entry to the log and the TensorBoard file, and pass its metrics to `on_log`."""
        if self.is_writer:
            seconds = round(time.monotonic() - self._start_time, 1)
            entry = {"stage": stage_number, "step": step, "seconds": seconds} | values
            files.append_line(self.directory / LOG_FILE, json.dumps(entry))
            with (
                files.translate_write_errors(path := self.directory / tensorboard.EVENT_FILE),
                path.open("ab") as file,
            ):
                file.write(tensorboard.serialise_events([entry], seconds))
            if self._on_log and (metrics := tensorboard.extract_scalars(entry)):
                self._on_log(step, metrics)

    def save_checkpoint(self, stage_number: int, step: int, state: TrainState) -> None:
        """Start to write `state`, a result of `TrainState.take_snapshot`, in the background."""
        if self.is_writer:
            self._checkpoints.save_state(stage_number, step, state)

    def wait_for_checkpoint(self) -> None:
        """Block until the last checkpoint is on disk. Raise `OutputError` if it failed."""
        self._checkpoints.wait_for_write()

    def check_checkpoint(self) -> None:
        """Raise `OutputError` if the last checkpoint has failed, without blocking."""
        self._checkpoints.check_write()

    def save_validation(self, predictions: StagePredictions) -> None:
        if self.is_writer:
            predictions.save(self.validation_path)

    def save_model(self, module: nnx.Module, metadata: Metadata) -> None:
        if self.is_writer:
            files.write_atomically(self.model_path, serialise_module(module, metadata))
        self.devices.gather_rows(np.zeros(1))  # a barrier, since the others may read the file next

    def restore_checkpoint(self, stage_number: int, state: TrainState) -> tuple[int, TrainState]:
        """Return the stage's last saved step and state, and truncate the log to that step."""
        step, state = self._checkpoints.restore_state(stage_number, state)
        check_equal_across_processes(
            self.devices, f"checkpoint in {self.directory}", (stage_number, step)
        )
        if self.is_writer:
            self._truncate_log(stage_number, step)
        return step, state

    def _truncate_log(self, stage_number: int, step: int) -> None:
        all_entries = read_log(self.directory)
        entries = [
            entry
            for entry in all_entries
            if entry["stage"] < stage_number or (step and entry["step"] <= step)
        ]
        content = "".join(json.dumps(entry) + "\n" for entry in entries)
        files.write_atomically(self.directory / LOG_FILE, content.encode())
        if entries:  # a resumed run continues the clock
            self._start_time = min(self._start_time, time.monotonic() - entries[-1]["seconds"])
        # A TensorBoard that has the file open would lose it if it were replaced at every stage.
        if (
            len(entries) < len(all_entries)
            or not (self.directory / tensorboard.EVENT_FILE).exists()
        ):
            events = tensorboard.serialise_events(entries, time.monotonic() - self._start_time)
            files.write_atomically(self.directory / tensorboard.EVENT_FILE, events)


@contextmanager
def open_run(
    run_directory: Path,
    recipe: Recipe,
    datasets: Sequence[runs.TrainingDataset],
    skeleton: Skeleton | None,
    resume: bool,
    devices: Devices,
    on_log: LogCallback | None = None,
) -> Iterator[Run]:
    """Lock `run_directory`, and start a run there or check that the existing one can be resumed.

    `skeleton` is None for a task without joints.
    """
    is_writer, plugin_digests = devices.process_index == 0, compute_plugin_digests(*recipe.stages)
    check_equal_across_processes(devices, "recipe", recipe)
    check_equal_across_processes(devices, "plug-ins", plugin_digests)
    check_equal_across_processes(
        devices, "data", [data.pool.serialise_labels() for data in datasets]
    )
    with _lock_directory(run_directory) if is_writer else nullcontext():
        if is_writer:  # check again: another job may have run here since the inputs were validated
            check_run_directory(run_directory, resume)
        new_content = _describe_run(recipe, datasets, skeleton)
        content = read_run_file(run_directory) or new_content
        with translate_parse_errors(run_directory / RUN_FILE):
            metadata = RunMetadata(
                **runs.migrate_run_metadata(content, run_directory, recipe, datasets)
            )
        _check_same_data(run_directory, metadata, RunMetadata(**new_content))
        recipe_path = run_directory / RECIPE_FILE
        if run_recipe := read_run_recipe(run_directory):
            _check_same_recipe(recipe_path, run_recipe, runs.migrate_run_recipe(recipe))
        _check_same_plugins(run_directory, metadata.plugins or {}, plugin_digests)
        split_indices = metadata.split_indices or _load_split(run_directory, recipe, datasets)
        check_equal_across_processes(devices, "images", split_indices)
        if is_writer:
            if metadata.plugins is not None:  # stages added on resuming may use further plug-ins
                text = json.dumps(content | {"plugins": plugin_digests}, indent=2)
                files.write_atomically(run_directory / RUN_FILE, text.encode())
            if not (split_path := run_directory / SPLIT_FILE).exists():
                text = json.dumps([indices._asdict() for indices in split_indices])
                files.write_atomically(split_path, text.encode())
            files.write_atomically(recipe_path, tomli_w.dumps(recipe.to_tables()).encode())
            for temporary_path in run_directory.glob(f".*{files.TEMPORARY_SUFFIX}"):
                temporary_path.unlink()  # left by a killed process
        yield Run(run_directory, devices, split_indices, metadata.learned_scales, on_log)


def check_run_directory(run_directory: Path, resume: bool) -> None:
    """Raise `OutputError` if training would overwrite the contents of `run_directory`."""
    if not (run_directory / RUN_FILE).exists():
        files.check_directory_empty(run_directory, "run")
    elif not resume:
        raise OutputError(
            f"{run_directory} holds a run; add `resume=True`, or choose another `out`"
        )


def read_run_file(run_directory: Path) -> dict[str, Any]:
    """Return the content of run.json as stored, or an empty dictionary if there is no such file."""
    if not (path := run_directory / RUN_FILE).is_file():
        return {}
    with translate_parse_errors(path):
        content = json.loads(path.read_bytes())
        if content["format"] not in range(1, RUN_FORMAT + 1):
            raise ModelError(f"{path} has run format {content['format']}; upgrade deeppose")
    return content


def read_run_recipe(run_directory: Path) -> Recipe | None:
    """Return the recipe that a run was started with, or None if there is no run."""
    path = run_directory / RECIPE_FILE
    return runs.migrate_run_recipe(load_recipe(path)) if path.exists() else None


def read_log(run_directory: Path) -> list[dict[str, Any]]:
    """Return a run's log entries, without a last line that a crash truncated."""
    path = run_directory / LOG_FILE
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    with translate_parse_errors(path, "delete it, since nothing depends on it"):
        return [json.loads(line) for line in lines if line.endswith(b"\n")]


@contextmanager
def translate_parse_errors(
    path: Path, hint: str = "restore it, or choose another `out`"
) -> Iterator[None]:
    """Raise `ModelError` if the block fails to parse the JSON file at `path`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ModelError(f"{path} is damaged; {hint}") from None


def _lock_directory(run_directory: Path) -> AbstractContextManager:
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(run_directory / LOCK_FILE, timeout=0).acquire()
    except filelock.Timeout:
        raise OutputError(
            f"another process is training in {run_directory}; wait for it, or choose another `out`"
        ) from None


def _load_split(
    run_directory: Path, recipe: Recipe, datasets: Sequence[runs.TrainingDataset]
) -> list[SplitIndices]:
    """Return the split that the run was started with, or choose one for a new run."""
    if not (path := run_directory / SPLIT_FILE).exists():
        return choose_split_indices(
            datasets, recipe.max_validation_images, recipe.seed, recipe.max_training_instances
        )
    with translate_parse_errors(path):
        split_indices = TypeAdapter(list[SplitIndices]).validate_json(path.read_bytes())
        for indices, dataset in zip(split_indices, datasets, strict=True):
            if not set(indices.train + indices.validation) <= set(range(len(dataset.pool.files))):
                raise ValueError("an index is out of range")
    return split_indices


def _describe_run(
    recipe: Recipe, datasets: Sequence[runs.TrainingDataset], skeleton: Skeleton | None
) -> dict[str, Any]:
    """Return the content of a new run's run.json."""
    return {
        "format": RUN_FORMAT,
        "seed": recipe.seed,
        "data": [
            {
                "name": dataset.name,
                "protocol": dataset.protocol,
                "fingerprint": dataset.pool.compute_fingerprint(),
            }
            for dataset in datasets
        ],
        "skeleton": asdict(skeleton) if skeleton else None,
        "plugins": {},
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in LIBRARIES},
        "devices": [device.device_kind for device in jax.devices()],
    }


def _check_same_data(run_directory: Path, recorded: RunMetadata, current: RunMetadata) -> None:
    """Raise `DataError` if the data sets or skeletons differ in anything that affects training."""
    if recorded.data != current.data:
        raise DataError(
            f"{run_directory} was started on other data "
            f"({' + '.join(identity.name for identity in recorded.data)}); "
            "give the same `data` in the same order, or choose another `out`"
        )
    before, after = recorded.skeleton, current.skeleton
    attributes = {"joints": "joints", "flip_pairs": "flip_indices", "diam_pair": "torso_diagonals"}
    for key, attribute in attributes.items():
        if before and after and getattr(before, attribute) != getattr(after, attribute):
            raise DataError(
                f"{run_directory} was started with a skeleton that has {key} = "
                f"{json.dumps(getattr(before, key) or [], ensure_ascii=False)}; "
                "give that `skeleton`, or choose another `out`"
            )


def _check_same_plugins(
    run_directory: Path, recorded_digests: dict[str, str], current_digests: dict[str, str]
) -> None:
    """Raise `PluginError` if a plug-in has changed since the run saved any weights."""
    has_weights = (run_directory / MODEL_FILE).exists() or any(
        run_directory.glob("checkpoints/stage*")
    )
    for label, digest in recorded_digests.items():
        if has_weights and current_digests.get(label) != digest:
            raise PluginError(
                f"{run_directory} was started with different code for the plug-in {label}; restore "
                "that code, the modules that it imports and the Python version, or choose another "
                "`out`"
            )


def _check_same_recipe(path: Path, run_recipe: Recipe, recipe: Recipe) -> None:
    """Raise `ConfigError` unless `recipe` is the `run_recipe` at `path`, or adds stages to it."""
    recorded, current = run_recipe.to_settings(), recipe.to_settings()
    prefixes = tuple(f"stage{number}." for number in range(1, recorded["stages"] + 1))
    for key in (*recorded, *(key for key in current if key.startswith(prefixes))):
        adds_stages = key == "stages" and current[key] > recorded[key]
        # Weights and checkpoints are float32 at both precisions, which are equal on a CPU.
        enables_mixed = key == "precision" and (recorded[key], current[key]) == ("float32", "mixed")
        if current.get(key) != recorded.get(key) and not (adds_stages or enables_mixed):
            raise ConfigError(
                f"{path.parent} was started with {key}={recorded.get(key)}, "
                f"not {current.get(key)}; "
                f"resume with {path} as the `recipe`, or choose another `out`"
            )
