"""Contractions of quantised values, in the integers that a device multiplies fastest.

Both operands can always be int16, with their zero points taken off. With constant weights that fit a byte,
the inputs stay bytes: the padding holds their zero point, and what that adds to each sum is worked out from
the weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.graph.graph import Graph, Value
from tilewright.ir.stage import is_small
from tilewright.ops.quantisation import integer_conv, integer_matmul, recentre
from tilewright.target import Cpu, Device
from tilewright.target.instructions import usable_instructions

BYTES = ("uint8", "int8")


@dataclass(frozen=True)
class Multiplier:
    """What a device's dot product takes."""

    inputs: str | None  # the type of bytes, if it takes bytes at all
    only_small: bool = False
    depth: int = 1

    @staticmethod
    def of(device: Device) -> "Multiplier":
        if not isinstance(device, Cpu):
            return Multiplier("uint8")
        dots = [dot for dot in usable_instructions(device).values() if dot.operands[1] == "int8"]
        return (
            Multiplier(dots[0].operands[0], bool(dots[0].widened_by), 4)
            if dots
            else Multiplier(None, depth=2)
        )

    def as_bytes(self, weights: NDArray[Any]) -> NDArray[np.int8] | None:
        narrow = weights.astype(np.int8)
        fits = self.inputs and np.array_equal(narrow, weights) and (is_small(narrow) or not self.only_small)
        return narrow if fits else None


@dataclass(frozen=True)
class Products:
    """Adds contractions of q - zero with constant int16 weights. Each gives (sums, their excess)."""

    graph: Graph
    multiplier: Multiplier
    recentred: dict[tuple[Value, Value | int, str], Value]

    def matmul(self, q: Value, zero: Value, weights: Value, data: NDArray[Any]) -> tuple[Value, Value]:
        apply, offsets = self.graph.apply, np.zeros(data.shape[1], np.int16)
        if (narrow := self.multiplier.as_bytes(data)) is None:
            # Weights that had a zero point of their own fit once each column is centred.
            offsets = (data.min(axis=0) + data.max(axis=0) + 1) // 2
            narrow = self.multiplier.as_bytes(data - offsets)
        if narrow is None:
            words = self._recentred(q, zero, "int16")
            return apply(integer_matmul, words, Value.of(data, weights.name)), _whole(0)
        q, zero = self._bytes(q, zero)
        excess = apply(ops.mul, zero, _whole(data.sum(axis=0)))
        if offsets.any():
            rows = apply(ops.reduce_sum, apply(ops.cast, q, dtype="int32"), axes=(-1,), keepdims=True)
            excess = apply(ops.sub, excess, apply(ops.mul, rows, _whole(offsets)))
        return apply(integer_matmul, q, Value.of(narrow, weights.name)), excess

    def conv(
        self, q: Value, zero: Value, weights: Value, data: NDArray[Any], attrs: Mapping[str, Any]
    ) -> tuple[Value, Value]:
        apply, groups, narrow = self.graph.apply, attrs.get("groups", 1), self.multiplier.as_bytes(data)
        fillable = zero.data is not None or all(n == 0 for pair in attrs["pads"] for n in pair)
        if fillable and data.shape[:2] == (groups, 1):  # depthwise: no dot product applies, so any type does
            zero = apply(ops.cast, zero, dtype="int32")
        elif fillable and narrow is not None:
            (q, zero), data = self._bytes(q, zero), narrow
        else:
            q, zero = self._recentred(q, zero, "int16"), _whole(0)
        sums = data.reshape(len(data), -1).sum(axis=1).reshape(-1, *[1] * (data.ndim - 2))
        if groups == 1 < len(data) and (missing := -data.shape[1] % self.multiplier.depth):
            channels, taps, spare = data.shape[1], data.shape[-1], -data.shape[-1] % self.multiplier.depth
            if channels < 4 and attrs["dilations"][-1] == 1 and channels * spare <= missing * taps:
                # Neighbouring pixels already lie side by side, so an image's planes need no interleaving.
                *others, (before, after) = attrs["pads"]
                attrs = {**attrs, "pads": (*others, (before, after + spare)), "by_rows": True}
                data = np.pad(data, [*[(0, 0)] * (data.ndim - 1), (0, spare)])
            else:
                pads = ((0, 0), (0, missing), *[(0, 0)] * (data.ndim - 2))
                q, data = apply(ops.pad, q, pads=pads), np.pad(data, pads)
        fill = 0 if zero.data is None else int(zero.data.item())
        result = apply(integer_conv, q, Value.of(data, weights.name), **attrs, fill=fill)
        return result, apply(ops.mul, zero, _whole(sums))

    def _bytes(self, q: Value, zero: Value) -> tuple[Value, Value]:
        """The same numbers as the device's kind of byte, and their zero point as an int32."""
        zero, wanted = self.graph.apply(ops.cast, zero, dtype="int32"), self.multiplier.inputs
        if wanted is None or q.dtype == wanted:
            return q, zero
        shift = _whole(128 if wanted == "int8" else -128)
        return self._recentred(q, shift, wanted), self.graph.apply(ops.sub, zero, shift)

    def _recentred(self, q: Value, zero: Value, dtype: str) -> Value:
        key = q, zero if zero.data is None else int(zero.data.item()), dtype
        if key not in self.recentred:
            self.recentred[key] = self.graph.apply(recentre, q, zero, dtype=dtype)
        return self.recentred[key]


def _whole(numbers: int | NDArray[Any]) -> Value:
    return Value.of(np.asarray(numbers).astype(np.int32))
