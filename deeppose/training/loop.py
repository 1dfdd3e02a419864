"""The training loop of one network: its steps, validation and checkpoints, for any task."""

import itertools
import logging
import math
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from flax import nnx

from deeppose.config import Recipe
from deeppose.data import leakage, split_hashing
from deeppose.errors import TrainingError
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import initialise_backbone
from deeppose.networks.plugins import compute_plugin_digest
from deeppose.runtime.devices import get_matmul_dtype
from deeppose.runtime.orbax_logging import silence_orbax
from deeppose.training.batch import LossFunction, TrainingBatch
from deeppose.training.memory import get_feature_budget
from deeppose.training.run import Run
from deeppose.training.sampling import BatchSampler
from deeppose.training.step import NetworkT, Trainer, TrainState
from deeppose.utils.files import translate_write_errors
from deeppose.utils.progress import make_progress_bar

with silence_orbax():  # Grain imports Orbax, which logs while it is imported
    from deeppose.training.device_image_cache import DeviceImageCache

logger = logging.getLogger(__name__)

LOG_INTERVAL = 20  # steps
MAX_PENDING_BLOCKS = 2  # dispatched but not awaited, so that the device never idles
ACCELERATOR_BLOCK_LENGTH = 20  # steps in one dispatch; it divides the usual validation intervals

BatchTransform = Callable[..., TrainingBatch[Any]]  # maps (images, batch) to a new batch


class _DispatchedBlock(NamedTuple):
    """Consecutive steps that the device runs in one call, and the state after the last."""

    steps: range  # from 1
    losses: jax.Array  # one for each step, and then any padding
    state: TrainState


def create_stage_trainer(
    run: Run,
    recipe: Recipe,
    stage_number: int,
    make_network: Callable[[BuildContext], NetworkT],
    compute_losses: LossFunction,
    initialise_weights: Callable[[NetworkT], None],
) -> tuple[Trainer[NetworkT], int]:
    """Return a trainer for a stage (from 1) at its last checkpoint, and that checkpoint's step.

    Without a checkpoint, the step is 0 and the weights are those left by `initialise_weights`.
    """
    key = jax.random.fold_in(jax.random.key(recipe.seed), stage_number)
    network = make_network(
        BuildContext(get_matmul_dtype(recipe.precision), nnx.Rngs(key), run.devices.axis_name)
    )
    initialise_backbone(network)
    initialise_weights(network)
    has_plugins = bool(compute_plugin_digest(network.config))
    trainer = Trainer(network, run.devices, key, compute_losses, reuse_traces=not has_plugins)
    start_step, trainer.state = run.restore_checkpoint(stage_number, trainer.state)
    return trainer, start_step


def build_image_manifest(
    train_paths: Sequence[Path],
    validation_paths: Sequence[Path],
    recipe: Recipe,
    initial_model: Any,
    teacher: Any = None,
) -> leakage.TrainingImageManifest:
    """Return the manifest of a run's images and those of the models that it learns from.

    `initial_model` and `teacher` are each a `Model`, a `Localiser` or None.
    """
    ancestors = []
    for key, model in {"start_from": initial_model, "teacher": teacher}.items():
        if model and (source := recipe.get_setting(key)):
            ancestors.append(manifest := model.about.training_images)
            if leaked_hashes := split_hashing.hash_images(validation_paths).intersection(
                manifest.trained
            ):
                logger.warning(
                    f"{key}={source} was trained on {len(leaked_hashes)} of the validation "
                    "images, so the validation scores are too high"
                )
    return leakage.TrainingImageManifest.from_paths(train_paths, validation_paths, *ancestors)


