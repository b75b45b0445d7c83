"""How far one runtime's answers are from another's, and how far is too far."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tilewright.frontend import describe_model

TOLERANCE = 2e-4
_IN_HALVES, _QUANTISED = 1e-2, 5e-2
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def error(outputs: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The worst difference from the expected outputs, over each one's largest finite value.

    It is infinite if a shape, an index, a truth value, an infinity or a NaN is not matched exactly.
    """
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        return math.inf
    worst = 0.0
    for got, want in zip(outputs, expected):
        if want.dtype.name in ("bool", "int32", "int64") and not np.array_equal(got, want):
            return math.inf
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = np.isfinite(want)
        if not (
            np.isfinite(got[finite]).all() and np.array_equal(got[~finite], want[~finite], equal_nan=True)
        ):
            return math.inf
        got, want = got[finite], want[finite]
        worst = max(worst, np.abs(got - want).max(initial=0) / (np.abs(want).max(initial=0) or 1))
    return float(worst)


def tolerance_for(model: onnx.ModelProto, precision: str) -> float:
    """A rounding that falls the other way moves a quantised result by a whole step, in every runtime."""
    described = describe_model(model)
    if any("Quantize" in name or "QLinear" in name for name in described.operators):
        return _QUANTISED
    types = [precision, *(port.dtype for port in (*described.inputs, *described.outputs))]
    halves = any("float16" in x for x in types) or any(
        t.data_type in _HALVES for t in model.graph.initializer
    )
    return _IN_HALVES if halves else TOLERANCE
