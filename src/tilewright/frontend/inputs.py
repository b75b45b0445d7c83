"""What every front end starts from: a model's inputs, with the shapes and values that the caller gives."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.errors import InputError, ModelError, OpenInputsError, UnsupportedError
from tilewright.frontend import Port
from tilewright.graph.containers import add_input
from tilewright.graph.graph import Graph, Value, check_extent
from tilewright.graph.items import Item
from tilewright.ir.expr import DTYPES, LOW_BIT_TYPES
from tilewright.ir.index import Size, Var, symbols
from tilewright.runtime.feeds import Dims, Shapes, Values, typed_array, unknown_name


def new_graph(
    inputs: Sequence[Port], shapes: Shapes | None, values: Values | None
) -> tuple[Graph, dict[str, Item]]:
    """A graph with no nodes yet, and each input by name. Those in `values` are constants, not inputs."""
    dtypes = {port.name: supported_type(port.dtype, f"the input {port.name!r}") for port in inputs}
    if len(dtypes) < len(inputs):
        raise ModelError("two of the model's inputs have the same name.")
    values = {} if values is None else values
    if not isinstance(values, Mapping):
        raise InputError(f"input_values maps names to arrays, as in {{'axes': [1]}}, but it is {values!r}.")
    known = {name: typed_array(x, name, dtypes[name]).copy() for name, x in values.items() if name in dtypes}
    given = {} if shapes is None else shapes
    if values and isinstance(given, Mapping):  # what is wrong with the names or the shapes is found next
        given = {**given, **{name: known[name].shape if name in known else () for name in values}}
    sizes = resolve_shapes(inputs, given)
    graph, items = Graph(), dict[str, Item]()
    for port in inputs:
        if port.kind != "tensor":
            if port.name in values:
                raise InputError(
                    f"input_values takes only tensors, so leave out the {port.kind} {port.name!r}."
                )
            dims = tuple(n if isinstance(n, int) else None for n in sizes[port.name])
            items[port.name] = add_input(graph, replace(port, dims=dims).spec)
        elif port.name not in values:
            graph.inputs.append(x := Value(port.name, sizes[port.name], port.dtype))
            items[x.name] = x
    if len({x.name for x in graph.inputs}) < len(graph.inputs):
        raise ModelError("an input is named like the table of a sequence's shapes. Rename it.")
    for x in graph.inputs:
        check_extent(x, f"the input {x.name!r}")
        if 0 in x.shape and not symbols(*x.shape):  # it holds nothing unknown, so no kernel needs to read it
            known[x.name] = np.zeros(x.sizes, x.dtype)
    constants = {name: Value.of(array, name) for name, array in known.items()}
    return graph, items | constants


def supported_type(name: str, subject: str) -> str:
    if name == "undefined":
        raise ModelError(f"{subject} has no element type.")
    if name not in DTYPES and name not in LOW_BIT_TYPES:
        raise UnsupportedError(f"{subject} is {name}. The supported types are: {', '.join(DTYPES)}.")
    return name


def resolve_shapes(inputs: Sequence[Port], given: Shapes) -> dict[str, tuple[Size, ...]]:
    """Each input's shape, from what the model declares and what the caller gives. The rest are symbols."""
    if not isinstance(given, Mapping):
        raise InputError(f"input_shapes maps names to shapes, as in {{'x': (1, 3)}}, but it is {given!r}.")
    ports = {port.name: port for port in inputs}
    shapes: dict[str, Dims] = {}
    named: dict[str, tuple[int, str]] = {}  # each named dimension's size, and the input that gave it
    for name, sizes in given.items():
        if name not in ports:
            raise unknown_name("input", name, ports)
        shapes[name] = _checked(ports[name], sizes)
        for dim, size in zip(ports[name].dims or (), shapes[name]):
            if (
                isinstance(dim, str)
                and isinstance(size, int)
                and named.setdefault(dim, (size, name))[0] != size
            ):
                first, other = named[dim]
                raise InputError(
                    f"the dimension {dim!r} is {first} in the input {other!r} but {size} in {name!r}."
                )
    if unranked := [port for port in inputs if port.name not in shapes and port.dims is None]:
        message = f"these inputs have no rank: {', '.join(map(str, unranked))}."
        raise OpenInputsError(message, shapes=tuple(port.name for port in unranked), only_ranks=True)
    sizes_by_name: dict[str, Size] = {name: size for name, (size, _) in named.items()}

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
        raise InputError(f"{subject} has a negative size. Only -1, which makes a size dynamic, is allowed.")
    shape = tuple(None if n == -1 else n for n in shape)
    if port.dims == ():  # exporters also declare a scalar where they know no shape
        return shape
    if port.dims is not None and len(shape) != len(port.dims):
        raise InputError(f"{subject} has rank {len(shape)}, but the model declares {port.shape_text}.")
    for axis, (dim, size) in enumerate(zip(port.dims or (), shape)):
        if isinstance(dim, int) and size not in (dim, None):
            raise InputError(
                f"{subject} contradicts the model, which fixes axis {axis} of {port.shape_text}."
            )
    return shape
