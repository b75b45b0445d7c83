"""Scalar expressions, and the one statement of what their operations mean.

* Integers wrap on overflow. `div` and `mod` round towards minus infinity, and give 0 for a divisor of 0.
* Floats follow IEEE 754. Each operation rounds its result, so a value has the same bits wherever it is
  computed. Only `fma`, which is a * b + c, leaves its product unrounded on a device that can.
* A float16 or bfloat16 operation is the float32 one, rounded.
* `min` and `max` give NaN if either side is NaN. `round` takes ties to even.
* A cast from float to integer drops the fraction and saturates, and takes NaN to 0.
* A cast to a low-bit type is that of `ml_dtypes`: an integer wraps, and a float out of its range gives 0.
* A load outside its array gives the load's `outside` value, so no expression can read stray memory.
"""

from __future__ import annotations

import math
import struct
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeGuard

import ml_dtypes
import numpy as np

from tilewright.ir.bounds import never_negative
from tilewright.ir.index import Compound, Index, Size, Var, index, is_moving, maximum, minimum
from tilewright.ir.node import Expr

FP16_TYPES = ("float16", np.dtype(ml_dtypes.bfloat16).name)  # importing it teaches NumPy the name
FLOATS = (*FP16_TYPES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool")
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
# These are only cast and stored, a byte to an element. The numbers are their widths in a file, in bits.
LOW_BIT_TYPES = dict.fromkeys(_FLOAT8, 8) | {"float4_e2m1fn": 4, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
COMPARISONS = ("lt", "le", "eq", "ne")
BYTE_DOT = "byte_dot."  # and then its bits, in the name of an operation


@cache
def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


@dataclass(eq=False)
class Array:
    """Something that can be loaded from. Two arrays are the same only if they are one object."""

    name: str
    shape: tuple[Size, ...]
    dtype: str


class Const(Expr):
    """A number of any type but int64, whose constants are indices."""

    bits: bytes | int  # a float is keyed by its bytes, which tells -0.0 from 0.0 and NaN from nothing

    @property
    def value(self) -> float:
        return float(struct.unpack("d", self.bits)[0]) if isinstance(self.bits, bytes) else self.bits


class Hole(Expr):
    """A named gap that is filled later, such as an operand of a reducer."""

    def __init__(self, name: str, dtype: str) -> None:
        self.name, self.dtype, self.free = name, dtype, frozenset([self])

    def __reduce__(self) -> tuple[Any, ...]:
        return Hole, (self.name, self.dtype)


class Op(Expr):
    """An operation on its arguments. `mux` picks one of its later arguments by the first."""

    name: str

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        if self.name == "cast":
            return cast(args[0], self.dtype)
        return bitcast(args[0], self.dtype) if self.name == "bitcast" else op(self.name, *args)


class Load(Expr):
    """An element of an array, by its logical indices."""

    array: Array
    outside: Expr

    @property
    def indices(self) -> tuple[Index, ...]:
        return typing.cast("tuple[Index, ...]", self.args)

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return Load.intern(self.dtype, args, array=self.array, outside=self.outside)


def const(value: float, dtype: str) -> Expr:
    if "float" in dtype:
        return _float(value, math.copysign(1, value), dtype)
    if dtype == "int64":
        return index(int(value))
    return Const.intern(dtype, (), bits=bool(value) if dtype == "bool" else int(value))


@lru_cache(maxsize=1024, typed=True)
def _float(value: float, sign: float, dtype: str) -> Expr:
    """The sign tells -0.0 from 0.0, which are equal as keys."""
    with np.errstate(over="ignore"):
        return Const.intern(dtype, (), bits=struct.pack("d", np.dtype(dtype).type(value)))


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def value_of(expr: Expr) -> float | None:
    """The number that a constant expression stands for."""
    if isinstance(expr, Const):
        return expr.value
    return expr.constant if isinstance(expr, Index) else None


def load(array: Array, indices: Sequence[Size], outside: Expr | None = None) -> Expr:
    fill = const(0, array.dtype) if outside is None else outside
    if 0 in array.shape:
        return fill
    return Load.intern(array.dtype, tuple(map(index, indices)), array=array, outside=fill)


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype in LOW_BIT_TYPES and "int" in dtype:
        whole, held = cast(value, "int32"), ml_dtypes.iinfo(dtype)
        fits = op("and", op("le", const(held.min, "int32"), whole), op("le", whole, const(held.max, "int32")))
        value = op("select", fits, whole, const(0, "int32")) if "float" in value.dtype else whole
    elif value.dtype in LOW_BIT_TYPES:
        exact = "int32" if "int" in value.dtype else "float32"
        if dtype != exact:
            return cast(cast(value, exact), dtype)
    if dtype in FP16_TYPES and isinstance(value, Op) and (value.name, value.args[0].dtype) == ("cast", dtype):
        return value.args[0] if value.dtype in FLOATS else Op.intern(dtype, (value,), name="cast")
    if dtype in FLOATS and (number := value_of(value)) is not None:
        return const(number, dtype)
    return Op.intern(dtype, (value,), name="cast")


def bitcast(value: Expr, dtype: str) -> Expr:
    return Op.intern(dtype, (value,), name="bitcast")


def byte_dot(bits: int, words: Sequence[Expr], signed: Sequence[Expr], start: Expr) -> Expr:
    """`start` plus the products of the bytes of int32 `words`, lowest first, with as many int8 numbers.

    The bytes are unsigned, and below 2^bits. Knowing that, a device can sum some of them in 16 bits.
    """
    fours = [op("word", *signed[at : at + 4]) for at in range(0, len(signed), 4)]
    return op(f"{BYTE_DOT}{bits}", *(x for pair in zip(words, fours) for x in pair), start)


def is_byte_dot(expr: Expr) -> TypeGuard[Op]:
    return isinstance(expr, Op) and expr.name.startswith(BYTE_DOT)


def without_byte_dot(expr: Expr) -> Expr:
    """A rewrite rule: a `byte_dot` as the sum that it equals."""
    if not is_byte_dot(expr):
        return expr
    total = expr.args[-1]
    for word, four in zip(expr.args[::2], expr.args[1::2]):
        for at, signed in enumerate(four.args):
            byte = op("and", op("shr", word, const(8 * at, "int32")), const(255, "int32"))
            total = op("add", total, op("mul", byte, cast(signed, "int32")))
    return total


def all_of(conditions: Sequence[Expr]) -> Expr:
    result = TRUE
    for condition in dict.fromkeys(conditions):
        result = op("and", result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Op) and condition.name == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [condition]


def in_range(value: Expr, start: Size, stop: Size) -> Expr:
    return op("and", op("le", index(start), value), op("lt", value, index(stop)))


def op(name: str, *args: Expr) -> Expr:
    """An operation on arguments whose types already agree, after constant folding."""
    if (folded := _fold(name, args)) is not None:
        return folded
    return Op.intern("bool" if name in COMPARISONS else args[-1].dtype, args, name=name)


def _fold(name: str, args: tuple[Expr, ...]) -> Expr | None:
    first, last = args[0], args[-1]
    match name:
        case "select" if first in (TRUE, FALSE) or args[1] is last:
            return last if first is FALSE else args[1]
        case "mux" if (chosen := value_of(first)) is not None:
            return args[1 + int(chosen)] if 0 <= chosen < len(args) - 1 else last
        case "and" | "or" if first.dtype == "bool" and (first in (TRUE, FALSE) or last in (TRUE, FALSE)):
            neutral = TRUE if name == "and" else FALSE
            known, other = (first, last) if first in (TRUE, FALSE) else (last, first)
            return other if known is neutral else known
        case "not" if first in (TRUE, FALSE):
            return FALSE if first is TRUE else TRUE
    if len(args) == 2 and isinstance(first, Index) and isinstance(last, Index):
        return _fold_indices(name, first, last)
    if name in ("mul", "div") and value_of(last) == 1:
        return first
    return last if name == "mul" and value_of(first) == 1 else None


def _unless_it_wraps(result: Index) -> Index | None:
    """Index arithmetic is exact and the machine's wraps, so they agree only on what fits in 64 bits."""
    if not result.terms:
        return index((result.offset + 2**63) % 2**64 - 2**63)
    widest = max(map(abs, result.range))
    if math.isinf(widest):  # a symbolic size counts elements that are in memory
        widest = abs(result.offset) + sum(map(abs, result.terms.values())) * 2**32
    return result if widest < 2**63 else None


@lru_cache(maxsize=8192)
def _fold_indices(name: str, a: Index, b: Index) -> Expr | None:
    match name:
        case "add":
            return _unless_it_wraps(a + b)
        case "sub":
            return _unless_it_wraps(a - b)
        case "mul":
            return _unless_it_wraps(a * b)
        case "min":
            return minimum(a, b)
        case "max":
            return maximum(a, b)
        case "div" | "mod" if b.range[0] > 0:
            return a // b if name == "div" else a % b
        case "lt" | "le":
            spare = slack(name, a, b)
            if never_negative(spare):
                return TRUE
            if never_negative(-1 - spare):
                return FALSE
            if (product := _without_division(spare)) is not None:
                return op("le", index(0), product)
        case "eq" | "ne":
            low, high = (a - b).range
            if a is b or low > 0 or high < 0:
                return TRUE if (a is b) == (name == "eq") else FALSE
    return None


def _without_division(spare: Index) -> Index | None:
    """Another index of the same sign, if this one compares a quotient by a symbol with a size.

    That is the bounds test of a flattened image, and vectors have no integer division.
    """
    moving = [(atom, scale) for atom, scale in spare.terms.items() if is_moving(atom)]
    match moving:
        case [(Compound(kind="div", parts=(value, divisor)) as quotient, 1 | -1 as scale)]:
            rest = spare - quotient * scale
            is_small = max(map(abs, (rest.offset, *rest.terms.values()))) < 2**16  # so no product wraps
            if is_small and divisor.terms and divisor.range[0] > 0 and not is_moving(divisor):
                return value + rest * divisor if scale > 0 else (rest + 1) * divisor - 1 - value
    return None


def slack(comparison: str, a: Index, b: Index) -> Index:
    """An index that is not negative exactly when a < b, for "lt", or a <= b, for "le"."""
    return b - a - 1 if comparison == "lt" else b - a


class Pack(Expr):
    """Its arguments side by side, as one value. Its type, such as "float32x4", can also be an access's."""

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return pack(args)


class Lane(Expr):
    """One element of a packed value."""

    number: int

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        return lane(args[0], self.number)


def lane(packed: Expr, number: int) -> Expr:
    return Lane.intern(lanes_of(packed.dtype)[0], (packed,), number=number)


def pack(values: Sequence[Expr]) -> Expr:
    dtype, first = f"{values[0].dtype}x{len(values)}", values[0]
    if isinstance(first, Lane) and first.args[0].dtype == dtype:
        whole = first.args[0]
        if all(value is lane(whole, number) for number, value in enumerate(values)):
            return whole
    return Pack.intern(dtype, tuple(values))


def lanes_of(dtype: str) -> tuple[str, int]:
    """A type's element type, and how many of those it packs."""
    element, _, count = dtype.partition("x")
    return element, int(count or 1)


def bytes_of(dtype: str) -> int:
    element, count = lanes_of(dtype)
    return itemsize(element) * count


def whole_vector(expr: Expr, var: Var) -> Expr:
    """A rewrite rule: a bound that all the lanes of `var` pass or fail together becomes one scalar test."""
    if isinstance(expr, Op) and expr.name in ("lt", "le") and var in expr.free:
        low, high = expr.args
        if isinstance(low, Index) and isinstance(high, Index):
            vectors = slack(expr.name, low, high) // var.size
            if var not in vectors.free:
                return op("le", index(0), vectors)
    return expr
