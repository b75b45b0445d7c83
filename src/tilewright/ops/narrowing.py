"""Casts to the 8-bit floats, with ONNX's options for values that they cannot hold."""

import math

import ml_dtypes

from tilewright import te
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.broadcasting import pointwise

POWERS_OF_TWO = "float8_e8m0fnu"


def saturating_cast(x: Tensor, *, dtype: str, infinities: bool = True) -> Tensor:
    """What is too large becomes the largest value, and so do the `infinities`."""
    most = float(ml_dtypes.finfo(dtype).max)

    def formula(v: Term) -> Term:
        clamped = te.minimum(te.maximum(v := _widened(v), -most), most)
        return (clamped if infinities else te.select(abs(v) == math.inf, v, clamped)).astype(dtype)

    return pointwise("cast", formula, x)


def power_of_two(x: Tensor, *, rounding: str, saturate: bool) -> Tensor:
    """The size of each element, rounded "up", "down" or to the "nearest" bare exponent."""
    least, most = 2.0**-127, 2.0**127

    def formula(v: Term) -> Term:
        size = abs(_widened(v))
        clamped = te.minimum(te.maximum(size, least), most)
        power = clamped.astype(POWERS_OF_TWO).astype(size.dtype)
        if rounding == "up":
            power = te.select(power < clamped, power * 2.0, power)
        elif rounding == "down":
            power = te.select(power > clamped, power * 0.5, power)
        return (power if saturate else te.select(size == clamped, power, math.nan)).astype(POWERS_OF_TWO)

    return pointwise("cast", formula, x)


def _widened(v: Term) -> Term:
    return v if v.dtype == "float64" else v.astype("float32")
