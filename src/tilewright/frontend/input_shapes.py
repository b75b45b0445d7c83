"""The shape of each input, from what the model declares and what the caller gives. Open sizes are symbols."""

import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tilewright.errors import InputError, OpenInputsError
from tilewright.frontend.description import Port
from tilewright.ir.index import Size, Var
from tilewright.runtime.feeds import unknown_name

Dims: TypeAlias = Sequence[int | str | None]  # a name, None or -1 leaves a size open


def resolve_shapes(inputs: Sequence[Port], given: Mapping[str, Dims]) -> dict[str, tuple[Size, ...]]:
    if not isinstance(given, Mapping):
        raise InputError(f"input_shapes maps names to shapes, as in {{'x': (1, 3)}}, but it is {given!r}.")
    ports = {port.name: port for port in inputs}
    shapes: dict[str, Dims] = {}
    symbols: dict[str, tuple[int, str]] = {}  # each one's size, and the input that gave it
    for name, sizes in given.items():
        if name not in ports:
            raise unknown_name("input", name, ports)
        shapes[name] = _checked(ports[name], sizes)
        for dim, size in zip(ports[name].dims or (), shapes[name]):
            if (
                isinstance(dim, str)
                and isinstance(size, int)
                and symbols.setdefault(dim, (size, name))[0] != size
            ):
                first, other = symbols[dim]
                raise InputError(
                    f"the dimension {dim!r} is {first} in the input {other!r} but {size} in {name!r}."
                )
    if unranked := [port for port in inputs if port.name not in shapes and port.dims is None]:
        message = f"these inputs have no rank: {', '.join(map(str, unranked))}."
        raise OpenInputsError(message, shapes=tuple(port.name for port in unranked))
    sizes_by_name: dict[str, Size] = {name: size for name, (size, _) in symbols.items()}

    def size_at(port: Port, dims: Dims, axis: int) -> Size:
        declared = port.dims[axis] if port.dims else None
        dim = declared if dims[axis] is None or isinstance(declared, int) else dims[axis]
        if isinstance(dim, int):
            return dim
        name = dim or f"{port.name}.{axis}"
        return sizes_by_name.setdefault(name, Var(name, least=0, typical=_typical(dims, axis)))

    found = {port: shapes.get(port.name, port.dims or ()) for port in inputs}
    return {p.name: tuple(size_at(p, dims, axis) for axis in range(len(dims))) for p, dims in found.items()}


def _typical(dims: Dims, axis: int) -> int:
    """A guess from where a size stands: a batch, an image's side, or else a sequence."""
    if axis == 0 and len(dims) > 1:
        return 1
    return 224 if len(dims) == 4 and any(dims[channels] in (1, 3, 4) for channels in (1, 3)) else 128


def _checked(port: Port, sizes: Dims) -> Dims:
    try:
        if isinstance(sizes, str | bytes):
            raise TypeError
        shape = tuple(n if n is None or isinstance(n, str) else operator.index(n) for n in sizes)
    except TypeError:
        raise InputError(
            f"the shape of {port.name!r} must be a list of whole numbers, not {sizes!r}."
        ) from None
    subject = f"the shape {list(shape)} given for {port.name!r}"
    if any(isinstance(n, int) and n < -1 for n in shape):
        raise InputError(f"{subject} has a negative size. Only -1, which leaves a size open, is allowed.")
    shape = tuple(None if n == -1 else n for n in shape)
    if port.dims is not None and len(shape) != len(port.dims):
        raise InputError(f"{subject} has rank {len(shape)}, but the model declares {port.shape_text}.")
    for axis, (dim, size) in enumerate(zip(port.dims or (), shape)):
        if isinstance(dim, int) and size not in (dim, None):
            raise InputError(
                f"{subject} contradicts the model, which fixes axis {axis} of {port.shape_text}."
            )
    return shape
