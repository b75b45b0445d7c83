"""Inputs that a model will accept, made up for timing it and for comparing its answers."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.errors import InputError
from tilewright.frontend import Frontend, Port, fed_shapes
from tilewright.frontend.inputs import resolve_shapes, supported_type
from tilewright.ir.index import Size, typical
from tilewright.runtime.feeds import Shapes, Values

_SEQUENCE_LENGTH = 2
_EARLIER_TOKENS = re.compile(r"(past|cache)\w*", re.IGNORECASE)


def sample_inputs(
    model: Frontend,
    given: Mapping[str, NDArray[Any]],
    shapes: Shapes | None = None,
    values: Values | None = None,
) -> dict[str, NDArray[Any]]:
    """All of the model's inputs: the `values` in its types, those `given`, and the rest made up."""
    ports, rng, values = model.ports()[0], np.random.default_rng(0), values or {}
    given = {**given, **{port.name: _typed(port, values[port.name]) for port in ports if port.name in values}}
    known = resolve_shapes(ports, {**model.sample_shapes(), **fed_shapes(ports, given), **(shapes or {})})
    return {
        port.name: given[port.name]
        if port.name in given
        else _filled(port, tuple(map(_size, known[port.name])), model, rng)
        for port in ports
    }


def _typed(port: Port, value: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(value, port.dtype)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the value {value!r} does not suit the input {port}.") from None


def _size(n: Size) -> int:
    """A cache starts empty, so that a mask over it and the new tokens is as long as they are."""
    return 0 if _EARLIER_TOKENS.fullmatch(str(n)) else typical(n)


def _filled(port: Port, shape: tuple[int, ...], model: Frontend, rng: np.random.Generator) -> NDArray[Any]:
    """Floats are positive, for roots and logarithms. 1 is valid as an index, a mask or a count."""
    dtype, name = supported_type(port.dtype, f"the input {port.name!r}"), port.name.lower()
    shape = (_SEQUENCE_LENGTH, *shape) if port.spec.is_sequence else shape
    if "mask" in name or dtype == "bool":
        return np.ones(shape, dtype)
    if "float" in dtype or dtype == "uint8":
        return np.asarray(rng.random(shape) * (256 if dtype == "uint8" else 1)).astype(dtype)
    rows = model.index_limit(port.name)
    if "position" in name and shape:
        return np.asarray(np.indices(shape)[-1] % (rows or shape[-1] or 1), dtype)
    return np.asarray(rng.integers(0, rows, shape) if rows else np.ones(shape)).astype(dtype)
