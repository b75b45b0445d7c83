"""Restate a convolution as `ops.winograd` or `ops.integer_winograd` computes it, at each tile that suits."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.fork import delaying_forks
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.pairing import FEWEST_TERMS, units_of, whole_runs
from tilewright.ir.index import symbols
from tilewright.ops.filtering import MOST_POINTS
from tilewright.ops.integer_winograd import exact_tiles, integer_winograd_conv, integer_winograd_weights
from tilewright.ops.paired import PAIRS, RUN
from tilewright.ops.quantisation import integer_conv
from tilewright.ops.winograd import (
    evened,
    filterings,
    paired_winograd_conv,
    space_to_phases,
    winograd_conv,
    winograd_weights,
)

_FEWEST_CHANNELS = 8  # with fewer, the transforms cost more than the products that they save
_MOST_PAIRED_POINTS = 6  # pairing multiplies the rounding error, which more points make large already
_MOST_GROWTH, _SMALL = 7.5, 2**21  # weights may grow more than that only up to so many elements


class Restated(NamedTuple):
    """`nodes` take the convolution's place, and `derived` make their weights."""

    name: str
    nodes: list[Node]
    derived: list[Node]


def filtered(conv: Node, any_window: bool, pairs: bool) -> Iterator[Restated]:
    """Without `any_window`, only 3x3 at stride 1. With `pairs`, also with the products summed in pairs."""
    if conv.op is not ops.conv or (weights := conv.inputs[1].data) is None:
        return
    if (
        weights.dtype != np.float32
        or weights.ndim not in (3, 4)
        or {*conv.attrs["dilations"], conv.attrs.get("groups", 1)} != {1}
    ):
        return
    before, strides = [], tuple(conv.attrs["strides"])
    if not any_window and (weights.shape[2:], strides) != ((3, 3), (1, 1)):
        return
    if weights.ndim == 3:  # a sequence is an image of one row
        weights, strides = weights[:, :, None], (1, *strides)
        widened = conv.inputs[0], Value.of(weights, conv.inputs[1].name)
        conv = replace(conv, inputs=widened, attrs={"pads": ((0, 0), *conv.attrs["pads"])})
    if weights.shape[1] < _FEWEST_CHANNELS and strides == (2, 2) and min(weights.shape[2:]) > 4:
        if symbols(*conv.inputs[0].shape[2:]):
            return
        *before, conv = _on_phases(conv, weights)
        weights, strides = conv.inputs[1].data, (1, 1)
        assert weights is not None
    taps = weights.shape[2], weights.shape[3]
    if min(weights.shape[:2]) < _FEWEST_CHANNELS or not (tiles := _tiles(weights.shape, strides)):
        return
    balanced = _Balanced.of(weights) if pairs and min(weights.shape[:2]) >= FEWEST_TERMS else None
    for tile, points in tiles.items():
        attrs = {"pads": conv.attrs["pads"], "tile": tile, "taps": taps, "strides": strides}
        transform = _transform(conv.inputs[1], attrs, even=False)
        fast = Node(winograd_conv, (conv.inputs[0], transform.output), attrs, conv.output)
        yield Restated(f"winograd{tile}", [*before, fast], [transform])
        if balanced and points <= _MOST_PAIRED_POINTS:
            inputs, derived = balanced.transformed(attrs)
            fast = Node(paired_winograd_conv, (conv.inputs[0], *inputs), attrs, conv.output)
            yield Restated(f"paired_winograd{tile}", [*before, fast], derived)


def filtered_integers(conv: Node) -> Iterator[Restated]:
    """At the tile sizes that give the very sums of the direct form."""
    if conv.op is not integer_conv:
        return
    (x, weights), attrs = conv.inputs, conv.attrs
    if weights.data is None or weights.shape[2:] != (3, 3) or min(weights.data.shape[:2]) < _FEWEST_CHANNELS:
        return
    if {*attrs["strides"], *attrs["dilations"], attrs.get("groups", 1)} != {1}:
        return
    for tile in exact_tiles(x.dtype, weights.data):
        wider = Value(weights.name, (tile + 2, tile + 2, *weights.shape[:2]), "int16")
        transform = Node(integer_winograd_weights, (weights,), {"tile": tile}, wider)
        geometry = {"pads": attrs["pads"], "fill": attrs.get("fill", 0), "tile": tile}
        yield Restated(
            f"winograd{tile}", [Node(integer_winograd_conv, (x, wider), geometry, conv.output)], [transform]
        )


