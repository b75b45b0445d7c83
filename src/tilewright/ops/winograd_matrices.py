"""Winograd's minimal filtering along one axis: the matrices, and how to multiply by them cheaply."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from tilewright.ir.term import Term, fma

Matrix: TypeAlias = list[list[Fraction]]

MOST_POINTS = 8  # of one interpolation, beyond which rounding errors grow quickly
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)  # taken from the start, with infinity last
_SIX_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)


class Filtering(NamedTuple):
    """A tile of outputs is a_t x ((g x taps) * (b_t x inputs)), where b_t is square."""

    b_t: Matrix
    g: Matrix
    a_t: Matrix
    stride: int = 1

    @property
    def tile(self) -> int:
        return len(self.a_t)

    @property
    def side(self) -> int:
        """The number of products, and of inputs."""
        return len(self.b_t)

    @property
    def taps(self) -> int:
        return len(self.g[0])

    @property
    def error_gain(self) -> float:
        """How many times the direct form's rounding error the worst output has, on random numbers."""
        sizes = [math.hypot(*g) * math.hypot(*b) for g, b in zip(self.g, self.b_t)]
        worst = max(math.hypot(*(a * n for a, n in zip(row, sizes))) for row in self.a_t)
        return worst / math.sqrt(self.taps)


@functools.cache
def filtering(tile: int, taps: int, stride: int = 1) -> Filtering:
    """With a stride, each phase of the input is filtered on its own by its share of the taps."""
    side, zero = (tile - 1) * stride + taps, Fraction(0)
    whole = Filtering([], [], [[] for _ in range(tile)], stride)

    def spread(row: list[Fraction], phase: int, length: int) -> list[Fraction]:
        return [row[i // stride] if i % stride == phase else zero for i in range(length)]

    for phase in range(stride):
        own = len(range(phase, taps, stride))
        count = tile + own - 1
        if own == 1:
            same = [[Fraction(i == j) for j in range(tile)] for i in range(tile)]
            part = Filtering(same, [[Fraction(1)]] * tile, same)
        else:
            part = interpolation(_SIX_POINTS if count == 6 else _POINTS[: count - 1], own)
        whole.b_t.extend(spread(row, phase, side) for row in part.b_t)
        whole.g.extend(spread(row, phase, taps) for row in part.g)
        for row, more in zip(whole.a_t, part.a_t):
            row.extend(more)
    return whole


def interpolation(finite: Sequence[float], taps: int) -> Filtering:
    """By Lagrange's formula, at these points and at infinity."""
    points, tile = list(map(Fraction, finite)), len(finite) + 2 - taps

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)] + [Fraction(0)] * len(points)
        for root in roots:
            coefficients = [
                low - root * high for low, high in zip([Fraction(0), *coefficients], coefficients)
            ]
        return coefficients

    others = [[q for q in points if q != p] for p in points]
    b_t = [*map(with_roots, others), with_roots(points)]
    g = [[p**k / math.prod(p - q for q in rest) for k in range(taps)] for p, rest in zip(points, others)]
    a_t = [[*(p**i for p in points), Fraction(i == tile - 1)] for i in range(tile)]
    return Filtering(b_t, [*g, [Fraction(k == taps - 1) for k in range(taps)]], a_t)


def transform(matrix: Matrix, inputs: Sequence[Term]) -> list[Term]:
    """matrix x inputs with no zeros, written so that the points p and -p share their work."""
    results: list[Term] = []
    if len(matrix) < len(inputs):  # the points are columns: share the sum and the difference of each pair
        for row in matrix:
            terms = []
            for p, *twin in _twins(list(zip(*matrix))):
                x = inputs[p]
                for q in twin:
                    x = x + inputs[q] if row[p] == row[q] else x - inputs[q]
                terms.append((row[p], x))
            results.append(_combine(terms))
        return results
    for p, *twin in _twins(matrix):  # the points are rows: share the even and the odd parts
        if twin:
            both = list(zip(matrix[p], matrix[twin[0]], inputs))
            even, odd = (_combine([((a + sign * b) / 2, x) for a, b, x in both]) for sign in (1, -1))
            results += [even + odd, even - odd]
        else:
            results.append(_combine(list(zip(matrix[p], inputs))))
    return results


def _twins(lines: Sequence[Sequence[Fraction]]) -> list[list[int]]:
    """The numbers of the lines, with neighbours together if they differ in some signs and in nothing else."""
    found: list[list[int]] = []
    for n, line in enumerate(lines):
        before = lines[n - 1] if found and len(found[-1]) == 1 else ()
        same_signs = {a * b > 0 for a, b in zip(before, line) if a}
        if [*map(abs, before)] == [*map(abs, line)] and same_signs == {True, False}:
            found[-1].append(n)
        else:
            found.append([n])
    return found


def _combine(terms: Sequence[tuple[Fraction, Term]]) -> Term:
    """Starting from a term whose weight is 1 makes each of the others a single multiply-add."""
    (weight, x), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    number = float if "float" in x.dtype else int
    result = x * number(weight)
    for weight, x in rest:
        if number is float and abs(weight) != 1:
            result = fma(x, float(weight), result)
        else:
            result = result + x * number(weight) if weight > 0 else result - x * number(-weight)
    return result
