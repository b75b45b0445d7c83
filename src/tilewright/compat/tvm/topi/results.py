"""Between TVM's arguments and results and those of `tw.ops`."""

from collections.abc import Iterable

from tilewright import UnsupportedError, ops
from tilewright.compat.tvm import native
from tilewright.compat.tvm.expression import PrimExpr, Value, convert, element_type, from_size, to_size
from tilewright.compat.tvm.tensor import Tensor, tagged

_LAYOUTS = dict.fromkeys(("NCW", "NCHW", "NCDHW"), "NCHW") | dict.fromkeys(("NWC", "NHWC", "NDHWC"), "NHWC")


def result(tensor: native.Tensor, name: str, *inputs: Tensor | None, tag: str = "") -> Tensor:
    """Under TVM's name, which scripts give to `get_block`, and with a stage of its own to schedule."""
    if any(given and given.native is tensor for given in inputs):
        tensor = ops.identity(tensor)
    tensor.name = name
    return tagged(tensor, tag or name)


def in_type(tensor: Tensor, out_dtype: str | None) -> native.Tensor:
    dtype = element_type(out_dtype or tensor.dtype)
    return tensor.native if dtype == tensor.dtype else ops.cast(tensor.native, dtype=dtype)


def native_layout(layout: str) -> str:
    if layout not in _LAYOUTS:
        raise UnsupportedError(
            f"the layout {layout!r} is not supported. Choose from: {', '.join(_LAYOUTS)}. "
            "Blocked layouts are chosen by schedules, not written into operators."
        )
    return _LAYOUTS[layout]


def get_const_int(expr: Value) -> int:
    return int(convert(expr))


def get_const_tuple(in_tuple: Iterable[Value]) -> tuple[int | PrimExpr, ...]:
    """A symbolic size stays as it is."""
    return tuple(n if isinstance(n, int) else from_size(n) for n in map(to_size, in_tuple))
