"""Elementwise arithmetic, comparisons, logic, casts and transcendental functions, with broadcasting."""

import math
import operator
from collections.abc import Callable

import ml_dtypes

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS, INTEGERS, itemsize
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term, apply, checked_dtype, reinterpreted, shifted
from tilewright.ops.arguments import (
    TensorOrNumber,
    binary,
    binary_operator,
    of_tensors,
    pointwise,
    unary_operator,
)

Formula = Callable[[Term, Term], Term]

_HUGE = 1e9  # from here on, v * v + 1 is v * v in every float type
POWERS_OF_TWO = "float8_e8m0fnu"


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


def _sign(v: Term) -> Term:
    return te.select(v > 0, 1, te.select(v < 0, te.const(0, v.dtype) - 1, v))


add = binary_operator("add", operator.add)
sub = binary_operator("sub", operator.sub)
mul = binary_operator("mul", operator.mul)
power = binary_operator("power", _by_type(te.power, _integer_power))
maximum = binary_operator("maximum", te.maximum)
minimum = binary_operator("minimum", te.minimum)

negative = unary_operator("negative", operator.neg)
absolute = unary_operator("absolute", abs)
sign = unary_operator("sign", _sign)
reciprocal = unary_operator("reciprocal", lambda v: 1 / v)
sqrt = unary_operator("sqrt", te.sqrt)
floor = unary_operator("floor", te.floor)
ceil = unary_operator("ceil", te.ceil)


def rint(x: Tensor) -> Tensor:
    """The nearest whole number, with ties to even."""
    return pointwise("rint", te.round, x)


