"""What a layer's weights promise about its results, which a rewrite or another algorithm must keep.

Weights that were learned are dense and of both signs, and their sums are rounded anyway. Weights that were
designed are often neither: their sums may be exact, or never negative, or blind to some inputs.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# In dense weights, more than the share _DENSE exceed _NEGLIGIBLE times their unit.
_DENSE, _NEGLIGIBLE = 0.6, 2.0**-10
# In uniform weights, at most the share _MOST_IGNORED are below _IGNORED times their unit.
_MOST_IGNORED, _IGNORED = 2.0**-7, 2.0**-14
_LARGEST = 2.0**40  # of a weight, so that a sum of scaled inputs cannot overflow
# Weights that are multiples of such a share of their largest leave room for exact sums. Learned ones that
# were stored in 16 bits may have an output with the second, but not every output.
_SHORT, _FIXED_POINT = 2.0**-12, 2.0**-16
_BY_CHANCE = 2.0**-12  # the share of learned weights that may be 0, as after a spell in float16
_DECAYED = 2.0**-16  # of a layer's largest weight: an output with less has decayed, so its signs mean nothing


class Units(NamedTuple):
    """Powers of two. No weight reaches twice the product of its output's and its term's."""

    outputs: NDArray[Any]
    terms: NDArray[Any]
    is_uniform: bool  # whether each term matters to most outputs, and each output heeds nearly all terms


def sums_exactly(weights: NDArray[Any]) -> bool:
    """Whether some output's weights, along the first axis, take small whole numbers to exact sums."""
    rows = weights.reshape(len(weights), -1)
    largest = np.maximum(rows.max(axis=1, initial=0), -rows.min(axis=1, initial=0))
    live = np.flatnonzero((largest > 0) & np.isfinite(largest))

    def have_steps_of(share: float, at_least: int) -> bool:
        kept, steps = live, np.minimum(_power_below(largest).astype(np.float64) * share, 1)[:, None]
        for part in (rows[:, :8], rows[:, :64], rows):  # a few rule out most
            multiples = part[kept] / steps[kept]
            kept = kept[(multiples == np.floor(multiples)).all(axis=1)]
            if len(kept) < at_least:
                return False
        return True

    return have_steps_of(_SHORT, 1) or have_steps_of(_FIXED_POINT, max(len(live), 1))


def units_of(weights: NDArray[Any]) -> Units | None:
    """Of (outputs, terms, taps), or None if they have a structure that only direct arithmetic keeps.

    An output or a term whose weights are all 0 is left out: every algorithm gives 0 for it.
    """
    highest, lowest = weights.max(axis=(1, 2)), weights.min(axis=(1, 2))
    largest = np.maximum(highest, -lowest)
    live = largest > 0
    if not (largest < _LARGEST).all() or not live.any():
        return None
    has_one_sign = ((highest <= 0) | (lowest >= 0)) & (largest > largest.max() * _DECAYED)
    if has_one_sign.any() or sums_exactly(weights):
        return None
    outputs = _power_below(largest)
    sizes = np.abs(weights[live])
    zeros = np.count_nonzero(sizes == 0, axis=(1, 2))
    sizes /= outputs[live, None, None]
    terms = _power_below(sizes.max(axis=0).max(axis=1))
    count = np.count_nonzero(terms) * weights.shape[2]
    zeros -= sizes[0].size - count
    if zeros.max() > 2 or zeros.sum() > _BY_CHANCE * count * len(sizes):
        return None
    matters = sizes > (terms * _NEGLIGIBLE)[:, None]
    if np.count_nonzero(matters, axis=(1, 2)).min() <= _DENSE * count:
        return None
    reach = matters.mean(axis=0).max(axis=1)[terms > 0].min()
    ignored = np.count_nonzero(sizes < (terms * _IGNORED)[:, None], axis=(1, 2)).max()
    return Units(outputs, terms, bool(reach > _DENSE and ignored <= 2 + count * _MOST_IGNORED))


def _power_below(sizes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.ldexp(np.sign(sizes), np.frexp(sizes)[1] - 1))
