"""Registration of `ArrayStruct` subclasses as JAX pytrees."""

from dataclasses import fields
from typing import TypeVar

import jax

from deeppose.utils.array_struct import ArrayStruct

Struct = TypeVar("Struct", bound=ArrayStruct)


def register_pytree(cls: type[Struct]) -> type[Struct]:
    """Let instances of `cls` pass through JAX transformations and serialised exports.

    Every field is a child, in order of declaration. Call this once for a class.
    """
    names = [field.name for field in fields(cls)]
    keys = [jax.tree_util.GetAttrKey(name) for name in names]
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda struct: ([(key, getattr(struct, key.name)) for key in keys], None),
        # JAX also unflattens placeholders and batched arrays, which `__init__` might reject.
        lambda _, children: cls.from_fields(dict(zip(names, children, strict=True))),
        lambda struct: ([getattr(struct, name) for name in names], None),
    )
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"{cls.__module__}.{cls.__qualname__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None,
    )
    return cls
