from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pytest

from deeppose.utils.array_struct import ArrayStruct
from deeppose.utils.pytrees import register_pytree


@register_pytree
@dataclass(frozen=True, eq=False)
class Node(ArrayStruct):
    values: Any
    child: Any = None


NODE = Node(np.arange(6.0).reshape(3, 2), Node(np.arange(3.0)))


def assert_structs_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_stack_and_concatenate_invert_indexing():
    assert_structs_equal(Node.stack(NODE.unstack()), NODE)
    assert_structs_equal(Node.concatenate([NODE[:1], NODE[1:]]), NODE)


def test_map_recurses_and_preserves_none():
    assert_structs_equal(NODE.map(np.add, NODE), Node(2 * NODE.values, Node(2 * NODE.child.values)))


def test_positional_unpacking_and_unknown_field_raise():
    with pytest.raises(TypeError):
        _, _, _ = NODE
    with pytest.raises(TypeError, match="value"):
        NODE.replace(value=0)


def test_struct_passes_through_serialised_export():
    exported = jax.export.export(jax.jit(lambda node: node[1:]))(NODE)
    assert_structs_equal(jax.export.deserialize(exported.serialize()).call(NODE), NODE[1:])
