"""PyTorch implementations of our networks, each holding our weights and one batch of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import torch
from flax import nnx
from torch.nn import functional

from deeppose.geometry import normalise_points
from deeppose.networks.backbones import alexnet, dinov2
from deeppose.networks.backbones.base import compute_token_positions, normalise_positions
from deeppose.networks.backbones.convolutional import ConvNorm
from deeppose.networks.heads.base import MIN_SCALE
from deeppose.networks.heads.token_mixer import ATTENTION_HEAD_COUNT, encode_positions
from deeppose.networks.network import PoseNetwork, standardise_pixels
from deeppose.networks.pretrained import get_variables
from deeppose.training.batch import TrainingBatch
from deeppose.training.pose_sampling import PoseTargets

LEARNING_RATE = 1e-5  # small, so that many steps on one batch stay finite


class TorchSetting(NamedTuple):
    dtype: torch.dtype  # of the activations, and of the weights when they are used
    autocast: bool = False
    memory_format: torch.memory_format = torch.contiguous_format


class TorchOutput(NamedTuple):
    """The joints' positions or, with `logits` and `scales`, the means of their mixtures."""

    means: torch.Tensor
    logits: torch.Tensor | None = None
    scales: torch.Tensor | None = None


SETTINGS_BY_PRECISION = {
    "float32": {"float32": TorchSetting(torch.float32)},
    "bfloat16": {
        "autocast": TorchSetting(torch.float32, autocast=True),
        "bfloat16": TorchSetting(torch.bfloat16),
    },
}


class TorchReference(ABC):
    """The weights, loss and optimiser of a reference. Trained weights are float32, as ours are."""

    memory_formats: ClassVar[dict[str, Any]] = {"": torch.contiguous_format}  # by name suffix

    def __init__(
        self,
        network: PoseNetwork,
        crops: jax.Array,
        batch: TrainingBatch[PoseTargets],
        setting: TorchSetting,
        device: str,
        is_training: bool,
    ) -> None:
        self.network, self.config = network, network.config
        self.backbone: Any = network.backbone
        self.setting, self.device, self.is_training = setting, device, is_training
        self.weights = {
            name: self._convert_weight(name, variable)
            for name, variable in get_variables(network).items()
        }
        self.targets = self.make_tensor(batch.targets.positions)
        self.mask = self.make_tensor(batch.targets.mask)
        self.prepare_inputs(standardise_pixels(crops), batch)
        self.params = [weight for weight in self.weights.values() if weight.requires_grad]
        self.optimisers = list(self._create_optimisers()) if is_training else []

    def _convert_weight(self, name: str, variable: nnx.Variable) -> torch.Tensor:
        weight = self.make_tensor(variable[...])
        if name.endswith(".kernel") and weight.ndim == 4:
            weight = weight.permute(3, 2, 0, 1).clone(memory_format=self.setting.memory_format)
        elif name.endswith((".kernel", ".up")):
            weight = weight.T.contiguous()
        if self.is_training and isinstance(variable, nnx.Param):
            return weight.requires_grad_()
        return weight if self.is_always_float32(name) else weight.to(self.setting.dtype)

    def _create_optimisers(self) -> Iterator[torch.optim.Optimizer]:
        params, name = self.params, self.config.optimiser.name
        if name == "muon":
            yield torch.optim.Muon([param for param in params if param.ndim == 2], LEARNING_RATE)
            params = [param for param in params if param.ndim != 2]
        optimiser_class = torch.optim.Adagrad if name == "adagrad" else torch.optim.Adam
        yield optimiser_class(params, LEARNING_RATE, fused=True)

    def is_always_float32(self, name: str) -> bool:
        """Return True if the weight `name` is used in float32 under every setting."""
        return False

    @abstractmethod
    def prepare_inputs(self, crops: jax.Array, batch: TrainingBatch[PoseTargets]) -> None:
        """Copy the inputs to the device, from standardised `crops` (batch, crops, H, W, 3)."""

    @abstractmethod
    def compute_output(self) -> TorchOutput:
        """Apply the network to the prepared inputs."""

    @abstractmethod
    def compute_joint_losses(self, output: TorchOutput) -> torch.Tensor:
        """Return the losses, with shape (batch, joints)."""

    def make_tensor(self, array: object) -> torch.Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self.device)

    def make_activations(self, array: object) -> torch.Tensor:
        return self.make_tensor(array).to(self.setting.dtype)

    def __getitem__(self, name: str) -> torch.Tensor:
        """Return the weight `name` in the dtype of the activations."""
        return self.weights[name].to(self.setting.dtype)

    def apply_dense(self, name: str, x: torch.Tensor) -> torch.Tensor:
        output = functional.linear(x, self[f"{name}.kernel"], self[f"{name}.bias"])
        if f"{name}.down" in self.weights:
            output = output + x @ self[f"{name}.down"].T @ self[f"{name}.up"].T
        return output

    def forward(self) -> TorchOutput:
        autocast = torch.autocast(self.device, torch.bfloat16, self.setting.autocast)
        with torch.inference_mode(not self.is_training), autocast:
            return self.compute_output()

    def compute_loss(self, output: TorchOutput) -> torch.Tensor:
        return (self.compute_joint_losses(output) * self.mask).sum() / self.mask.sum()

    def run_step(self) -> torch.Tensor:
        """Update the weights, and return the loss before the update, without synchronising."""
        loss = self.compute_loss(self.forward())
        loss.backward()
        if self.config.optimiser.name != "adagrad":
            torch.nn.utils.clip_grad_norm_(self.params, 1)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()
        return loss.detach()


