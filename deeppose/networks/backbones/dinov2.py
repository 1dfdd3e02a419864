"""DINOv2 (Oquab et al. 2023), extended to read a group of crops as one sequence."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.errors import ConfigError
from deeppose.geometry import cell_centres
from deeppose.networks.backbones.base import (
    Backbone,
    CropCentres,
    CropGroups,
    Features,
    HubFile,
    Tokens,
    compute_token_positions,
    normalise_positions,
    reject_unsupported_settings,
    resolve_depth,
)
from deeppose.networks.build_context import BuildContext
from deeppose.networks.layers import (
    ATTENTION_HEAD_WIDTH,
    Dense,
    TransformerBlock,
    freeze_module,
    make_layer_norm,
    multiply_matrices,
)


class DinoV2Size(NamedTuple):
    width: int
    block_count: int
    mlp_width: int
    has_swiglu: bool = False


DINOV2_SIZES = {
    "small": DinoV2Size(384, 12, 1536),
    "base": DinoV2Size(768, 12, 3072),
    "large": DinoV2Size(1024, 24, 4096),
    "giant": DinoV2Size(1536, 40, 4096, has_swiglu=True),
}
PATCH_SIZE = 14
DROP_INTERVAL = 2  # `TokenDropping` drops tokens before every second block, starting with the first
TABLE_SIZE = 37  # the number of rows, and of columns, in the position embedding

# The hub's layers that make up each linear layer of a block.
_HUB_LAYERS = {
    "qkv": [f"attention.attention.{name}" for name in ("query", "key", "value")],
    "out_proj": ["attention.output.dense"],
    "fc1": ["mlp.fc1"],
    "fc2": ["mlp.fc2"],
}
_HUB_SWIGLU_LAYERS = _HUB_LAYERS | {"fc1": ["mlp.weights_in"], "fc2": ["mlp.weights_out"]}


class PatchEmbedding(nnx.Module):
    """Maps a group of crops to a class token followed by one token per patch.

    Each patch has the position embedding of its location within the whole group.
    """

    def __init__(self, width: int, context: BuildContext) -> None:
        self.patch_projection = Dense(PATCH_SIZE**2 * 3, width, context.dtype, context.rngs)
        self.position_embedding = nnx.Param(
            0.02 * context.rngs.params.normal((TABLE_SIZE, TABLE_SIZE, width))
        )
        self.class_token = nnx.Param(jnp.zeros((1, 1, width)))

    def __call__(self, crops: CropGroups, crop_centres: CropCentres) -> Tokens:
        group_count, crop_count, height, width, _ = crops.shape
        rows, columns = height // PATCH_SIZE, width // PATCH_SIZE
        patches = crops.reshape(group_count, crop_count, rows, PATCH_SIZE, columns, PATCH_SIZE * 3)
        tokens = self.patch_projection(
            patches.swapaxes(3, 4).reshape(*patches.shape[:3], columns, -1)
        )
        if crop_count == 1:  # every group then has the same positions, so one look-up is enough
            crop_centres = jnp.zeros((1, 1, 2))
        positions = compute_token_positions((columns, rows), crop_centres)
        tokens += self._interpolate_embedding(normalise_positions(positions, crop_centres))
        tokens = tokens.reshape(group_count, -1, tokens.shape[-1])
        class_tokens = jnp.broadcast_to(self.class_token[...], (group_count, 1, tokens.shape[-1]))
        return jnp.concatenate([class_tokens, tokens], axis=1)

    def _interpolate_embedding(
        self, positions: Float[Any, "groups crops rows columns 2"]
    ) -> Float[jax.Array, "groups crops rows columns channels"]:
        x_weights, y_weights = map(
            _compute_bicubic_weights, (positions[:, :, 0, :, 0], positions[:, :, :, 0, 1])
        )
        weights = y_weights[:, :, :, None, :, None] * x_weights[:, :, None, :, None, :]
        table = self.position_embedding[...].reshape(TABLE_SIZE**2, -1)
        embeddings = multiply_matrices(
            weights.reshape(-1, TABLE_SIZE**2), table, self.patch_projection.dtype
        )
        return embeddings.reshape(*positions.shape[:-1], -1)

    def resample_position_embedding(self, grid: tuple[int, int]) -> None:
        """Rebuild the position embedding from its values on `grid`, so that it suits other grids.

        Training at one input size updates only the entries that are read at that size.
        """
        positions = jnp.asarray(cell_centres(*grid))
        x_weights, y_weights = map(
            _compute_bicubic_weights, (positions[0, :, 0], positions[:, 0, 1])
        )
        samples = jnp.einsum("yi,xj,ijc->yxc", y_weights, x_weights, self.position_embedding[...])
        self.position_embedding.set_value(
            jax.image.resize(samples, self.position_embedding.shape, "cubic")
        )


class DinoV2(Backbone):
    """A vision transformer, whose blocks can be frozen, adapted with LoRA, or pruned."""

    unused_hub_prefixes = ("embeddings.mask_token",)

    def __init__(
        self, size: DinoV2Size, hub_file: HubFile, config: StageConfig, context: BuildContext
    ) -> None:
        reject_unsupported_settings(config, "rank", "taps", "attention_heads", "hidden")
        self.size, self.hub_file = size, hub_file
        self.config, (width, height) = config.backbone, config.crop.input_size
        if width % PATCH_SIZE or height % PATCH_SIZE:
            raise ConfigError(f"size={[width, height]}: dinov2 needs multiples of {PATCH_SIZE}")
        depth = resolve_depth(self.config, size.block_count)
        max_head_count = size.width // ATTENTION_HEAD_WIDTH
        if (
            self.config.attention_head_count > max_head_count
            or self.config.mlp_width > size.mlp_width
        ):
            raise ConfigError(
                f"backbone={self.config.name} needs attention_heads <= {max_head_count} and "
                f"hidden <= {size.mlp_width}; reduce them"
            )
        max_fraction_count = math.ceil(depth / DROP_INTERVAL)
        if (fraction_count := len(self.config.token_keep_fractions)) > max_fraction_count:
            raise ConfigError(
                "keep_tokens takes one fraction for every second block, so at most "
                f"{max_fraction_count}, got {fraction_count}"
            )
        if depth - 2 * (self.config.output_layer_count - 1) < self.config.frozen_block_count:
            raise ConfigError(
                f"taps={self.config.output_layer_count} includes frozen blocks; reduce it"
            )
        self.grid = width // PATCH_SIZE, height // PATCH_SIZE
        self.width, self.learns_embedding = (
            size.width * self.config.output_layer_count,
            not self.config.pretrained,
        )

        self.embedding = PatchEmbedding(size.width, context)
        self.blocks = nnx.List(
            TransformerBlock(
                size.width,
                self.config.attention_head_count or max_head_count,
                context.dtype,
                context.rngs,
                self.config.mlp_width or size.mlp_width,
                size.has_swiglu,
            )
            for _ in range(depth)
        )
        self.norm = make_layer_norm(size.width, context.rngs)

        if self.config.pretrained:
            freeze_module(self.embedding)
        for index, block in enumerate(self.blocks):
            if index < self.config.frozen_block_count or self.config.lora_rank:
                freeze_module(block)
            if index >= self.config.frozen_block_count and self.config.lora_rank:
                block.add_adapter(self.config.lora_rank, context.rngs)

    def apply_frozen_layers(self, crops: CropGroups, crop_centres: CropCentres) -> Features:
        if self.learns_embedding:
            return crops
        tokens = self.embedding(crops, crop_centres)
        for block in self.blocks[: self.config.frozen_block_count]:
            tokens = block(tokens)
        return tokens

    def __call__(
        self, features: Features, crop_centres: CropCentres, key: jax.Array | None
    ) -> Tokens:
        return self.concatenate_layer_outputs(self.compute_layer_outputs(features, crop_centres))

    def compute_layer_outputs(
        self, features: Features, crop_centres: CropCentres
    ) -> list[jax.Array]:
        """Return the input of the first trainable block, and then the output of each."""
        outputs = [self.embedding(features, crop_centres) if self.learns_embedding else features]
        for block in self.blocks[self.config.frozen_block_count :]:
            outputs.append(block(outputs[-1]))
        return outputs

    def concatenate_layer_outputs(self, outputs: list[jax.Array]) -> Tokens:
        """Concatenate the patch tokens of every second layer's output, starting from the last."""
        return jnp.concatenate(
            [
                self.norm(tokens[:, 1:])
                for tokens in outputs[::-2][: self.config.output_layer_count]
            ],
            axis=-1,
        )

    @classmethod
    def convert_weights(cls, hub_weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        pop = hub_weights.pop
        positions = pop("embeddings.position_embeddings")  # the class token's comes first
        kernel = pop("embeddings.patch_embeddings.projection.weight")  # (outputs, inputs, y, x)
        weights = {
            "embedding.patch_projection.kernel": kernel.transpose(2, 3, 1, 0).reshape(
                -1, len(kernel)
            ),
            "embedding.patch_projection.bias": pop("embeddings.patch_embeddings.projection.bias"),
            "embedding.position_embedding": positions[0, 1:].reshape(TABLE_SIZE, TABLE_SIZE, -1),
            "embedding.class_token": pop("embeddings.cls_token") + positions[:, :1],
            "norm.scale": pop("layernorm.weight"),
            "norm.bias": pop("layernorm.bias"),
        }
        has_swiglu = "encoder.layer.0.mlp.weights_in.weight" in hub_weights
        for index in range(sum(key.endswith(".norm1.weight") for key in hub_weights)):
            path, source = f"blocks.{index}", f"encoder.layer.{index}"
            for name, hub_layers in (_HUB_SWIGLU_LAYERS if has_swiglu else _HUB_LAYERS).items():
                weights[f"{path}.{name}.kernel"] = np.vstack(
                    [pop(f"{source}.{layer}.weight") for layer in hub_layers]
                ).T
                weights[f"{path}.{name}.bias"] = np.hstack(
                    [pop(f"{source}.{layer}.bias") for layer in hub_layers]
                )
            for suffix in "12":
                weights[f"{path}.norm{suffix}.scale"] = pop(f"{source}.norm{suffix}.weight")
                weights[f"{path}.norm{suffix}.bias"] = pop(f"{source}.norm{suffix}.bias")
                weights[f"{path}.layer_scale{suffix}"] = pop(
                    f"{source}.layer_scale{suffix}.lambda1"
                )
        return weights


def _compute_bicubic_weights(positions: Float[Any, "*shape"]) -> Float[jax.Array, "*shape entries"]:
    """Return the weights that interpolate one axis of the table at `positions`, from -0.5 to 0.5.

    This is Keys' cubic kernel with a = -0.75, as in PyTorch.
    """
    coordinates, a = (positions + 0.5) * TABLE_SIZE - 0.5, -0.75
    weights = jnp.zeros((*coordinates.shape, TABLE_SIZE))
    for index in (jnp.floor(coordinates) + offset for offset in (-1, 0, 1, 2)):
        d = jnp.abs(coordinates - index)
        tap = jnp.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
        weights += tap[..., None] * jax.nn.one_hot(
            index.clip(0, TABLE_SIZE - 1).astype(int), TABLE_SIZE
        )
    return weights
