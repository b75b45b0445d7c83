"""The parts of a Fourier transform by matrix products. A complex number is a last axis of size 2."""

import math
import operator
from collections.abc import Callable

from tilewright import te
from tilewright.ir.index import Size, maximum
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term


def basis(sign: Tensor, *, length: Size, shape: tuple[Size, int, Size, int]) -> Tensor:
    """The real matrix (inputs, parts, outputs, parts) that multiplies by exp(sign * 2πi * n * k / length).

    `sign` is a scalar, 1 or -1. A real result is the inverse of half a spectrum.
    """

    def element(n: Term, given: Term, k: Term, part: Term) -> Term:
        cosine, sine = cosines[n, k], sines[n, k] * sign[()]
        entry = te.select(given == part, cosine, te.select(part == 1, sine, -sine))
        # All but the constant and the highest frequency also stand for their mirror images.
        return entry if shape[3] == 2 else te.select((n == 0) | (2 * n == length), entry, 2 * entry)

    cosines, sines = _roots((shape[0], shape[2]), operator.mul, length, sign.dtype)
    return te.compute(shape, element, "basis")


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """The product of complex numbers, of which `factors` spans the last axes."""

    def element(*at: Term) -> Term:
        inner, part = at[x.rank - factors.rank : -1], at[-1]
        across = x[(*at[:-1], 1 - part)] * factors[(*inner, 1)]
        return x[at] * factors[(*inner, 0)] + te.select(part == 0, -across, across)

    return te.compute(x.shape, element, "rotate")


def chirp(sign: Tensor, *, length: Size, count: Size, turn: Size) -> Tensor:
    """exp(sign * πi * m² / length) for `count` values of m: up from 0 and, from `turn` on, down to 1."""

    def element(j: Term, part: Term) -> Term:
        m = te.select(j < turn, j, count - j)
        return te.select(part == 0, cosines[m], sines[m] * sign[()])

    cosines, sines = _roots((count,), lambda m: m * m, 2 * length, sign.dtype)
    return te.compute((count, 2), element, "chirp")


def extended(x: Tensor, *, count: Size, half_of: Size | None) -> Tensor:
    """Complex numbers, with zeros up to `count` of them.

    If they are `half_of` a spectrum of that length, those that also stand for a mirror image are doubled.
    """

    def element(*at: Term) -> Term:
        value, n = x.padded(at, 0), at[-2]
        return value if half_of is None else te.select((n == 0) | (2 * n == half_of), value, 2 * value)

    return te.compute((*x.shape[:-2], count, 2), element, "extended")


def frames(signal: Tensor, *, length: Size, step: int) -> Tensor:
    """(batch, samples, parts) as (batch, frames, length, parts)."""
    batch, samples, parts = signal.shape
    shape = (batch, (samples - length) // step + 1, length, parts)
    return te.compute(shape, lambda b, f, i, part: signal.padded([b, f * step + i, part], 0), "frames")


def _roots(shape: tuple[Size, ...], top: Callable[..., Term], period: Size, dtype: str) -> tuple[Tensor, ...]:
    """The cosines and sines of 2π * top / period. Whole quarters are split off, so that zeros are exact.

    That is done in float64, which holds these whole numbers exactly and, unlike int64, divides in vectors.
    """

    def element(*at: Term) -> tuple[Term, Term]:
        whole = te.const(maximum(period, 1), "float64")
        quarters = 4 * top(*(i.astype("float64") for i in at))
        turns = te.floor(quarters / whole)
        angle = ((quarters - turns * whole) / whole * (math.pi / 2)).astype(dtype)
        c, s, quadrant = te.cos(angle), te.sin(angle), turns - 4 * te.floor(turns / 4)
        is_odd, is_opposite = (quadrant == 1) | (quadrant == 3), quadrant >= 2
        c, s = te.select(is_odd, -s, c), te.select(is_odd, c, s)
        return te.select(is_opposite, -c, c), te.select(is_opposite, -s, s)

    return te.compute_many(shape, element, "roots")
