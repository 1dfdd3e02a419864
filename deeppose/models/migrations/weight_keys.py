"""The weight keys of formats 1 and 2. A key is a dotted path of NNX attribute names."""

from collections.abc import Iterable, Mapping

# No legacy name has two meanings, so the map applies to every component of a key.
RENAMED_COMPONENTS = {
    # Network
    "dropping": "token_dropping",
    # Transformer blocks and DINOv2's embedding
    "mix": "out_proj",
    "widen": "fc1",
    "narrow": "fc2",
    "scale1": "layer_scale1",
    "scale2": "layer_scale2",
    "patch": "patch_projection",
    "table": "position_embedding",
    "token": "class_token",
    # ResNet and VGG
    "entry": "stem",
    "first": "conv1",
    "second": "conv2",
    "third": "conv3",
    # Heads
    "project": "input_projection",
    "place": "position_projection",
    "out": "output_projection",
    "present": "presence_projection",
    "in_box": "box_position_projection",
    "marks": "joint_embedding",
    "trust": "distance_penalty",
    "judge": "classifier",
    "local": "local_layers",
}
_LEGACY_COMPONENTS = {name: legacy_name for legacy_name, name in RENAMED_COMPONENTS.items()}
_PLUGIN_SEPARATOR = ".module."  # the components after it are a plug-in's own attribute names


def migrate_weight_key(legacy_key: str) -> str:
    """Convert a key of format 1 or 2 to the current format. It may have any prefix."""
    return _rename_components(legacy_key, RENAMED_COMPONENTS)


def sort_in_legacy_order(keys: Iterable[str]) -> list[str]:
    """Reorder one module's `keys`, given in NNX's order, as NNX ordered their legacy names.

    NNX sorts attributes by name and list items by index. Format-1 checkpoints identify arrays by
    this order, and stored classifiers hold a digest of their pose model's arrays in this order.
    """

    def get_sort_key(key: str) -> list[str]:
        path = _rename_components(key, _LEGACY_COMPONENTS).partition(_PLUGIN_SEPARATOR)[0]
        return [name.zfill(9) if name.isdecimal() else name for name in path.split(".")]

    return sorted(keys, key=get_sort_key)  # stable, so a plug-in's keys keep their order


def _rename_components(key: str, new_names: Mapping[str, str]) -> str:
    path, separator, plugin_path = key.partition(_PLUGIN_SEPARATOR)
    return ".".join(new_names.get(name, name) for name in path.split(".")) + separator + plugin_path
