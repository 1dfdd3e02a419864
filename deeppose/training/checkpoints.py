"""A run's Orbax checkpoints. The last two are kept, so that a run survives the loss of one."""

import datetime
import errno
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from deeppose.errors import ModelError
from deeppose.models.migrations.runs import migrate_checkpoint
from deeppose.runtime.orbax_logging import ignore_closed_loop_errors, silence_orbax
from deeppose.training.step import TrainState
from deeppose.utils.files import translate_write_errors

with silence_orbax():  # it logs while it is imported
    import orbax.checkpoint as ocp

logger = logging.getLogger(__name__)

MAX_CHECKPOINTS = 2
STEPS_PER_STAGE = 10**12  # Orbax has one step counter for a run: stage * STEPS_PER_STAGE + step
ITEM_DIRECTORY = "default"  # where Orbax's manager writes the arrays within a checkpoint

# One thread for the process, so that a write that outlives its run precedes any later access.
_WRITER = ThreadPoolExecutor(1, "checkpoint-writer")


class Checkpoints:
    """The checkpoints in one directory, identified by stage number (from 1) and step."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._unreadable_paths: list[Path] = []
        self._last_write: Future[None] | None = None
        ignore_closed_loop_errors()

    def save_state(self, stage_number: int, step: int, state: TrainState) -> None:
        """Start to write a checkpoint in the background. The caller must not donate `state`."""
        self.wait_for_write()
        self._last_write = _WRITER.submit(self._write_state, stage_number, step, state)

    def wait_for_write(self) -> None:
        """Block until the last checkpoint is on disk, and raise its error if it failed."""
        if self._last_write:
            self._last_write.result()

    def check_write(self) -> None:
        """Raise the error of the last checkpoint if it has failed, without blocking."""
        if self._last_write and self._last_write.done():
            self.wait_for_write()

    def _write_state(self, stage_number: int, step: int, state: TrainState) -> None:
        """Write a checkpoint, and only then delete the oldest."""
        global_step = stage_number * STEPS_PER_STAGE + step
        path = self._directory / _NameFormat().build_name(global_step)
        with translate_write_errors(path), silence_orbax():
            while self._unreadable_paths:  # the error may have been transient, so do not delete
                unreadable = self._unreadable_paths.pop()
                unreadable.rename(self._directory / f"unread-{time.time_ns()}-{unreadable.name}")
            try:
                with self._create_manager() as manager:
                    for stale_step in [
                        saved for saved in manager.all_steps() if saved >= global_step
                    ]:
                        manager.delete(stale_step)  # it follows steps that are being repeated
                    manager.save(global_step, args=ocp.args.StandardSave(_flatten_state(state)))
            except ValueError as error:  # TensorStore reports operating-system errors this way
                match = re.search(r"os_error_code='(\d+)'", str(error))
                error_code = int(match[1]) if match else errno.EIO
                raise OSError(error_code, os.strerror(error_code)) from None

    def restore_state(self, stage_number: int, state: TrainState) -> tuple[int, TrainState]:
        """Return the step and state of the stage's last readable checkpoint, or 0 and `state`."""
        _WRITER.submit(lambda: None).result()  # wait for earlier writes
        checkpoints = [
            checkpoint
            for checkpoint in _NameFormat().find_all(self._directory)
            if checkpoint.step // STEPS_PER_STAGE == stage_number
        ]
        for checkpoint in sorted(checkpoints, key=lambda checkpoint: -checkpoint.step):
            path = Path(checkpoint.path)
            try:
                with (
                    silence_orbax(),
                    ocp.Checkpointer(_create_handler(), **_make_single_process_options()) as reader,
                ):
                    arrays = reader.restore(next(path.glob(ITEM_DIRECTORY), path))
            except Exception as error:
                logger.warning(
                    f"{path} cannot be read ({type(error).__name__}); repeating its steps"
                )
                self._unreadable_paths.append(path)
                continue
            expected_arrays = _flatten_state(state)
            arrays = migrate_checkpoint(arrays, list(expected_arrays))
            _check_same_shapes(arrays, expected_arrays, path)
            leaves = [arrays[key] for key in expected_arrays]
            return checkpoint.step % STEPS_PER_STAGE, jax.tree.unflatten(
                jax.tree.structure(state), leaves
            )
        return 0, state

    def _create_manager(self) -> ocp.CheckpointManager:
        self._directory.mkdir(exist_ok=True, parents=True)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=MAX_CHECKPOINTS,
            step_name_format=_NameFormat(),
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            **_make_single_process_options(),
        )
        return ocp.CheckpointManager(
            self._directory, options=options, item_handlers=_create_handler()
        )


class _StepMetadata(ocp.step.Metadata):
    # Orbax would read this unused value from the checkpoint, which fails if that is corrupt.
    commit_timestamp = datetime.datetime.fromtimestamp(0, datetime.UTC)


class _NameFormat(ocp.step.NameFormat):
    """Names checkpoint directories as in `stage2-step300`."""

    def build_name(self, step: int) -> str:
        return "stage{}-step{}".format(*divmod(step, STEPS_PER_STAGE))

    def find_all(self, base_path: Any) -> Iterator[_StepMetadata]:
        for path in Path(base_path).glob("stage*"):
            if match := re.fullmatch(r"stage(\d+)-step(\d+)", path.name):
                yield self.find_step(base_path, int(match[1]) * STEPS_PER_STAGE + int(match[2]))

    def find_step(self, base_path: Any, step: int) -> _StepMetadata:
        return _StepMetadata(step, epath.Path(base_path) / self.build_name(step))


def _make_single_process_options() -> dict[str, Any]:
    """Return the keyword arguments with which Orbax waits for no other process."""
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(index, {index}, barrier_sync_key_prefix=str(index))
    return {"multiprocessing_options": options}


def _create_handler() -> ocp.StandardCheckpointHandler:
    # The OCDBT writer treats its path as a glob pattern, so brackets in it would lose the arrays.
    return ocp.StandardCheckpointHandler(use_ocdbt=False, **_make_single_process_options())


def _flatten_state(state: TrainState) -> dict[str, np.ndarray]:
    """Return `state` as host arrays by dotted path, so that a checkpoint fits any devices."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _check_same_shapes(
    saved: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], path: Path
) -> None:
    """Raise `ModelError` unless the `saved` arrays have exactly the `expected` keys and shapes."""
    for key in (*expected, *saved):
        saved_shape, expected_shape = (
            arrays[key].shape if key in arrays else "absent" for arrays in (saved, expected)
        )
        if saved_shape != expected_shape:
            raise ModelError(
                f"{path} belongs to another network: '{key}' is {saved_shape} in the checkpoint "
                f"and {expected_shape} in the network; resume with the code and plug-ins that "
                "wrote it, or choose another `out`"
            )
