"""The network of one stage, psi(x; theta) in the paper: a backbone followed by a head.

An instance's crops pass through three steps:

    features = network.apply_frozen_layers(crops, ...)   # never trained, so it can be cached
    tokens = network.extract_tokens(features, ...)       # the rest of the backbone
    output = network.apply_head(tokens, ...)

The backbone and the head work on *groups* of crops. A group holds all the crops of one instance,
or a single crop if the network `has_independent_crops`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int

from deeppose.config import StageConfig
from deeppose.errors import ConfigError
from deeppose.geometry import normalise_points
from deeppose.joint_names import match_joints
from deeppose.networks.backbones import BACKBONES
from deeppose.networks.build_context import BuildContext, make_abstract_context
from deeppose.networks.heads import HEADS
from deeppose.networks.heads.base import HeadSpec, PoseHead, TokenLayout
from deeppose.networks.layers import set_matmul_precision
from deeppose.networks.losses import apply_loss, build_loss_module
from deeppose.networks.pretrained import load_pretrained_weights
from deeppose.networks.scale_analysis import infer_learns_scales
from deeppose.networks.token_dropping import TokenDropping
from deeppose.skeleton import Skeleton

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])


class Network(nnx.Module):
    """A backbone that extracts tokens from crops. A subclass adds the head.

    Attributes:
        has_independent_crops: Whether each joint's crop is processed separately, as in the paper.
        cropped_joints: The indices of the joints whose crops form one group. It is empty in stage
            1, and if the crops are independent.
        token_dropping: The probes that drop tokens during inference, if the config asks for them.
    """

    head: Any
    has_independent_crops: bool = False
    cropped_joints: tuple[int, ...] = ()
    token_dropping: TokenDropping | None = None

    def __init__(self, config: StageConfig, context: BuildContext) -> None:
        self.config, self.dtype = config, context.dtype
        self.backbone = BACKBONES[config.backbone.name](config, context)
        if config.backbone.pretrained and not self.backbone.hub_file:
            raise ConfigError(
                f"backbone={config.backbone.name} has no pretrained weights; set pretrained=false"
            )

    @property
    def learns_scales(self) -> bool:
        """Whether training fits the scales of a pose head's output, which is then a density."""
        return isinstance(self.head, PoseHead) and self.head.learns_scales

    def select_crop_transforms(
        self, crop_transforms: Float[Any, "batch transforms 2 3"]
    ) -> Float[Any, "batch crops 2 3"]:
        """Remove the transforms of uncropped joints, which are located in other joints' crops."""
        is_complete = len(self.cropped_joints) in (0, crop_transforms.shape[1])
        return crop_transforms if is_complete else crop_transforms[:, np.array(self.cropped_joints)]

    def apply_frozen_layers(
        self,
        crops: Float[Any, "batch crops height width 3"],
        crop_transforms: Float[Any, "batch crops 2 3"],
    ) -> Float[Any, "batch groups ..."]:
        """Run the backbone's frozen layers on `crops`, whose values are from 0 to 1."""
        groups = crops.reshape(-1, 1, *crops.shape[2:]) if self.has_independent_crops else crops
        with set_matmul_precision(self.dtype):
            features = self.backbone.apply_frozen_layers(
                standardise_pixels(groups), self._compute_crop_centres(crop_transforms)
            )
        return features.reshape(len(crop_transforms), -1, *features.shape[1:])

    def extract_tokens(
        self,
        features: Float[Any, "batch _ ..."],
        crop_transforms: Float[Any, "batch transforms 2 3"],
        key: jax.Array | None = None,
    ) -> Float[jax.Array, "groups tokens width"]:
        """Run the backbone's trainable layers. A random `key` selects training mode."""
        features = features.reshape(-1, *features.shape[2:]).astype(jnp.float32)
        with set_matmul_precision(self.dtype):
            crop_centres = self._compute_crop_centres(self.select_crop_transforms(crop_transforms))
            return self.backbone(features, crop_centres, key)

    def _compute_crop_centres(
        self, crop_transforms: Float[Any, "batch crops 2 3"]
    ) -> Float[Any, "groups group_size 2"]:
        """Return each crop's centre, in the normalised coordinates of its group's first crop."""
        groups = (
            crop_transforms.reshape(-1, 1, 2, 3) if self.has_independent_crops else crop_transforms
        )
        return normalise_points(groups[..., 2], groups[:, :1])


