"""Sequences, optionals and tensors of a varying rank, which a program takes and gives as two plain tensors.

The first has the container's own name, and holds the elements of all its tensors, one tensor after another.
Its spec `holds` that of the container. The second is a table with a row for each tensor: its rank, and then
its sizes, with 1s in front up to the table's width. An empty optional has one row, with the rank ABSENT.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime.feeds import as_input
from tilewright.runtime.program import TensorSpec

ABSENT = -1

Result: TypeAlias = Any  # an array, or else a list of them or None


def table_name(name: str) -> str:
    return f"{name}.shapes"


def user_specs(specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    """A program's inputs or outputs, with each container as one."""
    found, remaining = [], iter(specs)
    for spec in remaining:
        found.append(spec.holds or spec)
        if spec.holds:
            next(remaining, None)
    return tuple(found)


def packed(value: Any, spec: TensorSpec, take: Callable[..., Any] = as_input) -> tuple[NDArray[Any], ...]:
    """A program's one or two tensors for an input. `take` checks one that is no container."""
    dtype, rank = np.dtype(spec.dtype), len(spec.shape)
    if spec.kind == "tensor":
        return (take(value, spec, dtype),)
    if value is None and spec.is_optional:
        return np.empty(0, dtype), np.array([[ABSENT, *[0] * rank]], np.int64)
    arrays = [as_input(x, own, dtype) for x, own in members(value, spec)]
    table = np.array([(rank, *x.shape) for x in arrays], np.int64).reshape(-1, rank + 1)
    if len(arrays) == 1:
        return arrays[0].reshape(-1), table
    return np.concatenate([np.empty(0, dtype), *arrays], axis=None), table


def checked(value: Any, spec: TensorSpec) -> Result:
    """An input, with each of its tensors as an array that fits."""
    arrays = [as_input(x, own, np.dtype(own.dtype)) for x, own in members(value, spec)]
    if value is None and spec.is_optional:
        return None
    return arrays if spec.is_sequence else arrays[0]


def members(value: Any, spec: TensorSpec) -> Iterator[tuple[Any, TensorSpec]]:
    """Each tensor that is fed for an input, with a spec for it alone."""
    if value is None and spec.is_optional:
        return
    if not spec.is_sequence:
        yield value, replace(spec, kind="tensor")
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        yield from ((x, TensorSpec(f"{spec.name}[{k}]", spec.shape, spec.dtype)) for k, x in enumerate(value))
    else:
        raise InputError(
            f"input {spec.name!r} is a sequence. Give a list of arrays, not {type(value).__name__}."
        )


def unpacked(specs: Sequence[TensorSpec], arrays: Iterable[NDArray[Any]]) -> dict[str, Result]:
    """A program's outputs by name. The tensors of a container are views of its data."""
    found: dict[str, Result] = {}
    remaining = zip(specs, arrays)
    for spec, array in remaining:
        found[spec.name] = _contents(spec.holds, array, next(remaining)[1]) if spec.holds else array
    return found


def _contents(spec: TensorSpec, data: NDArray[Any], table: NDArray[np.int64]) -> Result:
    tensors, start = [], 0
    for rank, *sizes in table.tolist():
        if rank == ABSENT:
            return None
        shape = sizes[len(sizes) - rank :]
        tensors.append(data[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return tensors if spec.is_sequence else tensors[0]


def tensors_in(result: Result) -> list[NDArray[Any]]:
    """Of an output of any kind."""
    if result is None:
        return []
    return list(result) if isinstance(result, list) else [result]