def fit_stage(
    trainer: Trainer[NetworkT],
    sampler: BatchSampler[Any],
    validate: Callable[[NetworkT], dict[str, float]],
    run: Run,
    start_step: int,
    teacher: BatchTransform | None = None,
) -> None:
    """Train one network from `start_step` to its last step, and save its progress if interrupted.

    `validate` returns the metrics to log; its last call always receives the final network.
    `teacher` adds distillation targets to each batch.
    """
    config, stage_number = sampler.config, sampler.stage_number
    if stage_number == 1 and trainer.learns_scales:
        logger.info(
            "the loss is a negative log-likelihood: it is negative once the predicted density at "
            "the true joints exceeds 1, and lower is still better"
        )
    pending_blocks, unlogged_losses = deque[_DispatchedBlock](), []
    unsaved: _DispatchedBlock | None = None  # the last finite block, unless a checkpoint holds it
    bar = make_progress_bar(
        f"stage {stage_number}", config.step_count, initial=start_step, unit="step"
    )

    def is_validation_step(step: int) -> bool:
        return step % config.validation_interval == 0 or step == config.step_count

    def raise_not_finite(step: int) -> NoReturn:
        nonlocal unsaved
        unsaved = None
        pending_blocks.clear()
        raise TrainingError(
            f"the loss is not finite at stage {stage_number}, step {step}; the last finite "
            f"checkpoint is in {run.directory}; start a new run with a lower learning_rate"
        )

    def await_blocks(max_pending_blocks: int = 0) -> None:
        """Wait for the oldest blocks, check that their losses are finite, and log them."""
        nonlocal unsaved
        while len(pending_blocks) > max_pending_blocks:
            losses = np.ravel(np.asarray((block := pending_blocks.popleft()).losses)).tolist()
            unsaved = block
            bar.update(len(block.steps))
            for step, loss in zip(block.steps, losses, strict=False):
                if not math.isfinite(loss):
                    raise_not_finite(step)
                unlogged_losses.append(loss)
                if is_validation_step(step) or step % LOG_INTERVAL == 0:
                    run.append_log(stage_number, step, loss=float(np.mean(unlogged_losses)))
                    bar.set_postfix(loss=np.mean(unlogged_losses), refresh=False)
                    unlogged_losses.clear()

    def validate_and_save(step: int) -> None:
        nonlocal unsaved
        await_blocks()
        run.wait_for_checkpoint()  # so that at most one snapshot occupies memory
        snapshot = trainer.state.take_snapshot() or raise_not_finite(step)
        metrics = validate(trainer.build_network())
        run.append_log(stage_number, step, validation=metrics)
        unsaved = None
        run.save_checkpoint(stage_number, step, snapshot)
        summary = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
        logger.info(f"stage {stage_number}, step {step}: validation {summary}")

    with _defer_signals() as received_signals, bar:
        try:
            for steps, losses in _dispatch_blocks(trainer, sampler, run, start_step, teacher):
                pending_blocks.append(_DispatchedBlock(steps, losses, trainer.state))
                await_blocks(MAX_PENDING_BLOCKS)
                run.check_checkpoint()
                if is_validation_step(steps[-1]):
                    validate_and_save(steps[-1])
                if received_signals:
                    raise KeyboardInterrupt
            run.wait_for_checkpoint()
        except BaseException:  # a signal, a lost process or a missing image: save the progress
            if signal.SIGINT in received_signals[1:]:
                raise
            with suppress(Exception):  # the pending blocks may fail for the same reason
                await_blocks()
            run.wait_for_checkpoint()  # raises if that write failed, so no other is attempted
            if unsaved and run.is_writer and (snapshot := unsaved.state.take_snapshot()):
                run.save_checkpoint(stage_number, unsaved.steps[-1], snapshot)
                run.wait_for_checkpoint()
                logger.warning(
                    f"stage {stage_number} is saved at step {unsaved.steps[-1]}; "
                    "`resume=True` continues from there"
                )
            raise
    if start_step == config.step_count:  # resumed from the final checkpoint
        validate(trainer.build_network())


