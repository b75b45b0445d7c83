"""Every scalar operation on every type, and the values where hardware and specification part ways."""

import operator

import ml_dtypes
import numpy as np

from tilewright import te
from tilewright.ir.expr import DTYPES, FLOATS


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2.5, 127.5, 256, 2**23 + 1]
        sizes += [2.0**31, 2.0**32, 2.0**63, 2.0**64, info.max, np.inf]
        sizes = [float(x) for x in sizes if x == np.inf or float(x) <= float(info.max)]
        return np.array([np.nan, *sizes, *(-x for x in sizes)], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = (low, low + 1, -7, -2, -1, 0, 1, 2, 7, high // 2 + 1, high - 1, high)
    return np.array([x for x in values if x >= low], dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype))]


def exact_operations(dtype):
    binary, unary = ["eq", "ne"], []
    if dtype not in FLOATS:
        binary, unary = [*binary, "and_", "or_", "xor"], ["invert"]
    if dtype != "bool":
        binary += ["add", "sub", "mul", "floordiv", "lt", "le", "truediv" if dtype in FLOATS else "mod"]
        unary += ["neg", "abs"]
    found = {name: getattr(operator, name) for name in binary}
    functions = {name: getattr(operator, name) for name in unary}
    if dtype != "bool":
        found |= {"min": te.minimum, "max": te.maximum}
    if dtype in FLOATS:
        functions |= {name: getattr(te, name) for name in ("sqrt", "floor", "ceil", "round")}
    functions |= {f"as {other}": lambda a, other=other: a.astype(other) for other in DTYPES}
    found |= {name: lambda a, _, f=f: f(a) for name, f in functions.items()}
    found["select"] = lambda a, b: te.select(a == b, te.const(1, dtype), b)
    found["mux"] = lambda a, b: te.mux(a, [b, a, te.const(1, dtype)])
    return found


def with_constants(dtype):
    values, operations = edge_values(dtype), {}
    constants = [np.nan, -0.0, 1.0, np.inf] if dtype in FLOATS else {*values[[0, -1]].tolist(), 0, 1}
    for name, f in exact_operations(dtype).items():
        if name in ("add", "mul", "floordiv", "truediv", "mod", "min", "max", "lt", "eq", "and_", "or_"):
            for number in constants:
                c = te.const(number, dtype)
                operations[f"{name}(x, {number})"] = lambda a, f=f, c=c: f(a, c)
                operations[f"{name}({number}, x)"] = lambda a, f=f, c=c: f(c, a)
    return operations


def assert_identical(operations, got, expected):
    for name, ours, theirs in zip(operations, got, expected):
        assert ours.dtype == theirs.dtype
        if ours.dtype == "bfloat16":  # NumPy's tests do not know its NaN
            ours, theirs = ours.astype("float32"), theirs.astype("float32")
        np.testing.assert_array_equal(ours, theirs, name, strict=True)
        if ours.dtype.kind == "f" and "min" not in name and "max" not in name:  # either zero may win a tie
            assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(theirs)].all(), name
