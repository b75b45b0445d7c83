"""Winograd's two algorithms, offered where they suit a node and its weights.

Each restates the node with an operator of `ops.winograd` (minimal filtering) or of `ops.paired` (the paired
inner product), and says how that operator's weights follow from the model's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright import ops
from tilewright.fork import delaying_forks
from tilewright.graph.graph import Node, Value
from tilewright.graph.structure import Units, units_of
from tilewright.ir.index import ceil_div, product, symbols, typical
from tilewright.ops.paired import PAIRS, RUN, crossed_weights, paired_conv, paired_matmul, scaled_weights
from tilewright.ops.quantisation import integer_conv
from tilewright.ops.winograd import (
    blind_taps,
    evened,
    exact_tiles,
    filterings,
    integer_winograd_conv,
    integer_winograd_weights,
    paired_winograd_conv,
    winograd_conv,
    winograd_weights,
)
from tilewright.ops.winograd_matrices import MOST_POINTS
from tilewright.ops.winograd_tiles import Pair

_FEWEST_TERMS = 32  # and columns: with fewer, scaling the rows costs more than pairing saves
_FEWEST_ROWS = 8  # that are paired: with fewer, the time goes in reading the weights
_FEWEST_CHANNELS = 8  # with fewer, the transforms cost more than the products that they save
_MOST_PAIRED_POINTS = 6  # pairing multiplies the rounding error, which more points make large already
_MOST_GROWTH, _SMALL = 7.5, 2**21  # weights may grow more than that only up to so many elements


class Restated(NamedTuple):
    """`node` takes the main computation's place, and `derived` make its weights."""

    name: str
    node: Node
    derived: list[Node]


def winograd_variants(conv: Node, any_window: bool, pairs: bool) -> Iterator[Restated]:
    """A float32 convolution at each tile size that suits it.

    Without `any_window`, only 3x3 at stride 1. With `pairs`, also with the products summed in pairs.
    """
    if conv.op is not ops.conv or (kernel := conv.inputs[1].data) is None:
        return
    if (
        kernel.dtype != np.float32
        or kernel.ndim not in (3, 4)
        or {*conv.attrs["dilations"], conv.attrs.get("groups", 1)} != {1}
    ):
        return
    (x, given), pads, strides = conv.inputs, tuple(conv.attrs["pads"]), tuple(conv.attrs["strides"])
    if not any_window and (kernel.shape[2:], strides) != ((3, 3), (1, 1)):
        return
    if kernel.ndim == 3:  # a sequence is an image of one row
        kernel, pads, strides = kernel[:, :, None], ((0, 0), *pads), (1, *strides)
        given = Value.of(kernel, given.name)
    phases = kernel.shape[1] < _FEWEST_CHANNELS and strides == (2, 2) and min(kernel.shape[2:]) > 4
    # The padding after the phases must not depend on whether a symbolic size is odd.
    if phases and any(symbols(m - ceil_div(n, 2)) for n, m in zip(x.shape[2:], conv.output.shape[2:])):
        return
    # A tile is judged by its windows' pixels, so each window must have some.
    for pad, taps in zip(pads, kernel.shape[2:]):
        if not symbols(*pad) and max(pad) >= (taps - 1 if phases else taps):
            return
    weights, steps = (_on_phases(kernel, pads), (1, 1)) if phases else (kernel, strides)
    if min(weights.shape[:2]) < _FEWEST_CHANNELS or not (tiles := _tiles(weights.shape, steps)):
        return
    if not (units := units_of(kernel.reshape(*kernel.shape[:2], -1))):
        return
    balanced = None
    if pairs and min(weights.shape[:2]) >= _FEWEST_TERMS:
        balanced = _PairedWeights.of(weights, units)
    source = Value.of(weights, given.name)
    loudness = Value.of(np.tile(units.terms, 4) if phases else units.terms, "units")
    for tile, points in tiles.items():
        attrs = {"pads": pads, "strides": strides, "tile": tile, "phases": phases}
        transform = _transform(source, tile, steps, even=False)
        fast = Node(winograd_conv, (x, given, transform.output, loudness), attrs, conv.output)
        yield Restated(f"winograd{tile}", fast, [transform])
        if balanced and points <= _MOST_PAIRED_POINTS:
            inputs, derived = balanced.transformed(tile, steps)
            fast = Node(paired_winograd_conv, (x, given, *inputs), attrs, conv.output)
            yield Restated(f"paired_winograd{tile}", fast, derived)


def integer_winograd_variants(conv: Node) -> Iterator[Restated]:
    """At the tile sizes that give the very sums of the direct form."""
    if conv.op is not integer_conv or conv.attrs.get("full_range"):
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
        fast = Node(integer_winograd_conv, (x, wider), geometry, conv.output)
        yield Restated(f"winograd{tile}", fast, [transform])


