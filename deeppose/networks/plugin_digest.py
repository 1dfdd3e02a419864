"""A digest of a plug-in's code, which identifies the results that were computed with it.

Runs store these digests, so the order and the content of what is hashed must not change.
"""

import dis
import functools
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from deeppose.utils.hashing import hash_bytes

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Values that their `repr` describes completely.
_LEAF_TYPES = str, bytes, int, float, complex, range, type(None), np.dtype, np.generic, os.PathLike


def compute_code_digest(plugin: Any) -> str:
    """Hash the callable `plugin`, and the functions, classes and values that it refers to.

    It reads objects in memory, so it also works in a notebook, or after the file has been edited.
    Comments are ignored. Installed libraries other than the plug-in's own are hashed by name only,
    so wrappers around their functions, such as run-time shape checks, do not affect the digest.
    """
    chunks, queue = [], deque([plugin])
    plugin_package = _get_package_name(getattr(plugin, "func", plugin))
    visited: dict[int, Any] = {}  # keeps each object alive, so that its id is not reused
    while queue:
        node = queue.popleft()
        if isinstance(node, _LEAF_TYPES):
            chunks.append(repr(node).encode())
        elif isinstance(node, tuple) or id(node) not in visited:  # equal tuples may be interned
            visited[id(node)] = node
            queue += _list_children(node, plugin_package)
    return hash_bytes(*chunks)


def _list_children(node: Any, plugin_package: str) -> list[Any]:
    """Return the objects that determine the behaviour of `node`."""
    match node:
        case tuple() | list():
            return [len(node), *node]
        case set() | frozenset():
            return sorted(repr(item) for item in node if isinstance(item, _LEAF_TYPES))
        case dict():
            return [element for item in node.items() for element in item]
        case np.ndarray() | jax.Array() if not jax.dtypes.issubdtype(
            node.dtype, jax.dtypes.prng_key
        ):
            return [node.shape, bytes.fromhex(hash_bytes(np.asarray(node).tobytes()))]
        case functools.partial():
            return [node.func, node.args, node.keywords]
        case MethodType():
            return [node.__func__, node.__self__]
        case property():
            return [node.fget]
        case CodeType():
            return [node.co_code, node.co_names, node.co_consts]
        case FunctionType() | type() | ModuleType() if _is_library(node, plugin_package):
            return [_get_package_name(node), node.__name__]
        case FunctionType():
            code, namespace = node.__code__, node.__globals__
            references = [namespace.get(name) for name in _list_referenced_names(code)]
            references += _import_local_modules(code, namespace)
            references += [cell.cell_contents for cell in node.__closure__ or ()]
            return [code, node.__defaults__, node.__kwdefaults__, *references]
        case type() | ModuleType():
            members = {  # without Python's own metadata, such as the file name and line numbers
                name: member
                for name, member in vars(node).items()
                if not name.startswith("__") or isinstance(member, FunctionType)
            }
            return [members, getattr(node, "__bases__", ())]
    attributes = getattr(node, "__dict__", {})
    if hasattr(node, "__wrapped__"):  # by `jit`, `staticmethod` and similar decorators
        # `custom_jvp` and `custom_vjp` store their differentiation rules as attributes.
        return [node.__wrapped__, *map(attributes.get, ("jvp", "fwd", "bwd"))]
    if _is_library(type(node), plugin_package):  # such as a namespace of settings, or a logger
        attributes = {
            name: value for name, value in attributes.items() if isinstance(value, _LEAF_TYPES)
        }
    return [type(node), attributes]


def _list_referenced_names(code: CodeType) -> list[str]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _list_referenced_names(inner))]


def _import_local_modules(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Yield the modules that the import statements inside a function's body load."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, from_list = (item.argval for item in instructions[index - 2 : index])
            with suppress(ImportError):  # an optional dependency
                yield __import__(instruction.argval, namespace, None, from_list, level)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _import_local_modules(constant, namespace)


def _get_package_name(node: Any) -> str:
    module_name = node.__name__ if isinstance(node, ModuleType) else getattr(node, "__module__", "")
    return (module_name or "").partition(".")[0]


def _is_library(node: Any, plugin_package: str) -> bool:
    """Return True if `node` is defined in an installed package other than `plugin_package`."""
    package = _get_package_name(node)
    if package in (*sys.stdlib_module_names, "deeppose", "flax", "jax"):
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != plugin_package and path.startswith(_LIBRARY_PATHS)
