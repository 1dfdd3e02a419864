import shutil
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import deeppose
from deeppose.cascade import apply_stages
from deeppose.data.splits import split_datasets
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.prediction.estimator import get_estimator
from deeppose.runtime.batching import run_batched
from deeppose.runtime.compilation import CompiledModule
from deeppose.runtime.devices import Devices, get_matmul_dtype, has_bfloat16, tune_process
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.step import Trainer


def test_one_and_four_devices_compute_equal_updates(
    synthetic_directory, tiny_overrides, rng, monkeypatch
):
    # SGD, because an adaptive optimiser would hide a wrongly scaled gradient.
    monkeypatch.setattr("deeppose.training.step.make_optimiser", lambda *_: optax.sgd(1.0))
    config = deeppose.load_recipe("demo", tiny_overrides | {"batch": 8}).stages[0]
    split = split_datasets([deeppose.load_dataset(synthetic_directory)], 3, 0)
    images, batch = PoseSampler(split, config, (0, 1)).load_batch(0)
    labelled_fractions = np.array([0, 0, 0.2, 0.3, 0.5, 1, 1, 1])  # the first device has no labels
    mask = rng.random((8, 14)) < labelled_fractions[:, None]
    batch = batch.replace(targets=batch.targets.replace(mask=mask))

    results = []
    for devices in (Devices(1), Devices(4)):
        context = BuildContext(jnp.float32, nnx.Rngs(0), devices.axis_name)
        network = PoseNetwork(config, 14, False, context)
        trainer = Trainer(network, devices, jax.random.key(0), compute_pose_losses)
        initial_weights = jax.tree.map(np.array, trainer.state.weights)
        losses = [
            trainer.run_step(trainer.extract_features(images, batch), batch, step)
            for step in range(3)
        ]
        updates = jax.tree.map(np.subtract, trainer.state.weights, initial_weights)
        assert updates.batch_stats and all(update.any() for update in jax.tree.leaves(updates))
        results.append(jax.tree.leaves((losses, updates)))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_padded_batches_match_unbatched_predictions(
    run_directory, synthetic_directory, monkeypatch
):
    monkeypatch.setattr("deeppose.runtime.batching.MAX_UNBATCHED_CPU_COUNT", 4)
    model = deeppose.load_model(run_directory)
    test = deeppose.load_dataset(synthetic_directory).test
    stages = [CompiledModule(stage, Devices(4)) for stage in model.cascade.make_stages()]
    batched = run_batched(partial(apply_stages, stages), test.files, test.boxes, devices=Devices(4))
    unbatched_poses = [
        get_estimator(model).estimate_poses([path], test.boxes[:1]).estimate.pose[0]
        for path in test.files
    ]
    assert len(unbatched_poses) == 31  # not a multiple of the batch size
    np.testing.assert_allclose(batched.outputs.pose, unbatched_poses, atol=0.02)


def test_training_uses_all_devices_and_resumes_on_one(
    synthetic_directory, tiny_overrides, run_directory, tmp_path, monkeypatch, caplog
):
    train = partial(deeppose.train, "demo", synthetic_directory, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_device_count", lambda: 4)
        with pytest.raises(deeppose.ConfigError, match="batch=8"):
            train(tiny_overrides | {"batch": 6})
        train(tiny_overrides)
    assert Devices.from_local_process().local_count == 1
    deeppose.load_model(tmp_path).first(1).save(tmp_path / "model.safetensors", force=True)
    shutil.rmtree(tmp_path / "checkpoints/stage2-step6")  # as if it had stopped at step 3
    train(tiny_overrides, resume=True)
    assert caplog.text.count("stage 2, step 3") == 1
    actual, expected = (
        deeppose.predict(synthetic_directory / "images/im0040.jpg", model, "image")[0]
        for model in (tmp_path, run_directory)
    )
    np.testing.assert_allclose(actual["keypoints"], expected["keypoints"], atol=0.5)


def test_auto_precision_follows_cpu_flags(tmp_path):
    for flags, expected in (("avx2 avx512f", False), ("avx512f avx512_bf16", True)):
        (path := tmp_path / flags).write_text(f"flags : {flags}")
        assert has_bfloat16(path) is expected
    assert not has_bfloat16(tmp_path / "missing")
    assert (get_matmul_dtype("auto") == jnp.bfloat16) == has_bfloat16()


@pytest.mark.parametrize(("core_count", "has_one_arena"), [(2, True), (16, False)])
def test_heap_has_one_arena_only_with_few_cores(monkeypatch, core_count, has_one_arena):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(core_count))
    monkeypatch.setattr("ctypes.CDLL", library := mock.Mock())
    tune_process.__wrapped__()  # it runs only once in a process
    assert (mock.call(-8, 1) in library().mallopt.call_args_list) == has_one_arena
