"""Claim: the exported LSP model predicts the same joints as the model, to within half a pixel.

    python -m benchmarks.exported --data DATA

Compares both export formats with the model in float32, on LSP test images and on uncropped LSPET
images. Needs the `onnx` extra. Cost: about three minutes on two cores.
"""

import jax
import numpy as np
import onnxruntime

import deeppose
from deeppose.data.images.files import read_image, read_image_size
from deeppose.geometry import compute_distance
from deeppose.prediction.estimator import get_estimator
from experiments.common import make_parser, save_results

IMAGES_PER_DATASET, CANVAS_SIZE = 16, 640


def main() -> None:
    args = make_parser(__doc__).parse_args()
    lsp, lspet = (deeppose.load_dataset(args.data / name) for name in ("lsp", "lspet"))
    small_rows = np.flatnonzero(
        [max(read_image_size(path)) <= CANVAS_SIZE for path in lspet.train.files[:200]]
    )
    instances = deeppose.People.join(
        [
            lsp.test.take(np.arange(IMAGES_PER_DATASET)),
            lspet.train.take(small_rows[:IMAGES_PER_DATASET]),
        ]
    )
    estimator = get_estimator(deeppose.load_model("shipped:lsp", "float32"))
    expected = estimator.estimate_poses(instances.files, instances.boxes)

    for suffix in ("jax", "onnx"):
        deeppose.export("shipped:lsp", args.runs / f"exported.{suffix}", CANVAS_SIZE)
    content = bytearray((args.runs / "exported.jax").read_bytes())
    call_jax_export = jax.jit(jax.export.deserialize(content).call)
    session = onnxruntime.InferenceSession(args.runs / "exported.onnx")
    max_distances = {"jax": 0.0, "onnx": 0.0}
    for row, path in enumerate(instances.files):
        image, canvas = read_image(path), np.zeros((CANVAS_SIZE, CANVAS_SIZE, 3), np.uint8)
        canvas[: image.height, : image.width] = np.asarray(image)
        inputs = {
            "image": canvas,
            "size": np.array(image.size, np.int32),
            "box": expected.boxes[row],
        }
        poses = {"jax": call_jax_export(*inputs.values())[0], "onnx": session.run(None, inputs)[0]}
        for name, pose in poses.items():
            distances = compute_distance(pose, expected.estimate.pose[row, -1])
            max_distances[name] = float(np.max(np.append(distances, max_distances[name])))
    results = {"images": len(instances), "largest_gap_in_pixels": max_distances}
    print(save_results(__file__, results).read_text())


if __name__ == "__main__":
    main()
