"""Elementwise operators. Tensors broadcast, scalars mix in, and types are promoted."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ops, te
from tilewright.compat.tvm import intrinsics
from tilewright.compat.tvm.expression import Value, lifted
from tilewright.compat.tvm.tensor import Tensor, elementwise
from tilewright.compat.tvm.topi.results import result

_maximum, _minimum = lifted(te.maximum), lifted(te.minimum)

_FORMULAS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": intrinsics.div,
    "floor_divide": intrinsics.floordiv,
    "mod": intrinsics.truncmod,
    "floor_mod": intrinsics.floormod,
    "maximum": _maximum,
    "minimum": _minimum,
    "negative": operator.neg,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    **{f"{kind}_and": operator.and_ for kind in ("logical", "bitwise")},
    **{f"{kind}_or": operator.or_ for kind in ("logical", "bitwise")},
    **{f"{kind}_xor": operator.xor for kind in ("logical", "bitwise")},
    **{f"{kind}_not": operator.invert for kind in ("logical", "bitwise")},
    "where": lambda condition, x, y: intrinsics.if_then_else(condition != 0, x, y),
    **{name: getattr(intrinsics, name) for name in ("abs", "ceil", "floor", "round", "trunc", "power")},
    **{name: getattr(intrinsics, name) for name in ("isfinite", "isinf", "isnan", "log2", "log10", "rsqrt")},
}
_NATIVE = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "identity", "log"),
    *("sigmoid", "sign", "sin", "sinh", "sqrt", "tan", "tanh"),
)


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: result(getattr(ops, name)(x.native), "compute", x, tag="elemwise")


def cast(x: Tensor, dtype: str) -> Any:
    return x.astype(dtype)


def elemwise_sum(xs: Sequence[Tensor]) -> Any:
    return elementwise("elemwise_sum", lambda first, *others: sum(others, first))(*xs)


def clip(x: Tensor, a_min: float, a_max: float) -> Any:
    return elementwise("clip", lambda v: _maximum(_minimum(v, a_max), a_min).astype(x.dtype))(x)


OPERATORS = {name: elementwise(name, f) for name, f in _FORMULAS.items()} | {n: _unary(n) for n in _NATIVE}
