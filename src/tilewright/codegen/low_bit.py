"""Casts of the types of eight bits or fewer, as integer arithmetic. Each lies in a byte's low bits."""

import math

import ml_dtypes
import numpy as np

from tilewright import te
from tilewright.ir.expr import LOW_BIT_TYPES
from tilewright.ir.term import Term, reinterpreted, shifted


def decoded(x: Term) -> Term:
    """As an int32 or a float32."""
    width = LOW_BIT_TYPES[x.dtype]
    bits = reinterpreted(x, "uint8").astype("int32") & (2**width - 1)
    if "int" in x.dtype:
        return bits if x.dtype.startswith("u") else te.select(bits < 2 ** (width - 1), bits, bits - 2**width)
    info = ml_dtypes.finfo(x.dtype)
    if not info.nmant:  # a bare exponent
        power = reinterpreted(te.maximum(shifted("shl", bits, 23), 1 << 22), "float32")
        return te.select(bits == 255, math.nan, power)
    size = bits & (2 ** (width - 1) - 1)
    normal = reinterpreted(shifted("shl", size, 23 - info.nmant) + _rebias(x.dtype), "float32")
    value = te.select(size < 2**info.nmant, size.astype("float32") * float(info.smallest_subnormal), normal)
    beyond = te.select(size == _code(math.inf, x.dtype), _kept(math.inf, x.dtype), math.nan)
    value = te.select(size > _code(info.max, x.dtype), beyond, value)
    if not _code(-0.0, x.dtype):  # its code is NaN's
        value = te.select(bits == 2 ** (width - 1), math.nan, value)
    return te.select(bits == size, value, -value)


def encoded(x: Term, dtype: str) -> Term:
    """Of an int32 or a float32."""
    bits = x & (2 ** LOW_BIT_TYPES[dtype] - 1) if "int" in dtype else _float_bits(x, dtype)
    return reinterpreted(bits.astype("uint8"), dtype)


def rounded_bits(bits: Term, places: int) -> Term:
    """Shifted right, with ties to even."""
    return shifted("shr", bits + (2 ** (places - 1) - 1) + (shifted("shr", bits, places) & 1), places)


def _float_bits(x: Term, dtype: str) -> Term:
    info, bits = ml_dtypes.finfo(dtype), reinterpreted(x, "int32")
    if not info.nmant:
        power = te.select(bits < 3 << 21, 0, shifted("shr", bits + (1 << 22), 23)).astype("int32")
        return te.select((bits > 0) & (x < math.inf), power, 255)
    steps = te.round(abs(x) * (1 / float(info.smallest_subnormal))).astype("int32")
    normal = rounded_bits((bits & 0x7FFFFFFF) - _rebias(dtype), 23 - info.nmant)
    size = te.minimum(te.select(abs(x) < float(info.tiny), steps, normal), _code(math.inf, dtype))
    negative = bits < 0 if _code(-0.0, dtype) else (bits < 0) & (size != 0)
    signed = te.select(negative, size | 2 ** (LOW_BIT_TYPES[dtype] - 1), size)
    return te.select(x != x, _code(math.nan, dtype), signed)


def _rebias(dtype: str) -> int:
    return int(126 + ml_dtypes.finfo(dtype).minexp) << 23


def _code(number: float, dtype: str) -> int:
    return int(np.array(number, "float32").astype(dtype).view("uint8"))


def _kept(number: float, dtype: str) -> float:
    return float(np.array(number, "float32").astype(dtype))
