"""The inputs that `run` is not given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime import TensorSpec
from tilewright.runtime.feeds import unknown_name
from tilewright.runtime.memory import new_array


def complete_feeds(
    inputs: Sequence[TensorSpec],
    feeds: dict[str, NDArray[Any]],
    shapes: Mapping[str, Sequence[int | None]],
    mode: str,
) -> list[TensorSpec]:
    """Add to `feeds` the inputs that it lacks, and return those. An open size that nothing gives is 1."""
    specs, rng = {spec.name: spec for spec in inputs}, np.random.default_rng(0)
    given = {**shapes, **{name: array.shape for name, array in feeds.items()}}
    for name, shape in given.items():
        if name not in specs:
            raise unknown_name("input", name, specs)
        clashes = (isinstance(m, int) and n not in (m, None) for m, n in zip(specs[name].shape, shape))
        if len(shape) != len(specs[name].shape) or any(clashes):
            raise InputError(f"the shape {list(shape)} of {name!r} does not fit the model's {specs[name]}.")
    for name, array in feeds.items():  # a file keeps only the width of a type such as bfloat16
        if array.dtype == f"V{np.dtype(specs[name].dtype).itemsize}":
            feeds[name] = array.view(specs[name].dtype)
    sizes = {size: n for name in given for size, n in zip(specs[name].shape, given[name]) if n is not None}
    missing = [spec for spec in inputs if spec.name not in feeds]
    for spec in missing:
        shape = spec.shape_with(sizes.get(size, 1) for size in spec.symbolic_dims)
        feeds[spec.name] = _filled(new_array(shape, spec.dtype), mode, rng)
    return missing


def _filled(array: NDArray[Any], mode: str, rng: np.random.Generator) -> NDArray[Any]:
    """Random integers are 0 or 1, which are valid as indices and as masks."""
    if mode != "random":
        array[...] = mode == "ones"
    elif "float" in array.dtype.name:
        array[...] = rng.uniform(-1, 1, array.shape)
    else:
        array[...] = rng.integers(0, 2, array.shape)
    return array
