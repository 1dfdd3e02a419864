"""Train a two-stage cascade end to end in a plain Optax loop, on synthetic figures.

python examples/own_loop.py OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from PIL import Image

import deeppose

CANVAS_SIZE, BATCH_SIZE = 224, 8


def load_arrays(people: deeppose.People) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the images, each in the corner of a grey canvas, with their boxes and poses."""
    images = np.full((len(people), CANVAS_SIZE, CANVAS_SIZE, 3), 128, np.uint8)
    boxes = np.zeros((len(people), 4), np.float32)
    for index, path in enumerate(people.files):
        with Image.open(path) as image:
            images[index, : image.height, : image.width], boxes[index, 2:] = image, image.size
    return images, boxes, people.poses


def compute_loss(model: deeppose.Model, batch: list[jax.Array], key: jax.Array) -> jax.Array:
    """Return the mean error of both stages, in units of the true torso diameter."""
    images, boxes, poses = batch
    stage_poses = model(images, boxes, key).stage_poses  # (batch, stages, joints, 2)
    diameters = deeppose.compute_torso_diameter(poses, boxes, model.skeleton)
    return (abs(stage_poses - poses[:, None]) / diameters[:, None, None, None]).mean()


@nnx.jit
def train_step(
    model: deeppose.Model, optimiser: nnx.Optimizer, batch: list[jax.Array], key: jax.Array
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(compute_loss)(model, batch, key)
    optimiser.update(model, gradients)
    return loss


def train_model(model: deeppose.Model, people: deeppose.People, step_count: int) -> list[float]:
    """Update `model` in place, and return the loss of each step."""
    schedule = optax.cosine_decay_schedule(0.01, step_count)
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    optimiser = nnx.Optimizer(model, transform, wrt=nnx.Param)
    arrays, rng, losses = load_arrays(people), np.random.default_rng(0), []
    for step in range(step_count):
        rows = rng.integers(len(people), size=BATCH_SIZE)
        batch = [array[rows] for array in arrays]
        losses.append(float(train_step(model, optimiser, batch, jax.random.key(step))))
        if step % 50 == 0:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if sys.argv[1:] else "own-loop")
    dataset = deeppose.load_dataset(deeppose.write_figures(output_directory / "figures"))
    model = deeppose.create_model("demo", dataset.skeleton, {"stages": 2})
    train_model(model, dataset.train, step_count=300)
    model.save(output_directory / "model.safetensors")
    for index, scores in enumerate(deeppose.evaluate(model, dataset)):
        print(f"stage {index + 1}: PDJ@0.2 {scores['pdj']['0.2']['mean']:.3f}")
