"""The fraction of this machine's matrix-product rate that training steps and the cascade reach.

    python -m benchmarks.utilisation --data DATA

Only the matrix products of the backbone's transformer blocks count as useful work; cropping,
softmax, the heads and the optimiser count as overhead. Run nothing else at the same time.
Cost: about two minutes on two cores.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import deeppose
from deeppose.config import StageConfig
from deeppose.data.splits import Split, split_datasets
from deeppose.estimate import Estimate
from deeppose.networks.backbones.dinov2 import DINOV2_SIZES, PATCH_SIZE
from deeppose.networks.build_context import BuildContext
from deeppose.networks.network import PoseNetwork
from deeppose.prediction.estimator import get_estimator
from deeppose.runtime.devices import Devices, get_matmul_dtype
from deeppose.training.pose_sampling import PoseSampler, compute_pose_losses
from deeppose.training.step import Trainer
from experiments.common import make_parser, measure_median_seconds, save_results

JOINT_COUNT, IMAGE_COUNT, MATRIX_SIZE = 14, 48, 2048
WIDTH, BLOCK_COUNT = DINOV2_SIZES["small"].width, DINOV2_SIZES["small"].block_count


def measure_peak_flops(dtype: Any) -> float:
    """Return the floating-point operations per second of one large matrix product."""
    matrix = jax.random.normal(jax.random.key(0), (MATRIX_SIZE, MATRIX_SIZE), dtype)
    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32))
    return 2 * MATRIX_SIZE**3 / measure_median_seconds(lambda: multiply(matrix, matrix))


def count_operations(config: StageConfig, is_training: bool) -> int:
    """Count the floating-point operations of the backbone's matrix products, for one instance."""
    crop_count = 1 if config.refinement.has_independent_crops else JOINT_COUNT
    backbone, (width, height) = config.backbone, config.crop.input_size
    token_count = 1 + crop_count * width * height // PATCH_SIZE**2
    linear, attention = 24 * token_count * WIDTH**2, 4 * token_count**2 * WIDTH
    adapters = 4 * token_count * backbone.lora_rank * 16 * WIDTH
    depth = backbone.depth or BLOCK_COUNT
    backward = (depth - backbone.frozen_block_count) * (linear + 2 * attention + adapters)
    return depth * (linear + attention) + is_training * backward


def measure_training_seconds(
    config: StageConfig, split: Split, is_refinement: bool, dtype: Any
) -> float:
    """Return the duration of a training step, divided by its batch size."""
    network = PoseNetwork(config, JOINT_COUNT, is_refinement, BuildContext(dtype, nnx.Rngs(0)))
    trainer = Trainer(network, Devices(1), jax.random.key(0), compute_pose_losses)
    labels = split.train
    previous = Estimate(labels.poses, labels.mask, labels.mask) if is_refinement else None
    images, batch = PoseSampler(split, config, (0, 1), previous).load_batch(0)
    seconds = measure_median_seconds(lambda: trainer.run_step(images, batch, 1))
    return seconds / config.batch_size


def main() -> None:
    args, dtype = make_parser(__doc__).parse_args(), get_matmul_dtype("auto")
    split = split_datasets([deeppose.load_dataset(args.data / "lsp")], IMAGE_COUNT, 0)
    peak_flops = {name: measure_peak_flops(jnp.dtype(name)) for name in ("float32", str(dtype))}

    def make_row(seconds_per_image: float, operation_count: int) -> dict[str, float]:
        flops = operation_count / seconds_per_image
        return {
            "images/s": 1 / seconds_per_image,
            "GFLOP/s": flops / 1e9,
            "share": flops / peak_flops[str(dtype)],
        }

    results = {
        f"a product in {name}": {"GFLOP/s": flops / 1e9} for name, flops in peak_flops.items()
    }
    for stage_number, config in enumerate(deeppose.load_recipe("quick").stages, 1):
        results[f"quick, stage {stage_number}, training"] = make_row(
            measure_training_seconds(config, split, stage_number > 1, dtype),
            count_operations(config, is_training=True),
        )
    model, instances = deeppose.load_model("shipped:lsp"), split.validation
    seconds = measure_median_seconds(
        lambda: get_estimator(model).estimate_poses(instances.files, instances.boxes), 3
    )
    # Flip averaging runs each stage twice.
    operation_count = 2 * sum(count_operations(config, False) for config in model.stage_configs)
    results["shipped cascade, from files to poses"] = make_row(
        seconds / IMAGE_COUNT, operation_count
    )
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