def _tiles(shape: tuple[int, ...], strides: tuple[int, ...]) -> dict[int, int]:
    """Tile sizes, and the points of each one's longest interpolation.

    An even number of points makes the cheapest transforms. At a stride, it is better to divide the image.
    """
    axes = list(zip(shape[2:], strides))
    longest = max(math.ceil(taps / stride) for taps, stride in axes)
    if longest == 1 or any(stride > min(taps, 2) for taps, stride in axes):
        return {}
    found = {}
    for tile in [2, 4] if max(strides) > 1 else [points + 1 - longest for points in (4, 6, 8)]:
        growth = math.prod(((tile - 1) * stride + taps) / taps for taps, stride in axes if taps > 1)
        if 2 <= tile <= MOST_POINTS + 1 - longest and (
            growth < _MOST_GROWTH or growth * math.prod(shape) < _SMALL
        ):
            found[tile] = tile + longest - 1
    return found


def _transform(weights: Value, attrs: dict[str, Any], even: bool) -> Node:
    sides = [f.side for f in filterings(attrs["tile"], attrs["taps"], attrs["strides"])]
    result = Value(weights.name, (*sides, *weights.shape[:2]), weights.dtype)
    return Node(
        winograd_weights,
        (weights,),
        {"tile": attrs["tile"], "strides": attrs["strides"], "even": even},
        result,
    )


def _on_phases(conv: Node, weights: NDArray[Any]) -> list[Node]:
    """At stride 2 over few channels, the four phases become channels, and the stride becomes 1."""
    part, (outputs, channels, *taps) = Graph(), weights.shape
    x = part.apply(space_to_phases, conv.inputs[0], stride=2)
    # Taps of 0 start the window at an even pixel, and give it an even length.
    befores = [before for before, _ in conv.attrs["pads"]]
    weights = np.pad(weights, [(0, 0), (0, 0), *((p % 2, (p + k) % 2) for p, k in zip(befores, taps))])
    halves = [n // 2 for n in weights.shape[2:]]
    weights = weights.reshape(outputs, channels, halves[0], 2, halves[1], 2).transpose(0, 3, 5, 1, 2, 4)
    axes = zip(befores, halves, x.shape[2:], conv.output.shape[2:])
    pads = tuple(((p + 1) // 2, size + k - 1 - n - (p + 1) // 2) for p, k, n, size in axes)
    inputs = x, Value.of(weights.reshape(outputs, 4 * channels, *halves), conv.inputs[1].name)
    return [*part.nodes, replace(conv, inputs=inputs, attrs={"pads": pads})]


class _Balanced(NamedTuple):
    """Weights that are scaled before they are transformed, which is quicker than after, and as good."""

    scaled: Value
    column_units: NDArray[Any]
    term_units: Value
    crossed: NDArray[Any]  # (outputs, taps, taps): the sums of b0 b1 for every two taps

    @staticmethod
    def of(weights: NDArray[Any]) -> "_Balanced | None":
        padded = whole_runs(weights)
        flat = padded.reshape(*padded.shape[:2], -1)
        if not (units := units_of(functools.reduce(np.maximum, np.abs(flat).transpose(2, 0, 1)))):
            return None
        columns, terms = (np.where(x == 0, 1, x) for x in units)
        scaled = flat / columns[:, None, None] / terms[:, None]
        runs = scaled.reshape(len(scaled), -1, RUN, scaled.shape[2])
        b0, b1 = (
            runs[:, :, t : t + PAIRS].reshape(len(runs), -1, runs.shape[3]).astype(np.float64)
            for t in (0, PAIRS)
        )
        with delaying_forks():
            crossed = b0.swapaxes(1, 2) @ b1
        return _Balanced(
            Value.of(scaled.reshape(padded.shape)),
            units[0],
            Value.of(units[1], "units"),
            crossed,
        )

    def transformed(self, attrs: dict[str, Any]) -> tuple[list[Value], list[Node]]:
        """The parts of `Balanced`, and the node that derives the first."""
        (down, units_down), (across, units_across) = map(
            evened, filterings(attrs["tile"], attrs["taps"], attrs["strides"])
        )
        g = np.kron(np.array(down.g, float), np.array(across.g, float))
        squares = (g[:, :, None] * g[:, None, :]).reshape(len(g), -1)
        crossed = np.einsum("ps,ks->pk", squares, self.crossed.reshape(len(self.crossed), -1))
        units = np.multiply.outer(np.outer(units_down, units_across), self.column_units)
        columns, sums = (Value.of(x.reshape(units.shape).astype(np.float32)) for x in (units, crossed))
        transform = _transform(self.scaled, attrs, even=True)
        return [transform.output, columns, self.term_units, sums], [transform]
