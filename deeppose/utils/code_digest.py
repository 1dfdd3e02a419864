"""Digests of the package's source code, which invalidate cached results after an edit."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

from deeppose.utils.hashing import hash_bytes, make_cache_key

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def _get_module_name(path: Path) -> str:
    components = path.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(components).removesuffix(".__init__")


# Read at import, since the files may be edited while a process runs.
SOURCES = {
    _get_module_name(path): path.read_bytes() for path in _PACKAGE_DIRECTORY.rglob("[!.]*.py")
}
SOURCES_DIGEST = hash_bytes(*(SOURCES[name] for name in sorted(SOURCES)))


@functools.cache
def hash_module_code(module_name: str) -> str:
    """Hash a module and the package's modules that it imports transitively, without comments."""
    code_by_module, pending_names = {}, [module_name]
    while pending_names:
        if (name := pending_names.pop()) in SOURCES and name not in code_by_module:
            tree = ast.parse(SOURCES[name])
            code_by_module[name] = ast.unparse(tree)
            pending_names += _iterate_imported_names(tree)
    return make_cache_key(*sorted(code_by_module.items()))


def _iterate_imported_names(tree: ast.Module) -> Iterator[str]:
    """Yield every name that might be an imported module. The package's imports are absolute."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