class DinoReference(TorchReference):
    """DINOv2 with the `cells` head and the Laplace loss.

    Its position embeddings are precomputed, whereas our network computes them in every call.
    """

    def prepare_inputs(self, crops: jax.Array, batch: TrainingBatch[PoseTargets]) -> None:
        batch_size, patch_size, grid = len(crops), dinov2.PATCH_SIZE, self.backbone.grid
        transforms = self.network.select_crop_transforms(batch.crop_transforms)
        centres = normalise_points(transforms[..., 2], transforms[:, :1])
        origins = normalise_points(batch.crop_transforms[..., 2], transforms[:, :1])
        patches = crops.reshape(-1, patch_size, grid[0], patch_size * 3).swapaxes(1, 2)
        self.patches = self.make_activations(patches.reshape(batch_size, -1, patch_size**2 * 3))
        # The embedding of zero pixels is the position embedding plus the projection's bias.
        self.embeddings = self.make_activations(self.backbone.embedding(0 * crops, centres))
        positions = compute_token_positions(grid, centres)
        group_positions = normalise_positions(positions, centres).reshape(batch_size, -1, 2)
        self.fourier_features = self.make_activations(encode_positions(group_positions))
        self.anchors = self.make_tensor(
            positions.reshape(batch_size, 1, -1, 2) - origins[:, :, None]
        )
        self.cell_size = self.make_tensor(1 / np.array(grid))

    def apply_norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        scale, bias = self[f"{name}.scale"], self[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], scale, bias, 1e-6)

    def apply_block(self, name: str, x: torch.Tensor, head_count: int) -> torch.Tensor:
        qkv = self.apply_dense(f"{name}.qkv", self.apply_norm(f"{name}.norm1", x))
        qkv = qkv.unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
        attention = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        attention = self.apply_dense(f"{name}.out_proj", attention)
        x = torch.addcmul(x, self[f"{name}.layer_scale1"], attention)
        hidden = functional.gelu(
            self.apply_dense(f"{name}.fc1", self.apply_norm(f"{name}.norm2", x))
        )
        return torch.addcmul(
            x, self[f"{name}.layer_scale2"], self.apply_dense(f"{name}.fc2", hidden)
        )

    def compute_output(self) -> TorchOutput:
        tokens = functional.linear(self.patches, self["backbone.embedding.patch_projection.kernel"])
        layer_outputs = [self.embeddings + functional.pad(tokens, (0, 0, 1, 0))]
        for index, block in enumerate(self.backbone.blocks):
            name = f"backbone.blocks.{index}"
            layer_outputs.append(self.apply_block(name, layer_outputs[-1], block.head_count))
        selected = layer_outputs[::-2][: self.config.backbone.output_layer_count]
        x = torch.cat([self.apply_norm("backbone.norm", output[:, 1:]) for output in selected], 2)
        x = self.apply_dense("head.input_projection", x)
        x = x + self.apply_dense("head.position_projection", self.fourier_features)
        x = x + self["head.joint_embedding"] if "head.joint_embedding" in self.weights else x
        for index in range(self.config.head.layer_count):
            x = self.apply_block(f"head.blocks.{index}", x, ATTENTION_HEAD_COUNT)
        components = self.apply_dense("head.output_projection", self.apply_norm("head.norm", x))
        components = components.float().unflatten(2, (-1, 4)).transpose(1, 2)
        logits = 2 * components[..., 0]
        if "head.distance_penalty" in self.weights:
            logits = logits - self.weights["head.distance_penalty"] * self.anchors.norm(dim=-1)
        scales = MIN_SCALE + functional.softplus(2 * components[..., 3:] - 0.5)
        means = self.anchors + self.cell_size * components[..., 1:3]
        return TorchOutput(means, logits, self.cell_size * scales)

    def compute_joint_losses(self, output: TorchOutput) -> torch.Tensor:
        assert output.logits is not None and output.scales is not None
        residuals = (self.targets[:, :, None] - output.means).abs() / output.scales
        component_losses = (residuals + (2 * output.scales).log()).sum(-1)
        return -(output.logits.log_softmax(-1) - component_losses).logsumexp(-1)


