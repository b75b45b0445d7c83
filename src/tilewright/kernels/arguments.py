"""Check a call's arrays against a kernel's tensors, and find the symbolic sizes that they imply."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Index, Var, index, resolve
from tilewright.ir.node import substitute
from tilewright.ir.stage import Kernel, Tensor


def as_array(value: Any, tensor: Tensor) -> NDArray[Any]:
    """A view of the caller's memory, whatever its strides."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"cannot use {tensor.name!r} as an array in CPU memory: {error}") from error
    elif not tensor.shape and isinstance(value, float if tensor.dtype in FLOATS else int):
        array = np.asarray(value).astype(tensor.dtype)
        if tensor.dtype not in FLOATS and array.item() != value:
            raise InputError(f"{tensor.name!r} is {tensor.dtype}, which cannot hold {value}.")
    else:
        raise InputError(
            f"{tensor.name!r} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}. "
            f"Make one with numpy.array(..., dtype={tensor.dtype!r})."
        )
    if array.dtype != np.dtype(tensor.dtype):
        raise InputError(f"{tensor.name!r} must be {tensor.dtype}, not {array.dtype}. Convert it first.")
    return array


def find_sizes(
    kernel: Kernel, shapes: Mapping[Tensor, Sequence[int]], default: int | None = None
) -> dict[Var, int]:
    """The value of each symbolic size, which must agree with every one of the shapes."""
    sizes: dict[Var, int] = {}
    sources: dict[Var, str] = {}
    dimensions = [
        (t.name, index(n), given) for t, shape in shapes.items() for n, given in zip(t.shape, shape)
    ]
    for _ in kernel.sizes:  # a round finds at least one more size, if any can be found
        for name, extent, given in dimensions:
            rest = substitute(extent, {var: index(n) for var, n in sizes.items()})
            assert isinstance(rest, Index)
            match list(rest.terms.items()):
                case [(Var() as var, scale)]:
                    sizes[var], sources[var] = (given - rest.offset) // scale, name
                    if sizes[var] < 1:
                        raise InputError(
                            f"{name!r} makes {var} = {sizes[var]}, but a symbolic size is at least 1."
                        )
    for var in kernel.sizes:
        if var not in sizes:
            if default is None:
                raise InputError(
                    f"no input's shape gives the size {var}. Pass `out=` with a shape that does."
                )
            sizes[var] = default
    for tensor, shape in shapes.items():
        if tuple(shape) != shape_of(tensor, sizes):
            used = [v for v in sources if any(v in index(n).free for n in tensor.shape)]
            where = "".join(f", and {sources[v]!r} makes {v} = {sizes[v]}" for v in used)
            raise InputError(
                f"{tensor.name!r} has the shape {tuple(shape)}, but must be {tensor.shape}{where}."
            )
    return sizes


def check_not_negative(kernel: Kernel, sizes: Mapping[Var, int]) -> None:
    for tensor in (*kernel.inputs, *kernel.outputs):
        if min(shape := shape_of(tensor, sizes), default=0) < 0:
            raise InputError(f"the inputs are too small: {tensor.name!r} would have the shape {shape}.")


def shape_of(tensor: Tensor, sizes: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else resolve(n, sizes) for n in tensor.shape)
