"""The built-in backbones, and the architecture of each supported repository on huggingface.co.

The name alone determines the architecture, so building a network needs no download.
"""

import re
from collections.abc import Callable
from functools import partial

from deeppose.errors import PluginError, format_suggestion
from deeppose.networks.backbones.alexnet import AlexNet
from deeppose.networks.backbones.base import Backbone, HubFile
from deeppose.networks.backbones.convnext import CONVNEXT_SIZES, ConvNeXt
from deeppose.networks.backbones.dinov2 import DINOV2_SIZES, DinoV2
from deeppose.networks.backbones.resnet import RESNET_MINI_SIZE, RESNET_SIZES, ResNet
from deeppose.networks.backbones.vgg import VGG, VGG16_SIZE, VGG_MINI_SIZE

BackboneFactory = Callable[..., Backbone]

# timm's repositories end in a tag, which names the training run and not the architecture.
HUB_ARCHITECTURES: dict[str, BackboneFactory] = {
    **{f"facebook/dinov2-{name}": partial(DinoV2, size) for name, size in DINOV2_SIZES.items()},
    **{f"microsoft/resnet-{name}": partial(ResNet, size) for name, size in RESNET_SIZES.items()},
    **{f"timm/resnet{name}.TAG": partial(ResNet, size) for name, size in RESNET_SIZES.items()},
    **{f"timm/{name}.TAG": partial(ConvNeXt, size) for name, size in CONVNEXT_SIZES.items()},
    "timm/vgg16.TAG": partial(VGG, VGG16_SIZE),
}
# Stored models rely on these revisions, so they must never change.
HUB_ALIASES = {
    "dinov2-small": "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "dinov2-base": "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "dinov2-large": "facebook/dinov2-large@47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "dinov2-giant": "facebook/dinov2-giant@611a9d42f2335e0f921f1e313ad3c1b7178d206d",
    "resnet18": "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet50": "timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef",
    "vgg16": "timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
_HUB_NAME = re.compile(r"([\w-]+/[\w-]+)(\.[\w-]+)?(?:@(\w[\w.-]*))?", re.ASCII)


def parse_hub_name(name: str) -> tuple[BackboneFactory, HubFile]:
    """Return the architecture and the weights that `name`, `OWNER/NAME[@REVISION]`, refers to."""
    if not (match := _HUB_NAME.fullmatch(name)):
        raise PluginError(
            f"backbone={name} is not a hub name; write OWNER/NAME or OWNER/NAME@REVISION"
        )
    stem, tag, revision = match.groups("")
    if (key := f"{stem}.TAG" if tag else stem) not in HUB_ARCHITECTURES:
        raise PluginError(
            f"backbone={name} is not an implemented architecture (see docs/backbones.md); "
            + format_suggestion(key, HUB_ARCHITECTURES)
        )
    return HUB_ARCHITECTURES[key], HubFile(stem + tag, revision or "main")


def resolve_hub_name(name: str) -> BackboneFactory:
    """Return the constructor, `(config, context)`, of the backbone with the hub name `name`."""
    make_backbone, hub_file = parse_hub_name(name)
    return partial(make_backbone, hub_file)


BUILT_IN_BACKBONES: dict[str, BackboneFactory] = {
    "alexnet": AlexNet,
    **{alias: resolve_hub_name(name) for alias, name in HUB_ALIASES.items()},
    "resnet-mini": partial(ResNet, RESNET_MINI_SIZE, None),
    "vgg-mini": partial(VGG, VGG_MINI_SIZE, None),
}
