"""Page-aligned memory for constants, arenas and scratch, and aligned memory for outputs.

A large output's memory is used again once the caller drops it, since fresh pages cost more to touch than a
decoding step's cache costs to copy. It is from C's allocator, so that it can change places with the blocks
that an entry grows.
"""

import contextlib
import ctypes
import math
import mmap
import sys
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import Error

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names only from 3.13
_WORTH_ALIGNING = 4096  # bytes; below this, aligning costs more than the split stores that it saves

WORTH_KEEPING = 65536  # bytes
_SPARES = 2  # a loop holds one result while it makes the next

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype, LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
LIBC.free.restype, LIBC.free.argtypes = None, [ctypes.c_void_p]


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


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that may be far larger than memory, since only the pages that are written take any."""
    region = _map(math.prod(shape) * np.dtype(dtype).itemsize, _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):  # a system with no huge pages
        region.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(region, dtype).reshape(shape)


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


def _map(nbytes: int, flags: int = 0) -> mmap.mmap:
    try:
        # Python's default is a shared mapping, and a forked child would then write to our arenas.
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | flags)
    except (OSError, OverflowError, MemoryError) as error:
        raise Error(
            f"out of memory: cannot allocate {nbytes / 2**20:,.0f} MiB. "
            "Free some memory, or compile for smaller input shapes."
        ) from error


class Block(NamedTuple):
    """As in `program.py`."""

    start: int = 0
    nbytes: int = 0
    allocated: int = 0


class _Owner:
    """Frees a block, unless it has been taken away."""

    def __init__(self, block: Block) -> None:
        self.block, self._free = block, LIBC.free

    def __del__(self) -> None:
        self._free(self.block.allocated)


class _Lease:
    """The base of an array and of all its views."""

    def __init__(self, block: Block, nbytes: int, spares: deque[_Owner]) -> None:
        self._owner, self._spares = _Owner(block), spares
        data = block.start, False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": data}

    def __del__(self) -> None:
        self._spares.append(self._owner)


class Output:
    """One output of a model. Safe to use from several threads, as a deque's ends are."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self._spares = np.dtype(dtype), deque[_Owner](maxlen=_SPARES)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def fresh(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """For an output whose shape never changes."""
        if WORTH_KEEPING <= (nbytes := self.nbytes(shape)) < 2**62:
            block = self.spare()
            if not block.allocated and (allocated := LIBC.malloc(nbytes + CACHE_LINE)):
                block = Block(allocated + -allocated % CACHE_LINE, nbytes, allocated)
            if block.allocated:
                return self.holding(block, shape)
        return new_array(shape, self.dtype)

    def spare(self) -> Block:
        """Memory that an earlier result had, or else an empty block. The taker must free it."""
        try:
            owner = self._spares.pop()
        except IndexError:
            return Block()
        block, owner.block = owner.block, Block()
        return block

    def holding(self, block: Block, shape: tuple[int, ...]) -> NDArray[Any]:
        """An array that takes over a block."""
        return np.asarray(_Lease(block, self.nbytes(shape), self._spares)).view(self.dtype).reshape(shape)
