"""Claim: each backbone gives the outputs of its reference implementation in timm or Transformers.

    python -m benchmarks.reference_backbones [BACKBONE ...]

Needs the `peers` extra, 3 GB of downloads and about five minutes. Records each backbone's largest
difference as a fraction of its largest output, and fails if that exceeds 1e-3 in float32. The
bfloat16 figure is for the kernels that accelerators use. Also saves samples of the references'
outputs, which the tests use as expected values.
"""

import argparse
import json
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from deeppose.config import StageConfig
from deeppose.networks.backbones import BACKBONES
from deeppose.networks.backbones.base import Backbone
from deeppose.networks.build_context import make_abstract_context
from deeppose.networks.kernels import STANDARD_KERNELS, use_kernels
from deeppose.networks.pretrained import WEIGHTS_FILE, get_variables, load_pretrained_weights
from experiments.common import load_saved_results, save_results

SAMPLE_PATH = Path(__file__).parents[1] / "tests/networks/reference_samples.json"
# On IMAGES, Transformers' own DINOv2-base differs by 1.4e-4 between float32 and float64.
FLOAT32_TOLERANCE = 1e-3
IMAGES = np.random.RandomState(0).normal(size=(2, 140, 98, 3)).astype(np.float32)

PRETRAINED_BACKBONES = (
    "dinov2-small",
    "dinov2-base",
    "dinov2-large",
    "resnet18",
    "timm/resnet34.a1_in1k",
    "resnet50",
    "microsoft/resnet-18",
    "microsoft/resnet-50",
    "timm/convnext_atto.d2_in1k",
    "vgg16",
)
# The architectures that are checked with random weights, and their `depth`. A truncated
# convolutional network has its first level and one block of the second.
RANDOM_BACKBONE_DEPTHS = {
    "dinov2-giant": 1,
    "timm/resnet101.a1_in1k": 0,
    "microsoft/resnet-26": 3,
    "timm/convnext_tiny.fb_in1k": 4,
    "timm/convnextv2_atto.fcmae": 3,
}
TRANSFORMERS_CONFIGS: dict[str, dict[str, Any]] = {
    "facebook/dinov2-giant": {
        "model_type": "dinov2",
        "hidden_size": 1536,
        "num_attention_heads": 24,
        "num_hidden_layers": 1,
        "image_size": 518,
        "use_swiglu_ffn": True,
    },
    "microsoft/resnet-26": {"model_type": "resnet", "depths": [2, 1], "hidden_sizes": [256, 512]},
}

HubWeights = dict[str, np.ndarray]


def make_random_weights(shapes: Mapping[str, Sequence[int]]) -> HubWeights:
    """Return reproducible weights in PyTorch's layout, none of which is an identity or zero."""
    weights = {}
    for key, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(key.encode())).random(tuple(shape), np.float32)
        if len(shape) > 1:  # a kernel, with a variance of 1 / fan-in
            values = (values - 0.5) * (12 / np.prod(shape[1:]).item()) ** 0.5
        else:
            values += -0.5 if key.endswith(("bias", "mean")) else 0.5
        weights[key] = np.asarray(values, np.float32)
    return weights


def build_backbone(name: str, dtype: str = "float32", depth: int = 0) -> Backbone:
    """Return an abstract backbone for `IMAGES`."""
    settings = {"backbone": name, "size": IMAGES.shape[2:0:-1], "frozen": 1, "depth": depth}
    config = StageConfig.from_settings(settings)
    return nnx.eval_shape(lambda: BACKBONES[name](config, make_abstract_context(jnp.dtype(dtype))))


def compute_tokens(backbone: Backbone, random_weights: HubWeights | None) -> np.ndarray:
    """Load `random_weights` into `backbone`, or else its pretrained ones, and run it on IMAGES."""
    if random_weights:
        weights = backbone.convert_weights(dict(random_weights))
        for path, variable in get_variables(backbone).items():
            variable.set_value(weights[path])
    else:
        load_pretrained_weights(backbone)
    centres = np.zeros((len(IMAGES), 1, 2), np.float32)
    apply_backbone = nnx.jit(
        lambda module, crops: module(module.apply_frozen_layers(crops, centres), centres, None)
    )
    with jax.default_matmul_precision("highest"):
        return np.asarray(apply_backbone(backbone, IMAGES[:, None]))


