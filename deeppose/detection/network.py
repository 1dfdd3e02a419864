"""A backbone with a detection head. Each head maps tokens to boxes, and decodes them to pixels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.cascade import extract_frozen_features
from deeppose.config import StageConfig
from deeppose.data.images.pyramids import ImagePyramids
from deeppose.detection.outputs import CellBoxOutput, DetectorOutput, MainBoxOutput
from deeppose.geometry import (
    cell_centres,
    compute_initial_crop,
    denormalise_points,
    make_crop_transform,
)
from deeppose.networks.backbones.base import Backbone
from deeppose.networks.build_context import BuildContext
from deeppose.networks.heads.base import TokenLayout, compute_scales
from deeppose.networks.heads.token_mixer import HIDDEN_WIDTH, TokenMixer
from deeppose.networks.layers import Dense, gelu, set_matmul_precision
from deeppose.networks.mixture import Mixture, find_mode
from deeppose.networks.network import Network

# Mixture components this close, in crop widths and in log size, describe the same instance.
MODE_RADIUS = 0.15
INITIAL_SCORE_LOGIT = -3  # most cells are background

Tokens = Float[jax.Array, "batch cells width"]
CropTransforms = Float[jax.Array, "batch 1 2 3"]
ImageBoxes = Float[jax.Array, "batch 4"]


class MainBoxHead(TokenMixer):
    """Predicts one box for each image, as a mixture with a component for each cell (head=box)."""

    def __init__(
        self, config: StageConfig, backbone: Backbone, class_count: int, context: BuildContext
    ) -> None:
        super().__init__(config, backbone, 8, context)
        self.classifier = Dense(HIDDEN_WIDTH, class_count, context.dtype, context.rngs, gain=0)

    def __call__(self, tokens: Tokens) -> MainBoxOutput:
        x = self.mix_tokens(tokens, TokenLayout.from_single_crop(len(tokens)))
        anchors = cell_centres(*self.grid).reshape(-1, 2)
        offsets, log_sizes, raw_scales, logits, presence = jnp.split(
            self.output_projection(x)[:, None], [2, 4, 6, 7], axis=-1
        )
        means = jnp.concatenate([anchors + offsets / 4, log_sizes - 1], axis=-1)
        # One scale for the centre, and one for the size.
        scales = jnp.repeat(compute_scales(raw_scales) / np.array([8, 4]), 2, axis=-1)
        box = Mixture(2 * logits[..., 0], means, scales)
        # A smooth maximum: an instance is present if any one cell detects it.
        presence_logits = jax.nn.logsumexp(4 * presence[:, 0, :, 0], axis=1) - np.log(len(anchors))
        class_logits = jax.nn.softmax(box.logits) @ self.classifier(x)
        return MainBoxOutput(box, presence_logits, class_logits[:, 0])

    def decode_boxes(
        self, output: MainBoxOutput, crop_transforms: CropTransforms, image_boxes: ImageBoxes
    ) -> DetectorOutput:
        """Return the mode of each image's mixture, with leading shape (batch,)."""
        mode = find_mode(output.box, jnp.full(len(image_boxes), MODE_RADIUS))  # (batch, 1, 4)
        corners = mode[..., :2] + jnp.exp(mode[..., 2:]) * np.array([[-0.5], [0.5]])
        return DetectorOutput(
            jax.nn.sigmoid(output.presence_logits),
            denormalise_points(corners, crop_transforms),
            jax.nn.softmax(output.class_logits),
        )


class DetectorHead(TokenMixer):
    """Predicts for each cell the box of the instance whose centre is near it (head=detector)."""

    def __init__(
        self, config: StageConfig, backbone: Backbone, class_count: int, context: BuildContext
    ) -> None:
        super().__init__(config, backbone, 4, context)
        dtype, rngs = context.dtype, context.rngs
        self.local_layers = nnx.List(
            Dense(9 * HIDDEN_WIDTH, HIDDEN_WIDTH, dtype, rngs) for _ in range(2)
        )
        self.classifier = Dense(HIDDEN_WIDTH, 1 + class_count, dtype, rngs, gain=0)  # score first

    def __call__(self, tokens: Tokens) -> CellBoxOutput:
        (width, height), batch_size = self.grid, len(tokens)
        x = self.mix_tokens(tokens, TokenLayout.from_single_crop(batch_size))
        x = x.reshape(batch_size, height, width, HIDDEN_WIDTH)
        for layer in self.local_layers:  # 3x3 convolutions as matrix products, faster on a CPU
            padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
            shifted = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
            x += gelu(layer(jnp.concatenate(shifted, axis=-1)))
        x = x.reshape(batch_size, -1, HIDDEN_WIDTH)
        # In cells, from the cell's centre to each edge. Negative if it is just outside a thin box.
        edge_distances = jnp.exp(1.2 + self.output_projection(x).clip(max=4)) - 0.5
        offsets = edge_distances * np.array([-1, -1, 1, 1]) / np.tile(self.grid, 2)
        edges = np.tile(cell_centres(width, height).reshape(-1, 2), 2) + offsets
        logits = self.classifier(x)
        return CellBoxOutput(edges, logits[..., 0] + INITIAL_SCORE_LOGIT, logits[..., 1:])

    def decode_boxes(
        self, output: CellBoxOutput, crop_transforms: CropTransforms, image_boxes: ImageBoxes
    ) -> DetectorOutput:
        """Return every cell's box, clipped to its image, with leading shape (batch, cells)."""
        corners = output.edges.reshape(*output.score_logits.shape, 2, 2)
        corners = denormalise_points(corners, crop_transforms[:, None])
        origin, size = image_boxes[:, None, None, :2], image_boxes[:, None, None, 2:]
        return DetectorOutput(
            jax.nn.sigmoid(output.score_logits),
            corners.clip(origin, origin + size),
            jax.nn.softmax(output.class_logits),
        )


class DetectionNetwork(Network):
    """Maps images to scored boxes. `class_count` is 1 if it does not classify."""

    def __init__(self, config: StageConfig, class_count: int, context: BuildContext) -> None:
        super().__init__(config, context)
        head_type = DetectorHead if config.head.is_detector else MainBoxHead
        self.head: Any = head_type(config, self.backbone, class_count, context)

    @property
    def learns_scales(self) -> bool:
        return isinstance(self.head, MainBoxHead)

    def __call__(self, images: ImagePyramids, boxes: Float[jax.Array, "batch 4"]) -> DetectorOutput:
        """Detect instances in the region of each image that `boxes` gives as (x, y, w, h)."""
        crop_transforms = make_crop_transform(*compute_initial_crop(boxes, self.config.crop))
        features = extract_frozen_features(self, images, crop_transforms)
        output = self.apply_head(self.extract_tokens(features, crop_transforms))
        return self.head.decode_boxes(output, crop_transforms, boxes)

    def apply_head(self, tokens: Tokens) -> MainBoxOutput | CellBoxOutput:
        with set_matmul_precision(self.dtype):
            return self.head(tokens)
