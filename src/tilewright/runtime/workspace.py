"""The memory that one call owns: arena, scratch, context and the table of tensors."""

import ctypes
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error, InputError
from tilewright.runtime.memory import LIBC, WORTH_KEEPING, Block, Output, allocate, new_array, round_up
from tilewright.runtime.pool import ThreadPool
from tilewright.runtime.program import BLOCK_FIELDS, Program

_PAGE = 4096
_MOST_SLACK = 4  # an output keeps a block of at most so many times its size
_GUARD = np.tile(np.array([0xA5, 0xFF], np.uint8), _PAGE // 2)  # unlike the poison, yet also NaN


class Context(ctypes.Structure):
    """See `program.py`. Only ever append to this."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("scratch_stride", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("allocate", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        ("sizes", ctypes.c_void_p),
        ("blocks", ctypes.c_void_p),
        ("observe", ctypes.c_void_p),
    )


class Workspace:
    """`arguments` are the entry function's, and stay valid while this object lives."""

    def __init__(self, program: Program, pool: ThreadPool, guarded: bool) -> None:
        margin = 2 * _GUARD.size if guarded else 0
        arena = margin // 2
        # Scratch on pages of its own, since a core's prefetcher reads ahead to the end of a page.
        scratch = arena + round_up(program.arena_bytes, _PAGE) + margin
        stride = round_up(program.scratch_bytes, _PAGE) + margin
        self._memory = allocate(scratch + pool.threads * stride)
        self._buffers = {"the arena": (arena, arena + program.arena_bytes)}
        for thread in range(0 if program.blocks else pool.threads):  # such an entry may use the whole stride
            start = scratch + thread * stride
            self._buffers[f"the scratch of thread {thread}"] = start, start + program.scratch_bytes

        base = self._memory.ctypes.data
        specs = (*program.inputs, *program.outputs)
        self._tensors = (ctypes.c_void_p * len(specs))()
        self.sizes = (ctypes.c_int64 * sum(len(spec.symbolic_dims) for spec in specs))()
        self._blocks = (ctypes.c_int64 * BLOCK_FIELDS * program.blocks)()
        weakref.finalize(self, _release, self._blocks).atexit = False  # a daemon thread may still be running
        functions = (ctypes.cast(function, ctypes.c_void_p) for function in (LIBC.malloc, LIBC.free))
        tables = ctypes.addressof(self.sizes), ctypes.addressof(self._blocks)
        self.context = Context(
            pool.parallel_for, pool.address, base + scratch, stride, pool.threads, *functions, *tables
        )
        context, tensors = ctypes.addressof(self.context), ctypes.addressof(self._tensors)
        addresses = context, program.constants.ctypes.data, base + arena, tensors
        self.arguments = tuple(map(ctypes.c_void_p, addresses))

    def point_at(self, pointers: Sequence[int]) -> None:
        if len(pointers) != len(self._tensors):
            raise InputError(
                f"the program takes {len(self._tensors)} pointers, inputs then outputs, not {len(pointers)}."
            )
        self._tensors[:] = list(pointers)

    def collect(self, position: int, output: Output, shape: tuple[int, ...]) -> NDArray[Any]:
        """The tensor that the entry left at a position of the table. A large one leaves with its block."""
        source, nbytes = self._tensors[position], output.nbytes(shape)
        if nbytes >= WORTH_KEEPING:
            for fields in self._blocks:
                if fields[0] == source and fields[1] <= _MOST_SLACK * nbytes:
                    block, fields[:] = Block(*fields), [*output.spare()]
                    return output.holding(block, shape)
        array = new_array(shape, output.dtype)
        if source:
            ctypes.memmove(array.ctypes.data, source, nbytes)
        return array

    def poison(self) -> None:
        """Make a read of unwritten memory show as NaN, and lay the guard zones."""
        for address, nbytes, _ in self._blocks:
            ctypes.memset(address, 0xFF, nbytes)
        for start, end in self._buffers.values():
            self._memory[start - _GUARD.size : start] = _GUARD
            self._memory[start:end] = 0xFF
            self._memory[end : end + _GUARD.size] = _GUARD

    def check_guards(self) -> None:
        for name, (start, end) in self._buffers.items():
            for side, zone in (("before", start - _GUARD.size), ("after", end)):
                changed = np.flatnonzero(self._memory[zone : zone + _GUARD.size] != _GUARD)
                if changed.size:
                    raise Error(
                        f"the program wrote {side} {name} ({end - start} bytes), at offset "
                        f"{zone + changed[0] - start}. This is a bug in the compiler."
                    )


def _release(blocks: Iterable[Sequence[int]]) -> None:
    for *_, allocated in blocks:
        LIBC.free(allocated)