def sample_tokens(tokens: np.ndarray) -> np.ndarray:
    return tokens[:, ::23, :: tokens.shape[-1] // 6]


def run_transformers_reference(
    backbone: Any, images: Any, is_random: bool
) -> tuple[Any, HubWeights | None]:
    """Return the reference's tokens for `images` (NCHW), and its weights if `is_random`."""
    import transformers

    (repository, revision), weights = backbone.hub_file, None
    if is_random:  # through a file, whose keys differ from those of the model in memory
        config = transformers.AutoConfig.for_model(**TRANSFORMERS_CONFIGS[repository])
        is_classifier = config.model_type == "resnet"
        model_type = (
            transformers.AutoModelForImageClassification
            if is_classifier
            else transformers.AutoModel
        )
        with tempfile.TemporaryDirectory() as directory:
            model_type.from_config(config).save_pretrained(directory)
            stored = safetensors.numpy.load_file(path := Path(directory, WEIGHTS_FILE))
            weights = make_random_weights({key: array.shape for key, array in stored.items()})
            safetensors.numpy.save_file(weights, path, {"format": "pt"})
            model = transformers.AutoModel.from_pretrained(directory)
    else:
        model = transformers.AutoModel.from_pretrained(repository, revision=revision)
    output = model.eval()(images).last_hidden_state
    return output[:, 1:] if output.ndim == 3 else output.flatten(2).transpose(1, 2), weights


def run_timm_reference(
    backbone: Any, images: Any, is_random: bool
) -> tuple[Any, HubWeights | None]:
    """Return the reference's tokens for `images` (NCHW), and its weights if `is_random`."""
    import timm
    import torch

    (repository, revision), weights = backbone.hub_file, None
    if is_random:
        model = timm.create_model(repository.removeprefix("timm/"), num_classes=0)
        if "convnext" in repository:
            del model.stages[2:], model.stages[1].blocks[1:]
        weights = make_random_weights({key: x.shape for key, x in model.state_dict().items()})
        model.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    else:
        model = timm.create_model(f"hf-hub:{repository}@{revision}", pretrained=True)
    if "vgg" in repository:
        model.features = model.features[:-1]  # ours ends before the last pooling layer
    tokens = model.eval().forward_features(images).flatten(2).transpose(1, 2)
    if "convnext" in repository:  # ours standardises its tokens
        tokens = torch.nn.functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)
    return tokens, weights


def compare_backbone(name: str, samples: dict[str, Any]) -> dict[str, Any]:
    """Return the row of results for the backbone `name`, and update its entry in `samples`."""
    import torch

    is_random, depth = name in RANDOM_BACKBONE_DEPTHS, RANDOM_BACKBONE_DEPTHS.get(name, 0)
    backbone = build_backbone(name, depth=depth)
    assert backbone.hub_file
    library = "timm" if backbone.hub_file.repository.startswith("timm/") else "transformers"
    run_reference = run_timm_reference if library == "timm" else run_transformers_reference
    with torch.no_grad():
        images = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
        output, weights = run_reference(backbone, images, is_random)
    expected = output.numpy()
    float32_tokens = compute_tokens(backbone, weights)
    with use_kernels(STANDARD_KERNELS):
        bfloat16_tokens = compute_tokens(build_backbone(name, "bfloat16", depth), weights)
    float32_error, bfloat16_error = (
        float(np.abs(tokens - expected).max() / np.abs(expected).max())
        for tokens in (float32_tokens, bfloat16_tokens)
    )
    if not float32_error <= FLOAT32_TOLERANCE:
        raise SystemExit(f"{name} differs from its reference by {float32_error:.1e}")
    if depth or name == "dinov2-small":
        samples[name] = {
            "shapes": {key: array.shape for key, array in (weights or {}).items()},
            "tokens": sample_tokens(expected).astype(float).round(5).tolist(),
        }
    return {
        "backbone": f"{name}, depth={depth}" if depth else name,
        "reference": f"{library} {version(library)}",
        "weights": "random" if is_random else "pretrained",
        "float32_ppm": 1e6 * float32_error,
        "bfloat16_percent": 100 * bfloat16_error,
    }


def main() -> None:
    names = [*PRETRAINED_BACKBONES, *RANDOM_BACKBONE_DEPTHS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=names)
    samples = json.loads(SAMPLE_PATH.read_text()) if SAMPLE_PATH.exists() else {}
    saved_rows = load_saved_results(__file__).get("backbones", [])
    rows = {row["backbone"].partition(",")[0]: row for row in saved_rows}
    for name in parser.parse_args().backbones:
        rows[name] = compare_backbone(name, samples)
        print(rows[name], flush=True)
        save_results(__file__, {"backbones": [rows[key] for key in names if key in rows]})
        SAMPLE_PATH.write_text(json.dumps(samples) + "\n")


if __name__ == "__main__":
    main()
