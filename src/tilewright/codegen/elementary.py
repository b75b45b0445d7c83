"""float32 functions as plain arithmetic, which vectorises and needs no library.

exp, log, tanh and erf are within a few ulp. pow, sin and cos work in float64, and are within one ulp for
every argument.
"""

import math
from collections.abc import Callable, Container, Sequence

from tilewright import te
from tilewright.ir.expr import Op
from tilewright.ir.node import Expr
from tilewright.ir.term import Term, fma, reinterpreted, shifted

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_WIDE_ROUNDER = 1.5 * 2**52

# 1/π in pieces of 28 bits, whose products with a float32 are exact in float64, and then what is left.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F  # times 2^196
_INVERSE_PI_PIECES = (
    *((_INVERSE_PI >> shift) % 2**28 * 2.0 ** (shift - 196) for shift in range(168, 55, -28)),
    _INVERSE_PI % 2**56 * 2.0**-196,
)

# A minimax fit of exp within ln(2) / 2 of 0, with a relative error of 3e-9.
_EXP = (1.0, 1.0, 0.499999934, 0.166665204, 0.0416683908, 0.00836874521, 0.00138145401)

# A minimax fit of erf(x) / x in x², with a relative error of 2e-8 up to where erf rounds to 1.
_ERF_LIMIT = 3.92
_ERF_ABOVE = (1.12837915, 0.190404698, 0.052748493, 0.00376554125, 0.000284881044, 2.05010166e-06)
_ERF_BELOW = (1.0, 0.502074511, 0.114108383, 0.0149690663, 0.00116251711, 3.80917749e-05)


def expander(names: Container[str]) -> Callable[[Expr], Expr]:
    """A rewrite rule that writes out the float32 functions that have these names."""

    def expand(expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.dtype == "float32" and expr.name in names:
            return EXPANSIONS[expr.name](*map(Term, expr.args)).expr
        return expr

    return expand


def _exp(x: Term) -> Term:
    """The series times 2^n, in two factors so that a subnormal result is rounded only once.

    At the lower bound both factors are 0. So the many zeros of an attention mask come about with no
    underflow, which is very slow on some CPUs.
    """
    bounded = te.maximum(te.minimum(x, 89.0), -254 * math.log(2))
    biased = fma(bounded, math.log2(math.e), _ROUNDER + 254)  # with the bias of both factors
    n = biased - (_ROUNDER + 254)
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, bounded))
    both = reinterpreted(biased, "int32")
    first = shifted("shl", both, 22) & 0x7F800000
    second = shifted("shl", both, 23) - first
    return _polynomial(rest, _EXP) * reinterpreted(first, "float32") * reinterpreted(second, "float32")


def _decompose(x: Term) -> tuple[Term, Term]:
    """The n and the mantissa for which a positive x is mantissa * 2^n."""
    subnormal = x < 2.0**-126
    bits = reinterpreted(te.select(subnormal, x * 2.0**24, x), "int32")
    exponent = shifted("shr", bits - 0x3F3504F3, 23)  # so that the mantissa is in [sqrt(1/2), sqrt(2))
    mantissa = reinterpreted(bits - shifted("shl", exponent, 23), "float32")
    return exponent.astype("float32") - te.select(subnormal, 24.0, 0.0), mantissa


def _log(x: Term) -> Term:
    n, mantissa = _decompose(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    result = fma(n, _LN2_HIGH, fma(s, _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]), n * _LN2_LOW))
    special = te.select(x == 0.0, -math.inf, te.select(x == math.inf, math.inf, math.nan))
    return te.select((x > 0.0) & (x < math.inf), result, special)


def _tanh(x: Term) -> Term:
    near_zero = x * _polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925))
    far = 1.0 - 2.0 / (_exp(2.0 * abs(x)) + 1.0)
    return te.select(abs(x) < 0.35, near_zero, te.select(x < 0.0, -far, far))


def _erf(x: Term) -> Term:
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return te.minimum(te.maximum(te.select(abs(x) > _ERF_LIMIT, x, ratio), -1.0), 1.0)


def _pow(x: Term, y: Term) -> Term:
    size = abs(x)
    n, mantissa = (part.astype("float64") for part in _decompose(size))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    log2 = n + s * _polynomial(s * s, [2 / k / math.log(2) for k in range(1, 15, 2)])
    log2 = te.select(size < math.inf, log2, size.astype("float64"))
    log2 = te.select(size == 0.0, -math.inf, log2)
    bounded = te.minimum(te.maximum(y.astype("float64") * log2, -160.0), 130.0)
    biased = bounded + _WIDE_ROUNDER
    rest = bounded - (biased - _WIDE_ROUNDER)
    scale = reinterpreted(shifted("shl", reinterpreted(biased, "int64") + 1023, 52), "float64")
    power = _polynomial(rest, [math.log(2) ** k / math.factorial(k) for k in range(9)]) * scale
    result = te.select((size == 1.0) | (y == 0.0), 1.0, power.astype("float32"))
    whole = te.floor(y) == y
    negated = (reinterpreted(x, "int32") < 0) & whole & (te.floor(y * 0.5) * 2.0 != y)
    return te.select((x < 0.0) & (size < math.inf) & ~whole, math.nan, te.select(negated, -result, result))


def _sin(x: Term) -> Term:
    return te.select(x == 0.0, x, _wave(x, 0.0))  # which keeps the sign of a zero


def _cos(x: Term) -> Term:
    return _wave(x, 0.5)


def _wave(x: Term, phase: float) -> Term:
    """sin(x + phase * π). Multiples of π are dropped piece by piece, so no digit of the rest is lost."""
    rest, dropped = te.const(phase, "float64"), te.const(0.0, "float64")
    *exact, last = (x.astype("float64") * piece for piece in _INVERSE_PI_PIECES)
    for product in exact:
        total = rest + (product - 2.0 * te.round(product * 0.5))
        rest, dropped = total - te.round(total), dropped + te.round(total)
    angle = (rest + last) * math.pi
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    result = (angle * _polynomial(angle * angle, series)).astype("float32")
    return te.select(te.floor(dropped * 0.5) * 2.0 == dropped, result, -result)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    result = te.const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


EXPANSIONS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "pow": _pow,
    "sin": _sin,
    "cos": _cos,
}
