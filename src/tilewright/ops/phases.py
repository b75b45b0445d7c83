"""A strided transposed convolution as ordinary ones.

An output's position modulo the strides, its phase, decides which taps reach it. So each phase is a
convolution at stride 1, and phases with as many taps are together one, with that many times the channels.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import te
from tilewright.ir.index import Size
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term


class Phases(NamedTuple):
    """Along one axis, `number` phases from `first`, each of which has so many `taps`."""

    first: int
    number: int
    taps: int


def phase_groups(window: Sequence[int], strides: Sequence[int]) -> list[tuple[Phases, ...]]:
    """The phases of each convolution. Taps of 0 would make them all one, but let a NaN reach too far."""
    axes = []
    for taps, stride in zip(window, strides):
        fewer, longer = divmod(taps, stride)
        both = Phases(0, longer, fewer + 1), Phases(longer, stride - longer, fewer)
        axes.append([phases for phases in both if phases.number and phases.taps])
    return list(itertools.product(*axes))


def phase_weights(weights: Tensor, *, strides: Sequence[int], group: Sequence[Phases]) -> Tensor:
    """(channels, outputs, ...) to (phases * outputs, channels, ...), reversed."""
    (channels, outputs, *_), counts = weights.shape, [phases.number for phases in group]

    def element(k: Term, c: Term, *at: Term) -> Term:
        digits = [k // outputs // math.prod(counts[d + 1 :]) % n for d, n in enumerate(counts)]
        axes = zip(group, digits, at, strides)
        return weights[(c, k % outputs, *(x.first + p + (x.taps - 1 - j) * s for x, p, j, s in axes))]

    shape = (math.prod(counts) * outputs, channels, *(phases.taps for phases in group))
    return te.compute(shape, element, "weights")


def interleave_phases(
    *parts: Tensor, window: Sequence[int], strides: Sequence[int], crops: Sequence[int], shape: Sequence[Size]
) -> Tensor:
    """The convolutions' results as an image of `shape`, less the first `crops` of each spatial axis."""

    def element(n: Term, k: Term, *at: Term) -> Term:
        places = [(i + crop) // stride for i, crop, stride in zip(at, crops, strides)]
        result = te.const(0, parts[0].dtype)
        for part, group in zip(parts, phase_groups(window, strides)):
            number, is_here = te.const(0, "int64"), te.const(True, "bool")
            for i, crop, stride, phases in zip(at, crops, strides, group):
                phase = (i + crop) % stride - phases.first
                number = number * phases.number + phase % phases.number
                is_here &= (phase >= 0) & (phase < phases.number)
            result = te.select(is_here, part[(n, number * shape[1] + k, *places)], result)
        return result

    return te.compute(shape, element, "interleave")