def paired_variants(node: Node) -> Iterator[Restated]:
    """A convolution or a matmul with its products summed in pairs, if its weights are constant."""
    if node.op not in (ops.conv, ops.matmul) or node.attrs.get("groups", 1) != 1:
        return
    x, weights = node.inputs[0], node.inputs[1].data
    if weights is None or weights.dtype != np.float32 or (node.op is ops.matmul and weights.ndim != 2):
        return
    kernels = weights if node.op is ops.conv else weights.T
    # A tile costs the same however few of its rows count, and a dynamic sequence may have just one.
    rows = [n for n in x.shape[:-1] if isinstance(n, int)] if node.op is ops.matmul else node.output.shape[2:]
    if min(kernels.shape[:2]) < _FEWEST_TERMS or typical(product(rows)) < _FEWEST_ROWS:
        return
    padded = _whole_runs(kernels)
    by_runs = np.moveaxis(padded.reshape(len(padded), -1, RUN, *padded.shape[2:]), 2, -1)
    found = units_of(by_runs.reshape(len(by_runs), -1, 1))
    if not found or (terms := _paired_units(found)) is None:
        return
    name = node.inputs[1].name
    units = [Value.of(x, "units") for x in (found.outputs, terms.reshape(by_runs.shape[1:]))]
    scale = Node(scaled_weights, (Value.of(by_runs), *units), {}, Value(name, by_runs.shape, x.dtype))
    cross = Node(crossed_weights, (scale.output,), {}, Value("crossed", units[0].shape, x.dtype))
    inputs, derived = (scale.output, *units, cross.output), [scale, cross]
    if node.op is ops.matmul:
        yield Restated("paired", Node(paired_matmul, (x, *inputs), {}, node.output), derived)
    else:
        attrs = {name: node.attrs[name] for name in ("strides", "pads", "dilations")}
        yield Restated("paired", Node(paired_conv, (x, *inputs), attrs, node.output), derived)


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


def _transform(weights: Value, tile: int, strides: Pair, even: bool) -> Node:
    sides = [f.side for f in filterings(tile, weights.sizes[2:], strides)]
    result = Value(weights.name, (*sides, *weights.shape[:2]), weights.dtype)
    return Node(winograd_weights, (weights,), {"tile": tile, "strides": strides, "even": even}, result)


def _on_phases(kernel: NDArray[Any], pads: Sequence[Pair]) -> NDArray[Any]:
    """At stride 2 over few channels, the four phases become channels, and the stride becomes 1."""
    outputs, channels, *taps = kernel.shape
    weights = np.pad(kernel, [(0, 0), (0, 0), *blind_taps(pads, taps)])
    halves = [n // 2 for n in weights.shape[2:]]
    weights = weights.reshape(outputs, channels, halves[0], 2, halves[1], 2).transpose(0, 3, 5, 1, 2, 4)
    return weights.reshape(outputs, 4 * channels, *halves)


def _whole_runs(kernels: NDArray[Any]) -> NDArray[Any]:
    """(outputs, channels, ...) with enough channels of zeros to fill the last run."""
    spare = -kernels.shape[1] % RUN
    return np.pad(kernels, [(0, 0), (0, spare), *[(0, 0)] * (kernels.ndim - 2)]) if spare else kernels


def _paired_units(units: Units) -> NDArray[Any] | None:
    """The terms' units for pairing, if the weights suit it."""
    # A term's rounding error reaches every output, even one that all but ignores that term.
    if not units.is_uniform:
        return None
    # With alternating signs, the products of inputs that are all positive cancel and do not pile up.
    runs = _whole_runs(units.terms[None]).reshape(-1, RUN).copy()
    runs[0::2, 0:PAIRS:2] *= -1
    runs[1::2, 1:PAIRS:2] *= -1
    return runs.ravel()


class _PairedWeights(NamedTuple):
    """Weights that are scaled before they are transformed, which is quicker than after, and as good."""

    scaled: Value
    column_units: NDArray[Any]
    term_units: Value
    crossed: NDArray[Any]  # (outputs, taps, taps): the sums of b0 b1 for every two taps

    @staticmethod
    def of(weights: NDArray[Any], units: Units) -> "_PairedWeights | None":
        if (signed := _paired_units(units)) is None:
            return None
        padded = _whole_runs(weights)
        flat = padded.reshape(*padded.shape[:2], -1)
        columns, terms = (np.where(x == 0, 1, x) for x in (units.outputs, signed))
        scaled = flat / columns[:, None, None] / terms[:, None]
        runs = scaled.reshape(len(scaled), -1, RUN, scaled.shape[2])
        b0, b1 = (
            runs[:, :, t : t + PAIRS].reshape(len(runs), -1, runs.shape[3]).astype(np.float64)
            for t in (0, PAIRS)
        )
        with delaying_forks():
            crossed = b0.swapaxes(1, 2) @ b1
        return _PairedWeights(
            Value.of(scaled.reshape(padded.shape)),
            units.outputs,
            Value.of(signed, "units"),
            crossed,
        )

    def transformed(self, tile: int, strides: Pair) -> tuple[list[Value], list[Node]]:
        """The parts of `Balanced`, and the node that derives the first."""
        (down, units_down), (across, units_across) = map(
            evened, filterings(tile, self.scaled.sizes[2:], strides)
        )
        g = np.kron(np.array(down.g, float), np.array(across.g, float))
        squares = (g[:, :, None] * g[:, None, :]).reshape(len(g), -1)
        crossed = np.einsum("ps,ks->pk", squares, self.crossed.reshape(len(self.crossed), -1))
        units = np.multiply.outer(np.outer(units_down, units_across), self.column_units)
        columns, sums = (Value.of(x.reshape(units.shape).astype(np.float32)) for x in (units, crossed))
        transform = _transform(self.scaled, tile, strides, even=True)
        return [transform.output, columns, self.term_units, sums], [transform]