def choose_block_length() -> int:
    """Return the number of steps in one dispatch.

    On a CPU it is 1, because XLA's convolutions are several times slower there inside a loop.
    """
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK_LENGTH


def split_into_blocks(
    start_step: int, step_count: int, validation_interval: int, max_length: int
) -> Iterator[range]:
    """Yield the batch indices of each block after `start_step`. A validation step ends a block."""
    while start_step < step_count:
        steps_to_validation = validation_interval - start_step % validation_interval
        end_step = min(start_step + min(max_length, steps_to_validation), step_count)
        yield range(start_step, end_step)
        start_step = end_step


def _dispatch_blocks(
    trainer: Trainer[Any],
    sampler: BatchSampler[Any],
    run: Run,
    start_step: int,
    teacher: BatchTransform | None,
) -> Iterator[tuple[range, jax.Array]]:
    """Dispatch the steps after `start_step`, and yield the steps and losses of each dispatch."""
    config = sampler.config
    if start_step == config.step_count:
        return
    block_length = min(choose_block_length(), config.validation_interval)
    # The features of a teacher or of the cache are too large to hold for many steps at once.
    if block_length == 1 or teacher or config.cached_batch_count:
        step_inputs = _iterate_step_inputs(trainer, sampler, start_step, run.directory, teacher)
        for step, (inputs, batch) in enumerate(step_inputs, start_step + 1):
            yield range(step, step + 1), trainer.run_step(inputs, batch, step)
        return
    cache = DeviceImageCache(sampler, block_length)
    blocks, prefetched_blocks = itertools.tee(
        split_into_blocks(
            start_step, config.step_count, config.validation_interval, cache.max_block_length
        )
    )
    for block, (images, batch) in zip(blocks, cache.iterate_blocks(prefetched_blocks), strict=True):
        steps = range(block.start + 1, block.stop + 1)
        yield steps, trainer.run_block(images, batch, steps, cache.max_block_length)


def _iterate_step_inputs(
    trainer: Trainer[Any],
    sampler: BatchSampler[Any],
    start_step: int,
    spill_directory: Path,
    teacher: BatchTransform | None = None,
) -> Iterator[tuple[Any, TrainingBatch[Any]]]:
    """Yield the images and the batch of each step after `start_step`.

    If `cached_batch_count` is set, the frozen layers' features replace the images: they are
    computed once for that many batches, which then repeat.
    """
    steps, period = range(start_step, sampler.config.step_count), sampler.config.cached_batch_count
    batch_indices = [step % period for step in steps[:period]] if period else steps
    computed_inputs = (
        (images, teacher(images, batch) if teacher else batch)
        for images, batch in DeviceImageCache(sampler).iterate_batches(batch_indices)
    )
    if not period:
        yield from computed_inputs
        return
    # The file is anonymous and ends with the process, so a stale or partial one is never read.
    with tempfile.SpooledTemporaryFile(get_feature_budget(), dir=str(spill_directory)) as cache:
        for index in range(len(steps)):
            if index < period:
                images, batch = next(computed_inputs)
                features = np.asarray(trainer.extract_features(images, batch), np.float16)
                leaves, structure = jax.tree.flatten((features, batch))
                with translate_write_errors(spill_directory):  # the position is at the end
                    entry_size = cache.write(b"".join(leaf.tobytes() for leaf in leaves))
                    cache.flush()
            cache.seek(index % period * entry_size)
            yield jax.tree.unflatten(
                structure,
                [np.ndarray(leaf.shape, leaf.dtype, cache.read(leaf.nbytes)) for leaf in leaves],
            )


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM to the end of the block, and yield the list of those received.

    A second SIGINT is not deferred.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) > 1 and signal_number == signal.SIGINT:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    original_handlers = {
        signal_number: signal.signal(signal_number, record_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and signal.getsignal(signal_number) != signal.SIG_IGN
    }
    try:
        yield received_signals
    finally:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
        if received_signals:
            signal.raise_signal(received_signals[0])
