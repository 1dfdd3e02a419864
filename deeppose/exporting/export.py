"""Export of the whole cascade, from pixels to joints, as a `jax.export` or an ONNX file."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from PIL import Image

from deeppose.cascade import apply_stages
from deeppose.data.images.pyramids import LEVEL_COUNT, InMemoryImage
from deeppose.device_pyramids import build_pyramid
from deeppose.errors import ArgumentError, ModelError
from deeppose.models.loading import load_model
from deeppose.models.model import Model
from deeppose.networks.kernels import STANDARD_KERNELS, use_kernels
from deeppose.prediction.estimator import convert_skeleton, get_estimator
from deeppose.skeleton import Skeleton
from deeppose.utils.outputs import reserve_output

MIN_SIDE_LENGTH = 2 ** (LEVEL_COUNT - 1)
MAX_SIDE_LENGTH = 1216  # of the largest image that `predict` also reads at full resolution
TEST_IMAGE_HEIGHT = 256
ProgramInputs = dict[str, np.ndarray]  # by input name, in order: image, size and box
OUTPUT_TOLERANCES = {"joints": 0.25, "confidence": 0.01}  # by output name; joints are in pixels


def export(
    model: str | Path | None,
    out: str | Path,
    side: int = 1024,
    force: bool = False,
    joints: str | None = None,
) -> None:
    """Write a model's whole cascade as one program that runs without this package.

    The program takes `image` (side, side, 3) as uint8 with the pixels in its top-left corner, their
    `size` (width, height), and the initial `box` (x, y, w, h). It returns `joints` (k, 2) in pixels
    and `confidence` (k,). The file is written only if it matches the model on a test image.

    Args:
        model: A run directory, a model file, or a `shipped:` or `hf://` name. None is the default.
        out: The output file. Its suffix selects the format: `.jax` for `jax.export`, or `.onnx`,
            which needs the `onnx` extra.
        side: The side length of the program's square input, from 64 to 1216 pixels.
        force: Whether to replace an existing file that this function did not write.
        joints: The output skeleton, such as "lsp", "coco" or "all". By default it is the same as
            for `predict`.

    Example:
        ```python
        deeppose.export("runs/quick", "quick.onnx", side=512)
        ```
    """
    out = Path(out)
    if out.suffix not in (".jax", ".onnx"):
        raise ArgumentError(f"`out` must end in .jax or .onnx, got {out}")
    if not MIN_SIDE_LENGTH <= side <= MAX_SIDE_LENGTH:
        raise ArgumentError(f"`side` must be {MIN_SIDE_LENGTH} to {MAX_SIDE_LENGTH}, got {side}")
    if out.suffix == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise ArgumentError(
            "ONNX export needs the onnx extra; run pip install '.[onnx]' in deeppose's directory"
        )
    with reserve_output(out, "export", force, inputs=[model]) as manifest:
        assert manifest
        manifest.write_output(
            out, _build_verified_export(load_model(model, "float32"), out, side, joints)
        )


def _build_verified_export(model: Model, out: Path, side_length: int, joints: str | None) -> bytes:
    """Return the content of `out`, after comparing its outputs with the model's on a test image."""
    skeleton = model.select_output_skeleton(joints)
    image, inputs = _make_test_inputs(side_length)
    serialise_and_run = _export_jax if out.suffix == ".jax" else _export_onnx
    content, outputs = serialise_and_run(_make_program(model, skeleton), inputs)
    estimate = get_estimator(model).estimate_poses([image], inputs["box"][None]).estimate
    estimate = convert_skeleton(estimate, model.skeleton, skeleton)[0, -1]
    for (name, tolerance), expected, actual in zip(
        OUTPUT_TOLERANCES.items(), (estimate.pose, estimate.confidence), outputs, strict=True
    ):
        if not (difference := np.abs(expected - actual).max()) <= tolerance:  # also if it is NaN
            raise ModelError(
                f"{out} was not written: on a test image, its output '{name}' differed from the "
                f"model's by {difference:.2g}; try the other format, and please report this"
            )
    return content


def _make_test_inputs(side_length: int) -> tuple[InMemoryImage, ProgramInputs]:
    """Return a smooth random image, both as an estimator's input and as an exported program's."""
    height = min(side_length, TEST_IMAGE_HEIGHT)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    image = noise.resize((height * 3 // 4, height))
    canvas = np.zeros((side_length, side_length, 3), np.uint8)
    canvas[: image.height, : image.width] = np.asarray(image)
    return InMemoryImage("test image", image), {
        "image": canvas,
        "size": np.array(image.size, np.int32),
        "box": np.array([0, 0, *image.size], np.float32),
    }


def _make_program(model: Model, skeleton: Skeleton) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Return a pure function from an image, its size and a box to the last stage's output."""
    graph, state = nnx.split(model.cascade)

    def estimate_pose(
        image: jax.Array, size: jax.Array, box: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        weights = jax.lax.optimization_barrier(state)  # XLA is slow to fold such large constants
        stages = nnx.merge(graph, weights).make_stages()
        estimate = apply_stages(stages, build_pyramid(image, size, box), box[None])
        estimate = convert_skeleton(
            model.fill_missing_confidence(estimate), model.skeleton, skeleton
        )
        return estimate.pose[0, -1], estimate.confidence[0, -1]

    return estimate_pose


def _export_jax(program: Callable[..., Any], inputs: ProgramInputs) -> tuple[bytes, Any]:
    """Serialise `program` with `jax.export`. Return the bytes, and their outputs for `inputs`."""
    exported = jax.export.export(jax.jit(program), platforms=("cpu", "cuda", "tpu"))
    content = exported(*inputs.values()).serialize()
    return bytes(content), jax.export.deserialize(content).call(*inputs.values())


def _export_onnx(program: Callable[..., Any], inputs: ProgramInputs) -> tuple[bytes, Any]:
    """Serialise `program` as ONNX. Return the bytes, and their outputs for `inputs`."""
    import onnxruntime

    from deeppose.exporting.onnx_graph import convert_to_onnx

    with use_kernels(STANDARD_KERNELS):  # ONNX Runtime has its own convolutions
        jaxpr = jax.make_jaxpr(program)(*inputs.values())
    content = convert_to_onnx(jaxpr, list(inputs), list(OUTPUT_TOLERANCES)).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        return content, session.run(None, inputs)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        cause = str(error).partition("\n")[0]
        raise ModelError(f"ONNX Runtime cannot run this model ({cause}); export to .jax") from None
