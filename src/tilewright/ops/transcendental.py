"""Exponentials, logarithms and trigonometry. What the language lacks is built from what it has."""

import math

from tilewright import te
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import pointwise


def exp(x: Tensor) -> Tensor:
    return pointwise("exp", te.exp, x)


def log(x: Tensor) -> Tensor:
    return pointwise("log", te.log, x)


def log_one_plus(x: Tensor) -> Tensor:
    return pointwise("log_one_plus", log1p, x)


def exp_minus_one(x: Tensor) -> Tensor:
    return pointwise("exp_minus_one", expm1, x)


def erf(x: Tensor) -> Tensor:
    return pointwise("erf", te.erf, x)


def sin(x: Tensor) -> Tensor:
    return pointwise("sin", te.sin, x)


def cos(x: Tensor) -> Tensor:
    return pointwise("cos", te.cos, x)


def tan(x: Tensor) -> Tensor:
    return pointwise("tan", lambda v: te.sin(v) / te.cos(v), x)


def asin(x: Tensor) -> Tensor:
    return pointwise("asin", lambda v: _atan(v / te.sqrt((1 - v) * (1 + v))), x)


def acos(x: Tensor) -> Tensor:
    return pointwise("acos", lambda v: 2 * _atan(te.sqrt((1 - v) / (1 + v))), x)


def atan(x: Tensor) -> Tensor:
    return pointwise("atan", _atan, x)


def sinh(x: Tensor) -> Tensor:
    return pointwise("sinh", lambda v: te.tanh(v) * _cosh(v), x)


def cosh(x: Tensor) -> Tensor:
    return pointwise("cosh", _cosh, x)


def tanh(x: Tensor) -> Tensor:
    return pointwise("tanh", te.tanh, x)


def asinh(x: Tensor) -> Tensor:
    return pointwise("asinh", _asinh, x)


def acosh(x: Tensor) -> Tensor:
    return pointwise("acosh", _acosh, x)


def atanh(x: Tensor) -> Tensor:
    return pointwise("atanh", lambda v: _with_sign_of(v, log1p(2 * abs(v) / (1 - abs(v))) / 2), x)


_HUGE = 1e9  # from here on, v * v + 1 is v * v in every float type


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
