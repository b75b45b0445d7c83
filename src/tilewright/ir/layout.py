"""How a tensor's elements lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tilewright.ir.index import Index, Size, ceil_div, index, known, size


@dataclass(frozen=True)
class Layout:
    """An order of the axes' digits, outermost first, with an optional halo and stride padding.

    A digit is (axis, step): it counts steps of that size, up to the axis's next larger step. So
    ((0, 1), (1, 16), (2, 1), (3, 1), (1, 1)) stores NCHW with channels in blocks of 16. The spare
    lanes of a last block hold anything.

    `border` is a stored halo: (before, after) elements around each axis, which hold `fill`, so that a window
    can read past the edge with no bounds test. `skew` is stride padding: (digit position, elements)
    lengthens that digit's stride, so that rows do not share cache sets.
    """

    digits: tuple[tuple[int, int], ...]
    _: KW_ONLY
    border: tuple[tuple[int, int], ...] = ()
    fill: float = 0.0
    skew: tuple[int, int] | None = None

    @staticmethod
    def plain(rank: int) -> Layout:
        return Layout(tuple((axis, 1) for axis in range(rank)))

    def margins(self, axis: int) -> tuple[int, int]:
        return self.border[axis] if self.border else (0, 0)

    def steps(self, axis: int) -> list[int]:
        """The steps of one axis's digits, smallest first."""
        return sorted(step for a, step in self.digits if a == axis)

    def problem(self, rank: int) -> str | None:
        """Why this is no layout for a tensor of that rank."""
        pairs = [self.digits, self.border, (self.skew,) if self.skew is not None else ()]
        if not all(isinstance(group, tuple) and all(map(_is_pair, group)) for group in pairs):
            return (
                "its digits must be a tuple of (axis, step) tuples, and its skew one tuple, of whole numbers"
            )
        if {axis for axis, _ in self.digits} != set(range(rank)):
            return f"its digits must name each of the axes 0 to {rank - 1}"
        for steps in map(self.steps, range(rank)):
            if steps[0] != 1 or any(b == a or b % a for a, b in pairwise(steps)):
                return "each axis needs a step of 1, and each larger step must be a multiple of the last"
        if self.border and (len(self.border) != rank or min(map(min, self.border)) < 0):
            return f"its border needs {rank} pairs of widths that are not negative"
        if any(any(self.margins(axis)) and len(self.steps(axis)) > 1 for axis in range(rank)):
            return "an axis cannot have both blocks and a border"
        if self.skew and not (0 <= self.skew[0] < len(self.digits) and self.skew[1] >= 0):
            return "its skew needs a digit's position and a length that is not negative"
        return None

    def capacity(self, axis: int, extent: Size) -> Size:
        """One past the last logical index that has storage."""
        (before, after), block = self.margins(axis), self.steps(axis)[-1]
        return size(ceil_div(extent + before + after, block) * block - before)

    def position(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        found = []
        for axis, step in self.digits:
            digit, radix = (indices[axis] + self.margins(axis)[0]) // step, self._radix(axis, step)
            found.append(digit % radix if radix else digit)
        return tuple(found)

    def extents(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(
            self._radix(axis, step) or ceil_div(shape[axis] + sum(self.margins(axis)), step)
            for axis, step in self.digits
        )

    def strides(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        return self._measure(shape)[0]

    def elements(self, shape: Sequence[Size]) -> Size:
        return self._measure(shape)[1]

    def pack(self, array: NDArray[Any], flat: NDArray[Any] | None = None) -> NDArray[Any]:
        """The array as it lies in memory, written into `flat` if that is given."""
        if flat is None:
            flat = np.zeros(known(self.elements(array.shape)), array.dtype)
        widths = [
            (self.margins(axis)[0], known(self.capacity(axis, n)) - n) for axis, n in enumerate(array.shape)
        ]
        padded = np.pad(array, widths, constant_values=self.fill) if any(map(any, widths)) else array
        view = self._by_axis(flat, array.shape)
        view[...] = padded.reshape(view.shape)
        return flat

    def unpack(self, flat: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        starts = [self.margins(axis)[0] for axis in range(len(shape))]
        padded = [known(self.capacity(axis, n)) + starts[axis] for axis, n in enumerate(shape)]
        inside = tuple(slice(start, start + n) for start, n in zip(starts, shape))
        return np.array(self._by_axis(flat, shape).reshape(padded)[inside])

    def _by_axis(self, flat: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        """A view of the storage with each axis's digits together, largest step first."""
        extents, strides = self.extents(shape), self.strides(shape)
        order = sorted(range(len(self.digits)), key=lambda d: (self.digits[d][0], -self.digits[d][1]))
        byte_strides = [known(strides[d]) * flat.itemsize for d in order]
        return strided(flat, [known(extents[d]) for d in order], byte_strides)

    def _radix(self, axis: int, step: int) -> int | None:
        return next((larger // step for larger in self.steps(axis) if larger > step), None)

    def _measure(self, shape: Sequence[Size]) -> tuple[tuple[Size, ...], Size]:
        strides, stride = [], index(1)
        for position, extent in reversed(list(enumerate(self.extents(shape)))):
            if self.skew and self.skew[0] == position:
                stride += self.skew[1]
            strides.append(size(stride))
            stride *= extent
        return tuple(strides[::-1]), size(stride)

    def __repr__(self) -> str:
        shown = [repr(self.digits)]
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                infinite = field.name == "fill" and not np.isfinite(value)
                shown.append(f"{field.name}=float('{value}')" if infinite else f"{field.name}={value!r}")
        return f"Layout({', '.join(shown)})"


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(n, int) for n in value)


def strided(array: NDArray[Any], shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
    """NumPy's `as_strided`, which by itself fails on 8-bit floats."""
    return as_strided(array.view("uint8") if array.itemsize == 1 else array, shape, strides).view(array.dtype)