def div(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """Integers round towards zero, and give 0 for a divisor of 0."""
    return binary("div", _by_type(operator.truediv, _quotient_towards_zero), a, b)


def mod(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """The remainder that has the divisor's sign."""
    return binary("mod", _by_type(_float_mod, operator.mod), a, b)


def fmod(a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    """The remainder that has the dividend's sign."""
    return binary("fmod", _by_type(_float_fmod, _integer_fmod), a, b)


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


def clip(x: Tensor, *, low: float, high: float) -> Tensor:
    """Where the bounds cross, `high` wins."""
    return pointwise("clip", lambda v: te.clamp(v, low, high), x)


@of_tensors
def cast(x: Tensor, *, dtype: str) -> Tensor:
    if x.dtype == checked_dtype(dtype):
        return x
    return pointwise("cast", lambda v: v != 0 if dtype == "bool" else v.astype(dtype), x)


# Comparisons, logic, and operators on the bits of each element.


equal = binary_operator("equal", operator.eq)
not_equal = binary_operator("not_equal", operator.ne)
less = binary_operator("less", operator.lt)
less_equal = binary_operator("less_equal", operator.le)
greater = binary_operator("greater", operator.gt)
greater_equal = binary_operator("greater_equal", operator.ge)
bitwise_and = binary_operator("bitwise_and", operator.and_)
bitwise_or = binary_operator("bitwise_or", operator.or_)
bitwise_xor = binary_operator("bitwise_xor", operator.xor)
bitwise_not = unary_operator("bitwise_not", operator.invert)
is_nan = unary_operator("is_nan", lambda v: v != v)


def is_inf(x: Tensor, *, negative: bool = True, positive: bool = True) -> Tensor:
    return pointwise("is_inf", lambda v: ((v == -math.inf) & negative) | ((v == math.inf) & positive), x)


def where(condition: Tensor, a: TensorOrNumber, b: TensorOrNumber) -> Tensor:
    return pointwise("where", te.select, condition, a, b)


def shift(x: Tensor, amounts: Tensor, *, left: bool) -> Tensor:
    """A right shift copies the sign. An amount outside [0, bits) shifts every bit out."""
    if x.dtype not in INTEGERS:
        raise ExpressionError(f"only integers can be shifted, not {x.dtype}.")
    bits, name = 8 * itemsize(x.dtype), "shl" if left else "shr"

    def element(v: Term, amount: Term) -> Term:
        emptied = shifted(name, shifted(name, v, bits - 1), 1)
        for bit in range(bits.bit_length() - 1):
            v = te.select((amount & (1 << bit)) != 0, shifted(name, v, 1 << bit), v)
        return te.select((amount >= 0) & (amount < bits), v, emptied)

    return binary("shift", element, x, amounts)


def reinterpret(x: Tensor, *, dtype: str) -> Tensor:
    """The same bits as another type of the same width."""
    if itemsize(x.dtype) != itemsize(dtype):
        raise ExpressionError(f"{x.dtype} and {dtype} differ in width, so they cannot share bits.")
    if x.dtype == dtype:
        return x
    if {x.dtype, dtype} <= {*INTEGERS, "bool"}:
        return pointwise("reinterpret", lambda v: v != 0 if dtype == "bool" else v.astype(dtype), x)
    return pointwise("reinterpret", lambda v: reinterpreted(v, dtype), x)


# Casts to the 8-bit floats, with ONNX's options for values that they cannot hold.


def saturating_cast(x: Tensor, *, dtype: str, infinities: bool = True) -> Tensor:
    """What is too large becomes the largest value, and so do the `infinities`."""
    most = float(ml_dtypes.finfo(dtype).max)

    def formula(v: Term) -> Term:
        v = _widened(v)
        clamped = te.clamp(v, -most, most)
        return (clamped if infinities else te.select(abs(v) == math.inf, v, clamped)).astype(dtype)

    return pointwise("cast", formula, x)


def power_of_two(x: Tensor, *, rounding: str, saturate: bool) -> Tensor:
    """The size of each element, rounded "up", "down" or to the "nearest" bare exponent."""
    least, most = 2.0**-127, 2.0**127

    def formula(v: Term) -> Term:
        size = abs(_widened(v))
        clamped = te.clamp(size, least, most)
        power = clamped.astype(POWERS_OF_TWO).astype(size.dtype)
        if rounding == "up":
            power = te.select(power < clamped, power * 2.0, power)
        elif rounding == "down":
            power = te.select(power > clamped, power * 0.5, power)
        return (power if saturate else te.select(size == clamped, power, math.nan)).astype(POWERS_OF_TWO)

    return pointwise("cast", formula, x)


def _widened(v: Term) -> Term:
    return v if v.dtype == "float64" else v.astype("float32")


# Exponentials, logarithms and trigonometry. What the language lacks is built from what it has.


def log1p(v: Term) -> Term:
    """log(1 + v). Near 0 it is a series: the usual correction by (1 + v) - 1 would be reassociated away."""
    s = v / (2 + v)
    series = te.const(0, v.dtype)
    for n in range(9 if v.dtype == "float32" else 19, 0, -2):
        series = series * (s * s) + 2 / n
    return te.select(abs(v) < 0.25, s * series, te.log(1 + v))


def expm1(v: Term) -> Term:
    """exp(v) - 1, without cancellation near 0."""
    return te.tanh(v / 2) * (te.exp(v) + 1)


def _with_sign_of(v: Term, magnitude: Term) -> Term:
    return te.select(v < 0, -magnitude, magnitude)


def _atan(v: Term) -> Term:
    t = te.minimum(abs(v), 1 / abs(v))
    angle = t / (1 + 0.28 * t * t)
    for _ in range(1 if v.dtype == "float32" else 2):  # adding tan(error) cubes the error, at first 0.005
        sine, cosine = te.sin(angle), te.cos(angle)
        angle = angle + (t * cosine - sine) / (cosine + t * sine)
    return _with_sign_of(v, te.select(abs(v) > 1, math.pi / 2 - angle, angle))


def _cosh(v: Term) -> Term:
    # exp(v) overflows a little before exp(v) / 2 does.
    return te.exp(abs(v) - 1) * (math.e / 2) + te.exp(-abs(v)) / 2


def _asinh(v: Term) -> Term:
    a = abs(v)
    moderate = log1p(a + a * a / (1 + te.sqrt(1 + a * a)))
    return _with_sign_of(v, te.select(a > _HUGE, te.log(a) + math.log(2), moderate))


def _acosh(v: Term) -> Term:
    moderate = log1p((v - 1) + te.sqrt(v - 1) * te.sqrt(v + 1))
    return te.select(v > _HUGE, te.log(v) + math.log(2), moderate)


exp = unary_operator("exp", te.exp)
log = unary_operator("log", te.log)
erf = unary_operator("erf", te.erf)
sin = unary_operator("sin", te.sin)
cos = unary_operator("cos", te.cos)
tan = unary_operator("tan", lambda v: te.sin(v) / te.cos(v))
asin = unary_operator("asin", lambda v: _atan(v / te.sqrt((1 - v) * (1 + v))))
acos = unary_operator("acos", lambda v: 2 * _atan(te.sqrt((1 - v) / (1 + v))))
atan = unary_operator("atan", _atan)
sinh = unary_operator("sinh", lambda v: te.tanh(v) * _cosh(v))
cosh = unary_operator("cosh", _cosh)
tanh = unary_operator("tanh", te.tanh)
asinh = unary_operator("asinh", _asinh)
acosh = unary_operator("acosh", _acosh)
atanh = unary_operator("atanh", lambda v: _with_sign_of(v, log1p(2 * abs(v) / (1 - abs(v))) / 2))


def log_one_plus(x: Tensor) -> Tensor:
    return pointwise("log_one_plus", log1p, x)


def exp_minus_one(x: Tensor) -> Tensor:
    return pointwise("exp_minus_one", expm1, x)
