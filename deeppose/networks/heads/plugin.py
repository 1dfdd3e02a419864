"""The adapter that gives a user's module the interface of a pose head."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from deeppose.config import StageConfig
from deeppose.errors import ConfigError, PluginError
from deeppose.networks.backbones.base import Backbone, ModuleFactory, build_plugin_module
from deeppose.networks.build_context import BuildContext
from deeppose.networks.heads.base import HeadSpec, Keypoints, PoseHead, TokenLayout
from deeppose.networks.mixture import Mixture


class PluginHead(PoseHead):
    """Calls a module from `register_head` on each crop's feature map.

    Positions, or a `Mixture` whose arrays broadcast, become a full-size `Mixture`. If the module
    has a `decode` method, its other outputs are left unchanged.
    """

    def __init__(
        self,
        make_module: ModuleFactory,
        config: StageConfig,
        backbone: Backbone,
        spec: HeadSpec,
        context: BuildContext,
    ) -> None:
        super().__init__(spec)
        self.config, self.map_shape = config.head, (*backbone.grid[::-1], backbone.width)
        self.module = build_plugin_module(
            make_module, config, context, self.map_shape, spec.joint_count
        )
        self.has_own_decoding = hasattr(self.module, "decode")
        if self.has_own_decoding and config.head.predicts_presence:
            raise ConfigError(f"head={config.head.name} has its own decode; set presence=false")

    def __call__(self, tokens: Float[jax.Array, "groups tokens width"], layout: TokenLayout) -> Any:
        output = self.module(tokens.reshape(-1, *self.map_shape), layout.key)
        batch_shape = len(tokens) * self.crop_count, self.joint_count
        if isinstance(output, jax.Array) and output.shape == (*batch_shape, 2):
            output = Mixture(jnp.zeros((*batch_shape, 1)), output[:, :, None], jnp.ones(()))
        if isinstance(output, Mixture) and output.logits.shape[:-1] == batch_shape:
            return self._broadcast_mixture(output)
        leading_shapes = {jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(output)}
        if not self.has_own_decoding or leading_shapes != {batch_shape}:
            raise PluginError(
                f"a head must return positions (N, {self.joint_count}, 2), a Mixture with logits "
                f"(N, {self.joint_count}, M), or, if it has a decode method, any arrays "
                f"(N, {self.joint_count}, ...)"
            )
        return output

    def _broadcast_mixture(self, output: Mixture) -> Mixture:
        shape = output.logits.shape  # the other arrays may be shared between joints or instances
        means, scales = (jnp.broadcast_to(x, (*shape, 2)) for x in (output.means, output.scales))
        if not self.config.predicts_presence or output.presence is None:
            return Mixture(output.logits, means, scales)
        return Mixture(output.logits, means, scales, jnp.broadcast_to(output.presence, shape))

    def decode_keypoints(self, output: Any) -> Keypoints:
        keypoints, shape = self.module.decode(output), jax.tree.leaves(output)[0].shape[:2]
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(keypoints)]
        if not isinstance(keypoints, tuple | list) or shapes != [(*shape, 2), shape]:
            raise PluginError(
                f"the decode method of head={self.config.name} returned the shapes {shapes}; "
                "return positions (N, joints, 2) and confidences (N, joints)"
            )
        return jnp.asarray(keypoints[0], jnp.float32), jnp.asarray(keypoints[1], jnp.float32)
