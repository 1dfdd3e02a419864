"""The base class of records of arrays. It does not import JAX, so that scoring need not."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True, eq=False)
class ArrayStruct:
    """A frozen dataclass whose fields are NumPy or JAX arrays, nested structs or None.

    Declare a subclass with `@dataclass(frozen=True, eq=False)`. No operation here calls
    `__init__`, so a result may have other leading axes than the fields' annotations give.
    """

    __iter__ = None  # otherwise `__getitem__` would allow positional unpacking

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        """Create a struct from the value of every field, without validating them."""
        struct = object.__new__(cls)
        vars(struct).update(values)
        return struct

    def get_fields(self) -> dict[str, Any]:
        """Return each field's value by name, in order of declaration."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def replace(self, **values: Any) -> Self:
        """Return a copy with new `values` for the named fields."""
        current_values = self.get_fields()
        if unknown_names := values.keys() - current_values.keys():
            raise TypeError(f"{type(self).__name__} has no fields {sorted(unknown_names)}")
        return self.from_fields(current_values | values)

    def map(self, function: Callable[..., Any], *others: Self) -> Self:
        """Call `function` on each array and the same field of `others`. None fields stay None."""
        results: dict[str, Any] = {}
        for name, value in self.get_fields().items():
            other_values = [getattr(other, name) for other in others]
            if isinstance(value, ArrayStruct):
                results[name] = value.map(function, *other_values)
            else:
                results[name] = None if value is None else function(value, *other_values)
        return self.from_fields(results)

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda array: array[index])

    def unstack(self) -> list[Self]:
        """Split the struct into one struct for each index of axis 0."""
        lengths: list[int] = []
        self.map(lambda array: lengths.append(len(array)))
        return [self[index] for index in range(lengths[0])]

    @classmethod
    def stack(cls, items: Iterable[Self], axis: int = 0) -> Self:
        """Stack each field of `items` along a new `axis`."""
        first, *others = items
        return first.map(lambda *arrays: _get_namespace(arrays).stack(arrays, axis=axis), *others)

    @classmethod
    def concatenate(cls, items: Iterable[Self], axis: int = 0) -> Self:
        """Concatenate each field of `items` along `axis`."""
        first, *others = items
        return first.map(lambda *arrays: _get_namespace(arrays).concat(arrays, axis=axis), *others)


def _get_namespace(arrays: Sequence[Any]) -> Any:
    """Return `numpy` or `jax.numpy`, according to the type of the first of `arrays`."""
    return arrays[0].__array_namespace__()
