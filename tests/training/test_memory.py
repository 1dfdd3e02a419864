import jax
import numpy as np
import pytest
from flax import nnx

from deeppose import TrainingError, load_dataset, load_recipe, microbatching, register_backbone
from deeppose.cascade import Stage
from deeppose.data.splits import Split
from deeppose.estimate import Estimate
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.runtime.devices import Devices
from deeppose.training import memory
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.step import Trainer


class PatchEmbedding(nnx.Conv):
    def __call__(self, images, key):
        return super().__call__(images)


@pytest.fixture(scope="module")
def network():
    """A refinement network without BatchNorm, whose crops are processed jointly."""
    register_backbone("patches", lambda rngs: PatchEmbedding(3, 4, (8, 8), 8, rngs=rngs))
    settings = {"backbone": "patches", "size": 8, "batch": 4, "head": "cells", "head_layers": 0}
    settings |= {"context": "pose", "loss": "laplace", "optimiser": "adagrad"}
    config = load_recipe("demo", settings).stages[1]
    network = PoseNetwork(config, 14, True, BuildContext(np.float32, nnx.Rngs(0)))
    noise = np.random.default_rng(0).standard_normal((128, 56), np.float32)
    network.head.output_projection.kernel[...] += 0.01 * noise
    return network


@pytest.mark.slow
def test_microbatches_give_the_result_of_the_full_batch(network, synthetic_directory, monkeypatch):
    dataset = load_dataset(synthetic_directory)
    instances = dataset.train.take(np.arange(4))
    instances.mask[0, 3:] = False  # so that the microbatches have unequal weights
    split = Split(dataset.skeleton, instances, instances, np.ones(4))
    previous = Estimate(instances.poses + 3, np.ones((4, 14)), np.ones((4, 14)))
    images, batch = PoseSampler(split, network.config, (0, 2), previous).load_batch(0)
    results = []
    monkeypatch.setattr(microbatching, "MAX_CROPS_PER_MICROBATCH", 2 * 14)
    for max_crops in 4 * 14, 2 * 14:
        monkeypatch.setattr(microbatching, "MAX_CROPS_PER_BATCH", max_crops)
        trainer = Trainer(network, Devices(1), jax.random.key(0), compute_pose_losses)
        loss = trainer.run_step(trainer.extract_features(images, batch), batch, 1)
        stage = Stage(dataset.skeleton, network, False)
        estimate = jax.jit(stage.__call__)(images, np.ones((4, 4)), previous)
        # Adagrad's state is the squared gradient.
        results.append(jax.tree.leaves([loss, trainer.state.optimiser_state, estimate]))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7)


def test_stage_above_the_memory_limit_is_rejected(network, monkeypatch):
    memory.check_memory(network, Devices(1))
    monkeypatch.setattr(memory, "get_memory_limit", lambda devices: 5e8)
    with pytest.raises(TrainingError, match=r"1\.0 GB.*0\.5 GB"):
        memory.check_memory(network, Devices(1))


def test_cgroup_limit_is_read_from_an_ancestor_group(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("6000000000\n")
    assert memory._read_cgroup_limits(tmp_path / "cgroup", tmp_path) == [6 * 10**9]