class PoseNetwork(Network):
    """Maps each instance's crops to its joints, in the normalised coordinates of those crops.

    Args:
        config: The stage's settings.
        joints: The skeleton, or the number of joints.
        is_refinement: False for stage 1, which has one crop for all joints. True for a later
            stage, which has one crop per joint.
        context: The numerical type and the source of initial weights.
        learns_scales: The value that a stored model records. None infers it from the code of the
            head and the loss.
    """

    head: PoseHead

    def __init__(
        self,
        config: StageConfig,
        joints: Skeleton | int,
        is_refinement: bool,
        context: BuildContext,
        learns_scales: bool | None = None,
    ) -> None:
        super().__init__(config, context)
        names = joints.joints if isinstance(joints, Skeleton) else tuple(map(str, range(joints)))
        self.has_independent_crops = is_refinement and config.refinement.has_independent_crops
        if is_refinement and not self.has_independent_crops:
            uncropped = match_joints(names, config.refinement.uncropped_joints)
            self.cropped_joints = tuple(i for i in range(len(names)) if i not in uncropped)

        def make_head(learns_scales: bool, context: BuildContext) -> PoseHead:
            spec = HeadSpec(len(names), len(self.cropped_joints) or 1, learns_scales)
            return HEADS[config.head.name](config, self.backbone, spec, context)

        if learns_scales is None:
            learns_scales = infer_learns_scales(
                lambda: make_head(True, make_abstract_context(self.dtype)), self.backbone, config
            )
        self.head = make_head(learns_scales, context)
        self.loss: nnx.Module | None = nnx.data(None)
        if config.backbone.drops_tokens and not is_refinement:
            block_width = self.backbone.width // config.backbone.output_layer_count
            self.token_dropping = TokenDropping(
                config.backbone.token_keep_fractions, self.backbone.grid, block_width
            )

    def build_loss(self, context: BuildContext) -> None:
        """Add the loss as the submodule `loss`, if it is a module, so that training updates it.

        Prediction does not need it, so a stored model has none.
        """
        self.loss = build_loss_module(self.config, self.head.joint_count, context.rngs)

    def compute_loss(
        self, output: Any, targets: Float[Any, "batch joints 2"], joint_indices: Int[Any, "..."]
    ) -> Any:
        """Return the loss of each joint in the head's `output`, (batch, joints)."""
        joint_indices = jnp.broadcast_to(joint_indices, targets.shape[:2])
        return apply_loss(self.config, output, targets, self.loss, joint_indices)

    def __call__(
        self,
        features: Float[Any, "batch _ ..."],
        crop_transforms: Float[Any, "batch transforms 2 3"],
        joint_indices: Int[Any, "..."],
        key: jax.Array | None = None,
        tight_box_size: Float[Any, "batch 2"] | None = None,
    ) -> Any:
        """Run `extract_tokens` and `apply_head`. Tokens are dropped only outside training."""
        if self.token_dropping and key is None:
            with set_matmul_precision(self.dtype):
                tokens, kept_indices = self.token_dropping(self.backbone, features[:, 0])
        else:
            tokens, kept_indices = self.extract_tokens(features, crop_transforms, key), None
        return self.apply_head(
            tokens, crop_transforms, joint_indices, key, tight_box_size, kept_indices
        )

    def apply_head(
        self,
        tokens: Float[Any, "groups tokens width"],
        crop_transforms: Float[Any, "batch transforms 2 3"],
        joint_indices: Int[Any, "..."],
        key: jax.Array | None = None,
        tight_box_size: Float[Any, "batch 2"] | None = None,
        kept_indices: Int[Any, "groups tokens"] | None = None,
    ) -> Any:
        """Run the head, and return its output for `joint_indices`, (joints,) or (batch, joints).

        `TokenLayout` describes the last three parameters.
        """
        selected_transforms = self.select_crop_transforms(crop_transforms)
        origins = crop_centres = self._compute_crop_centres(selected_transforms)
        if selected_transforms is not crop_transforms:  # an uncropped joint also has an origin
            origins = normalise_points(crop_transforms[..., 2], selected_transforms[:, :1])
        layout = TokenLayout(crop_centres, origins, tight_box_size, key, kept_indices)
        # A head that reads several crops as one image works in the units of the first crop.
        reads_groups = self.cropped_joints and self.config.head.is_token_mixture
        if has_unequal_units := reads_groups and self.config.refinement.has_joint_sigmas:
            sizes = jnp.linalg.norm(crop_transforms[..., 0], axis=-1)
            sizes /= sizes[:, self.cropped_joints[0], None]
            layout = layout._replace(crop_sizes=sizes[:, np.array(self.cropped_joints)])
        with set_matmul_precision(self.dtype):
            output = self.head(tokens, layout)
        if has_unequal_units:
            sizes = sizes[:, :, None, None]
            output = output._replace(means=output.means / sizes, scales=output.scales / sizes)
        # A joint's crop yields outputs for all k joints, of which only its own joint's are used.
        row_indices = jnp.arange(len(jax.tree.leaves(output)[0])).reshape(len(crop_transforms), -1)
        return jax.tree.map(lambda leaf: leaf[row_indices, joint_indices], output)


def standardise_pixels(crops: Float[Any, "*shape 3"]) -> Float[Any, "*shape 3"]:
    """Standardise RGB values from 0 to 1 with ImageNet's channel statistics."""
    return (crops - IMAGENET_MEAN) / IMAGENET_STD


def initialise_backbone(network: Network) -> None:
    """Load the pretrained weights into a new network's backbone, if its config asks for them."""
    if network.config.backbone.pretrained:
        load_pretrained_weights(network.backbone)
