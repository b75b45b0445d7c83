"""The parts of a Fourier transform by matrix products. A complex number is a last axis of size 2."""

import math

from tilewright import te
from tilewright.ir.index import Size, maximum
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term


def basis(sign: Tensor, *, length: Size, shape: tuple[Size, int, Size, int]) -> Tensor:
    """The real matrix (inputs, parts, outputs, parts) that multiplies by exp(sign * 2πi * n * k / length).

    `sign` is a scalar, 1 or -1. A real result is the inverse of half a spectrum.
    """

    def element(n: Term, given: Term, k: Term, part: Term) -> Term:
        cosine, sine = _unit(n * k, length, sign.dtype)
        sine = sine * sign[()]
        entry = te.select(given == part, cosine, te.select(part == 1, sine, -sine))
        # All but the constant and the highest frequency also stand for their mirror images.
        return entry if shape[3] == 2 else te.select((n == 0) | (2 * n == length), entry, 2 * entry)

    return te.compute(shape, element, "basis")


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """The product of complex numbers, of which `factors` spans the last axes."""

    def element(*at: Term) -> Term:
        inner, part = at[x.rank - factors.rank : -1], at[-1]
        across = x[(*at[:-1], 1 - part)] * factors[(*inner, 1)]
        return x[at] * factors[(*inner, 0)] + te.select(part == 0, -across, across)

    return te.compute(x.shape, element, "rotate")


def frames(signal: Tensor, *, length: Size, step: int) -> Tensor:
    """(batch, samples, parts) as (batch, frames, length, parts)."""
    batch, samples, parts = signal.shape
    shape = (batch, (samples - length) // step + 1, length, parts)
    return te.compute(shape, lambda b, f, i, part: signal.padded([b, f * step + i, part], 0), "frames")


def _unit(top: Term, length: Size, dtype: str) -> tuple[Term, Term]:
    """The cosine and sine of 2π * top / length. Whole quarters are split off, so that zeros are exact."""
    period = maximum(length, 1)
    quarters = 4 * (top % period)
    quadrant = quarters // period
    angle = (quarters % period).astype(dtype) / te.const(period, dtype) * (math.pi / 2)
    c, s = te.cos(angle), te.sin(angle)
    return te.mux(quadrant, [c, -s, -c, s]), te.mux(quadrant, [s, c, -s, -c])