class ConvolutionalReference(TorchReference):
    """A backbone that processes each crop independently, with `head=pooled` and L2 or smooth L1."""

    memory_formats = TorchReference.memory_formats | {", channels last": torch.channels_last}

    def prepare_inputs(self, crops: jax.Array, batch: TrainingBatch[PoseTargets]) -> None:
        images = self.make_activations(crops).flatten(0, 1).permute(0, 3, 1, 2)
        self.images = images.contiguous(memory_format=self.setting.memory_format)
        self.crop_indices = self.make_tensor(np.arange(len(images)).reshape(len(crops), -1)).long()
        self.joint_indices = self.make_tensor(batch.targets.joint_indices).long()

    @abstractmethod
    def extract_features(self, x: torch.Tensor) -> torch.Tensor:
        """Map images (crops, 3, H, W) to pooled features (crops, width)."""

    def compute_output(self) -> TorchOutput:
        x = self.extract_features(self.images)
        x = x / x.shape[1] ** 0.5 if self.config.head.scale_features else x
        joints = self.apply_dense("head.output_projection", x).float().unflatten(1, (-1, 2))
        return TorchOutput(joints[self.crop_indices, self.joint_indices])

    def compute_joint_losses(self, output: TorchOutput) -> torch.Tensor:
        if self.config.loss.name == "smooth-l1":
            return functional.smooth_l1_loss(output.means, self.targets, reduction="none").sum(-1)
        return (output.means - self.targets).square().sum(-1)


class AlexNetReference(ConvolutionalReference):
    def extract_features(self, x: torch.Tensor) -> torch.Tensor:
        for index, layer in enumerate(alexnet.CONVOLUTIONS):
            (top, bottom), (left, right) = jax.lax.padtype_to_pads(
                x.shape[2:], [layer.kernel_size] * 2, [layer.stride] * 2, "SAME"
            )
            if (top, left) != (bottom, right):  # `conv2d` pads only symmetrically
                x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
            name = f"backbone.convolutions.{index}"
            kernel, bias = self[f"{name}.kernel"], self[f"{name}.bias"]
            x = functional.conv2d(x, kernel, bias, layer.stride, (top, left)).relu_()
            if layer.has_response_norm:
                x = functional.local_response_norm(x, 5, alpha=5e-4, k=2)
            x = functional.max_pool2d(x, 3, 2) if layer.has_pooling else x
        x = x.permute(0, 2, 3, 1).flatten(1)
        for index in range(2):
            x = self.apply_dense(f"backbone.dense.{index}", x).relu_()
            x = functional.dropout(x, self.config.backbone.dropout_rate, self.is_training)
        return x


class ResNetReference(ConvolutionalReference):
    """A ResNet with no frozen blocks."""

    def is_always_float32(self, name: str) -> bool:
        return ".norm." in name

    def apply_conv_norm(self, name: str, layer: ConvNorm, x: torch.Tensor) -> torch.Tensor:
        kernel = self[f"{name}.conv.kernel"]
        x = functional.conv2d(x, kernel, None, layer.conv.strides, layer.conv.padding)
        norm = (self.weights[f"{name}.norm.{key}"] for key in ("mean", "var", "scale", "bias"))
        return functional.batch_norm(x, *norm, self.is_training)

    def extract_features(self, x: torch.Tensor) -> torch.Tensor:
        x = self.apply_conv_norm("backbone.stem", self.backbone.stem, x).relu_()
        x = functional.max_pool2d(x, 3, 2, 1)
        for index, block in enumerate(self.backbone.blocks):
            name = f"backbone.blocks.{index}"
            residual = self.apply_conv_norm(f"{name}.conv1", block.conv1, x).relu_()
            residual = self.apply_conv_norm(f"{name}.conv2", block.conv2, residual)
            if block.conv3:
                residual = self.apply_conv_norm(f"{name}.conv3", block.conv3, residual.relu_())
            x = self.apply_conv_norm(f"{name}.shortcut", block.shortcut, x) if block.shortcut else x
            x = residual.add_(x).relu_()
        return x.mean((2, 3))


REFERENCE_BY_BACKBONE: dict[str, type[TorchReference]] = {
    "dinov2-small": DinoReference,
    "alexnet": AlexNetReference,
    "resnet50": ResNetReference,
}


def make_references(
    network: PoseNetwork,
    crops: jax.Array,
    batch: TrainingBatch[PoseTargets],
    precision: str,
    device: str,
    is_training: bool,
) -> dict[str, TorchReference]:
    """Return a reference on `device` ("cpu" or "cuda") for each PyTorch setting of `precision`."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    reference_class = REFERENCE_BY_BACKBONE[network.config.backbone.name]
    return {
        name + suffix: reference_class(
            network,
            crops,
            batch,
            setting._replace(memory_format=memory_format),
            device,
            is_training,
        )
        for name, setting in SETTINGS_BY_PRECISION[precision].items()
        for suffix, memory_format in reference_class.memory_formats.items()
    }
