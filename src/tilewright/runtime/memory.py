"""Page-aligned memory for constants, arenas and scratch, and aligned memory for outputs."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import Error

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
_WORTH_ALIGNING = 4096  # bytes; below this, aligning costs more than the split stores that it saves


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned bytes, on huge pages where that saves TLB misses."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is None or nbytes < HUGE_PAGE // 2:
        return np.frombuffer(_map(max(nbytes, 1)), np.uint8)[:nbytes]
    # The kernel gives huge pages only to whole, aligned ones. The slack is never touched.
    length = round_up(nbytes, HUGE_PAGE)
    region = _map(length + HUGE_PAGE)
    whole = np.frombuffer(region, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel built without them
        region.madvise(advice, start, length)
    return whole[start : start + nbytes]


def new_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Memory for an output."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        if nbytes < _WORTH_ALIGNING:
            return np.empty(shape, dtype)
        raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    except (MemoryError, ValueError) as error:
        raise Error(f"out of memory for a tensor of shape {shape}. Use smaller input shapes.") from error
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % CACHE_LINE)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _map(nbytes: int) -> mmap.mmap:
    try:
        # Python's default is a shared mapping, and a forked child would then write to our arenas.
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError, MemoryError) as error:
        raise Error(
            f"out of memory: cannot allocate {nbytes / 2**20:,.0f} MiB. "
            "Free some memory, or compile for smaller input shapes."
        ) from error
