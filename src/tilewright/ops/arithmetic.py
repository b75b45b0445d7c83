"""Elementwise arithmetic, with broadcasting."""

import math
import operator
from collections.abc import Callable

from tilewright import te
from tilewright.ir.expr import FLOATS
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, apply, checked_dtype
from tilewright.ops.arguments import of_tensors
from tilewright.ops.broadcasting import TensorOrNumber, binary, pointwise

Formula = Callable[[Term, Term], Term]


def add(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return binary("add", operator.add, a, b)


def sub(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return binary("sub", operator.sub, a, b)


def mul(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return binary("mul", operator.mul, a, b)


def div(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """Integers round towards zero, and give 0 for a divisor of 0."""
    return binary("div", _by_type(operator.truediv, _quotient_towards_zero), a, b)


def mod(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """The remainder that has the divisor's sign."""
    return binary("mod", _by_type(_float_mod, operator.mod), a, b)


def fmod(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """The remainder that has the dividend's sign."""
    return binary("fmod", _by_type(_float_fmod, _integer_fmod), a, b)


def power(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return binary("power", _by_type(te.power, _integer_power), a, b)


def half_power(x: Tensor) -> Tensor:
    """`power(x, 0.5)`, which is the square root but at -inf and -0."""
    return pointwise("half_power", lambda v: te.select(v == -math.inf, math.inf, te.sqrt(v) + 0), x)


def real_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Integers to a power of floats. The fraction is dropped, and a whole exponent loses no digit."""

    def formula(base: Term, by: Term) -> Term:
        real = te.power(base.astype("float64"), by.astype("float64"))
        whole = (te.floor(by) == by) & (by >= 0) & (by < 64) & (abs(real) < te.limits(base.dtype)[1])
        return te.select(whole, _integer_power(base, by.astype(base.dtype)), real.astype(base.dtype))

    return pointwise("power", formula, x, exponent)


def maximum(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return binary("maximum", te.maximum, a, b)


def minimum(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return binary("minimum", te.minimum, a, b)


def clip(x: Tensor, *, low: float, high: float) -> Tensor:
    """Where the bounds cross, `high` wins."""
    return pointwise("clip", lambda v: te.minimum(te.maximum(v, low), high), x)


def negative(x: Tensor) -> Tensor:
    return pointwise("negative", operator.neg, x)


def absolute(x: Tensor) -> Tensor:
    return pointwise("absolute", abs, x)


def sign(x: Tensor) -> Tensor:
    return pointwise("sign", lambda v: te.select(v > 0, 1, te.select(v < 0, te.const(0, v.dtype) - 1, v)), x)


def reciprocal(x: Tensor) -> Tensor:
    return pointwise("reciprocal", lambda v: 1 / v, x)


def sqrt(x: Tensor) -> Tensor:
    return pointwise("sqrt", te.sqrt, x)


def floor(x: Tensor) -> Tensor:
    return pointwise("floor", te.floor, x)


def ceil(x: Tensor) -> Tensor:
    return pointwise("ceil", te.ceil, x)


def rint(x: Tensor) -> Tensor:
    """The nearest whole number, with ties to even."""
    return pointwise("rint", te.round, x)


@of_tensors
def cast(x: Tensor, *, dtype: str) -> Tensor:
    if x.dtype == checked_dtype(dtype):
        return x
    return pointwise("cast", lambda v: v != 0 if dtype == "bool" else v.astype(dtype), x)


def _by_type(of_floats: Formula, of_integers: Formula) -> Formula:
    return lambda a, b: of_floats(a, b) if a.dtype in FLOATS else of_integers(a, b)


def _rounded_away(a: Term, b: Term) -> Term:
    """Whether the language's floor division went away from zero."""
    return (a % b != 0) & ((a < 0) ^ (b < 0))


def _quotient_towards_zero(a: Term, b: Term) -> Term:
    return te.select(_rounded_away(a, b), a // b + 1, a // b)


def _integer_fmod(a: Term, b: Term) -> Term:
    return te.select(_rounded_away(a, b), a % b - b, a % b)


def _float_fmod(a: Term, b: Term) -> Term:
    return apply("fmod", a, b)


def _float_mod(a: Term, b: Term) -> Term:
    rest = _float_fmod(a, b)
    zero = te.select(b < 0, te.const(-0.0, a.dtype), 0)
    return te.select(rest == 0, zero, te.select((rest < 0) ^ (b < 0), rest + b, rest))


def _integer_power(base: Term, exponent: Term) -> Term:
    """By squaring. Six bits are enough: beyond them only the powers of -1, 0 and 1 fit in 64 bits."""
    result, square = te.const(1, base.dtype), base
    for bit in range(6):
        result = te.select((exponent & (1 << bit)) != 0, result * square, result)
        square = square * square
    return te.select(((exponent < 0) | (exponent > 63)) & (abs(base) != 1), 0, result)
