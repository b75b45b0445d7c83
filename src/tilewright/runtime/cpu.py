"""Run a `Program` on this machine's CPU.

`CpuEngine` works on arrays. Below it, `Executable` is the linked code, called with raw pointers, and a
`Workspace` is the memory that one call owns.
"""

import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error, InputError, plural
from tilewright.runtime.files import SourceFile
from tilewright.runtime.host import available_threads, check_host
from tilewright.runtime.link import Library
from tilewright.runtime.memory import LIBC, WORTH_KEEPING, Block, Output, allocate, new_array, round_up
from tilewright.runtime.model import Arrays, Buffers, LocalEngine
from tilewright.runtime.pool import ThreadPool, shared_pool
from tilewright.runtime.program import BLOCK_FIELDS, ENTRY, OUT_OF_MEMORY, ProfileHook, Program

_PAGE = 4096
_MOST_SLACK = 4  # an output keeps a block of at most so many times its size
_GUARD = np.tile(np.array([0xA5, 0xFF], np.uint8), _PAGE // 2)  # unlike the poison, yet also NaN

# A CFUNCTYPE releases the GIL for the length of the call.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
_Hook = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class CpuEngine(LocalEngine):
    """Links its program at once. Runs on several threads overlap, each with a workspace of its own."""

    program: Program

    def __init__(self, program: Program, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        super().__init__(program, threads, sources)
        self.threads = self._wanted_threads or min(program.threads, available_threads())
        self.executable = Executable(program, self.threads)
        self._dynamic_outputs = {k: spec for k, spec in enumerate(program.outputs) if spec.symbolic_dims}
        self._memory = [
            (Output(x.dtype), (0,) if x.symbolic_dims else x.shape_with()) for x in program.outputs
        ]

    @property
    def where(self) -> str:
        return plural(self.threads, "thread")

    def open(self) -> "Executable":
        return self.executable

    def _execute(
        self, inputs: Arrays, sizes: Sequence[int], hook: ProfileHook | None, into: Buffers
    ) -> Arrays | str:
        given = self._suitable(into) if into else {}
        outputs = [given[k] if k in given else x.fresh(shape) for k, (x, shape) in enumerate(self._memory)]

        def collect(workspace: Workspace) -> None:
            found = iter(workspace.sizes[len(sizes) :])
            for k, spec in self._dynamic_outputs.items():
                shape = spec.shape_with(found)
                if not (k in given and workspace.left_in(len(inputs) + k, given[k], shape)):
                    outputs[k] = workspace.collect(len(inputs) + k, self._memory[k][0], shape)

        pointers = [array.ctypes.data for array in (*inputs, *outputs)]
        lent = (
            {block: given[k] for block, k in enumerate(self._dynamic_outputs) if k in given} if given else {}
        )
        status = self.executable.call(pointers, sizes, collect if self._dynamic_outputs else None, hook, lent)
        return _failure(self.program, status) if status else outputs

    def _suitable(self, into: Mapping[str, NDArray[Any]]) -> dict[int, NDArray[Any]]:
        """Those of the caller's arrays that an output can be computed in, by its position."""
        found, remaining = {}, dict(into)
        for k, spec in enumerate(self.program.outputs):
            array = remaining.pop(spec.name, None)
            if array is None or spec.holds or array.dtype != spec.dtype or not array.flags.aligned:
                continue
            if array.shape == spec.shape or (spec.symbolic_dims and array.size):
                found[k] = array
        return found

    def __str__(self) -> str:
        return f"threads={self.threads}"


class Executable:
    """Safe to call from several threads. It trusts its pointers: the engine does the checking.

    With `poison`, each call starts with its arena and scratch full of 0xFF, and raises if it wrote
    just outside them. That is for tests.
    """

    def __init__(self, program: Program, threads: int, *, poison: bool = False) -> None:
        check_host(program.triple, program.features)
        self._program = program
        self._poison = poison
        self._pool = shared_pool(threads)
        self._library = Library(program.objects, [ENTRY])
        self._entry: Callable[..., int] = _Entry(self._library.address(ENTRY))
        # A list's pop and append are atomic, so there is no lock for a fork to leave held.
        self._idle: list[Workspace] = []

    def call(
        self,
        pointers: Sequence[int],
        sizes: Sequence[int] = (),
        then: Callable[["Workspace"], None] | None = None,
        hook: ProfileHook | None = None,
        lent: Mapping[int, NDArray[Any]] = {},
    ) -> int:
        """Run once on the addresses of the inputs and then the outputs; return the status.

        After a run that succeeds, `then` may read what the entry left in its workspace. The arrays
        that are `lent` serve as the blocks of those numbers, for as long as they are large enough.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._program, self._pool, self._poison)
        try:
            if lent:
                workspace.borrow(lent)
            workspace.point_at(pointers)
            if sizes:
                workspace.sizes[: len(sizes)] = list(sizes)
            if hook:
                callback = _Hook(hook)  # which must outlive the run
                workspace.context.profile = ctypes.cast(callback, ctypes.c_void_p)
            if not (status := self._enter(workspace)) and then:
                then(workspace)
            return status
        finally:
            if hook:
                workspace.context.profile = None
            if lent:
                workspace.give_back()
            self._idle.append(workspace)

    def bind(self, pointers: Sequence[int]) -> Callable[[], int]:
        """`call` with its preparation done beforehand, for timing. For one thread at a time."""
        workspace = Workspace(self._program, self._pool, self._poison)
        workspace.point_at(pointers)
        return functools.partial(self._enter, workspace)

    def run(self, inputs: Arrays, outputs: Arrays) -> str | None:
        """For a program with fixed shapes: fill `outputs` from `inputs`. Returns why it failed, if it did."""
        status = self.call([array.ctypes.data for array in (*inputs, *outputs)])
        return _failure(self._program, status) if status else None

    def timer(self, inputs: Arrays, outputs: Arrays) -> Callable[[int], float]:
        """A function that gives the mean seconds of so many runs. The caller keeps the arrays alive."""
        run = self.bind([array.ctypes.data for array in (*inputs, *outputs)])
        run()  # starts the threads and touches the memory

        def mean(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                run()
            return (time.perf_counter() - start) / count

        return mean

    def _enter(self, workspace: "Workspace") -> int:
        if not self._poison:
            return self._entry(*workspace.arguments)
        workspace.poison()
        status = self._entry(*workspace.arguments)
        workspace.check_guards()
        return status


def _failure(program: Program, status: int) -> str:
    if status == OUT_OF_MEMORY:
        raise Error(
            "out of memory while running the model. Use smaller inputs, and check any that give sizes."
        )
    return program.failures[status - 1]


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
        ("profile", ctypes.c_void_p),
    )


class Workspace:
    """The arena, scratch, context and table of tensors of one call.

    `arguments` are the entry function's, and stay valid while this object lives.
    """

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

    def borrow(self, arrays: Mapping[int, NDArray[Any]]) -> None:
        for number, array in arrays.items():
            fields = self._blocks[number]
            LIBC.free(fields[2])
            fields[:] = [array.ctypes.data, array.nbytes, 0]

    def give_back(self) -> None:
        for fields in self._blocks:
            if not fields[2]:
                fields[:] = [*Block()]

    def left_in(self, position: int, array: NDArray[Any], shape: tuple[int, ...]) -> bool:
        """Whether the entry's tensor at a position of the table is that array."""
        return bool(self._tensors[position] == array.ctypes.data and array.shape == shape)

    def collect(self, position: int, output: Output, shape: tuple[int, ...]) -> NDArray[Any]:
        """The tensor that the entry left at a position of the table. A large one leaves with its block."""
        source, nbytes = self._tensors[position], output.nbytes(shape)
        if nbytes >= WORTH_KEEPING:
            for fields in self._blocks:
                if fields[0] == source and fields[2] and fields[1] <= _MOST_SLACK * nbytes:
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
