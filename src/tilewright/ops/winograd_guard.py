"""Find the tiles that Winograd's algorithm would spoil, and compute those directly.

Every output takes some rounding error from every input of its tile, even from those outside its window. So a
tile is unsafe if it is not finite, or is far louder than one of its windows.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

from tilewright import te
from tilewright.ir.index import known
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Term
from tilewright.ops.paired import larger
from tilewright.ops.winograd_matrices import Filtering
from tilewright.ops.winograd_tiles import Finish, Pair, WinogradTiling

_MOST_ERROR = 768  # of an output, in roundings of its window's terms
_LOUDEST = 48  # a tile over its quietest window, however accurate the transforms are
_HEADROOM = 2.0**60  # more than the transforms and the weights can make of an input


def inspect_tile(tiling: WinogradTiling, units: Tensor, t: Term) -> tuple[Term, Term, Term]:
    """Whether a tile is unsafe, and the largest and the mean size of its inputs.

    The rounding error follows their root mean square, which is at most the geometric mean of those two.
    Every window holds one of a few cells of pixels, so the quietest cell stands for the quietest window.
    """
    down, across, channels = tiling.down, tiling.across, known(tiling.x.shape[1])
    c = te.reduce_axis(channels, "c")
    sizes = {at: abs(pixel) for at, pixel in tiling.nearest_pixels(t, c).items()}
    spans = itertools.product(_cells(down, tiling.blind[0]), _cells(across, tiling.blind[1]))
    cells = [list(itertools.product(rows, columns)) for rows, columns in spans]
    groups = [*cells, [at for at in sizes if not any(at in cell for cell in cells)]]
    members = [[sizes[at] for at in group] for group in groups if group]
    parts = [_in_a_tree(operator.add, group) for group in members]
    largest = _in_a_tree(larger, [_in_a_tree(larger, group) for group in members])
    whole = _in_a_tree(operator.add, parts) * _HEADROOM  # which overflows wherever a transform could
    peak, total, *sums = te.reduce(
        lambda a, b: [larger(a[0], b[0]), *map(operator.add, a[1:], b[1:])],
        [0] * (2 + len(cells)),
        [term * abs(units[c]) for term in (largest, whole, *parts[: len(cells)])],
        c,
    )
    quietest = _in_a_tree(_smaller, [x * (1 / len(cell)) for x, cell in zip(sums, cells)])
    scale = sum(map(len, groups)) * channels * _HEADROOM  # of the total, over the mean
    loudest = min(_MOST_ERROR / (down.error_gain * across.error_gain), _LOUDEST)
    is_even = te.sqrt(peak) * te.sqrt(total) <= quietest * (loudest * math.sqrt(scale) / channels)
    # A window of one or two terms may meet a small weight, and then has nothing to dwarf the error.
    is_dense = peak * 1.125 <= _in_a_tree(_smaller, sums)
    return ~(is_even & is_dense & (total < math.inf)), peak, total * (1 / scale)


def _cells(f: Filtering, blind: Pair) -> list[range]:
    """Runs of a tile's inputs. Each window holds one of them whole, and no input is in them all."""
    first, length = blind[0], f.taps - sum(blind)
    step = 2 if f.tile > 2 and length > f.stride else 1
    starts = [(n * f.stride, min(n + step - 1, f.tile - 1) * f.stride) for n in range(0, f.tile, step)]
    cells = [range(first + last, first + length + start) for start, last in starts]
    if len(cells) > 1:
        middle = (cells[0].start + cells[-1].stop) // 2
        cells[0] = range(cells[0].start, min(cells[0].stop, middle))
        cells[-1] = range(max(cells[-1].start, middle), cells[-1].stop)
    return cells


def _smaller(a: Term, b: Term) -> Term:
    return te.select(a < b, a, b)


def _in_a_tree(merge: Callable[[Term, Term], Term], terms: Sequence[Term]) -> Term:
    half = len(terms) // 2
    return merge(_in_a_tree(merge, terms[:half]), _in_a_tree(merge, terms[half:])) if half else terms[0]


def direct_fallback(tiling: WinogradTiling, kernel: Tensor, unsafe: Tensor) -> Finish:
    """Takes the outputs of unsafe tiles from the direct form."""
    down, across, (outputs, channels, *_) = tiling.down, tiling.across, kernel.shape
    shape = (tiling.count, down.side, across.side, channels)
    patch = labelled(Role.PATCH, te.compute(shape, lambda t, i, j, c: tiling.pixel(t, c, i, j), "patch"))

    def element(t: Term, i: Term, j: Term, k: Term) -> Term:
        a, b, c = over = [te.reduce_axis(*axis) for axis in zip((down.taps, across.taps, channels), "abc")]
        return te.sum(patch[t, i * down.stride + a, j * across.stride + b, c] * kernel[k, c, a, b], over)

    direct = te.compute((tiling.count, down.tile, across.tile, outputs), element, "direct")
    te.only_where(labelled(Role.FALLBACK, direct), lambda t, *_: unsafe[t])
    return lambda value, at: te.select(unsafe[at[0]], direct[at], value)
