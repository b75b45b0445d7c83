"""A program linked into this process, called with raw pointers."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from tilewright.errors import Error
from tilewright.runtime.host import available_threads, check_host
from tilewright.runtime.link import Library
from tilewright.runtime.memory import Output
from tilewright.runtime.model import LocalEngine
from tilewright.runtime.pool import shared_pool
from tilewright.runtime.program import ENTRY, OUT_OF_MEMORY, ProfileHook, Program
from tilewright.runtime.sources import SourceFile
from tilewright.runtime.workspace import Workspace

# A CFUNCTYPE releases the GIL for the length of the call.
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
_Observe = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class CpuEngine(LocalEngine):
    program: Program

    def __init__(self, program: Program, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        super().__init__(program, threads, sources)
        self.threads = self._wanted_threads or min(program.threads, available_threads())
        self.executable = Executable(program, self.threads)
        self._dynamic_outputs = {k: spec for k, spec in enumerate(self.outputs) if spec.symbolic_dims}
        self._memory = [(Output(x.dtype), (0,) if x.symbolic_dims else x.shape_with()) for x in self.outputs]

    @property
    def where(self) -> str:
        return "1 thread" if self.threads == 1 else f"{self.threads} threads"

    def open(self) -> "Executable":
        return self.executable

    def _execute(
        self, inputs: Sequence[NDArray[Any]], sizes: Sequence[int], hook: ProfileHook | None
    ) -> list[NDArray[Any]] | str:
        outputs = [output.fresh(shape) for output, shape in self._memory]

        def collect(workspace: Workspace) -> None:
            found = iter(workspace.sizes[len(sizes) :])
            for k, spec in self._dynamic_outputs.items():
                outputs[k] = workspace.collect(len(inputs) + k, self._memory[k][0], spec.shape_with(found))

        pointers = [array.ctypes.data for array in (*inputs, *outputs)]
        status = self.executable.call(pointers, sizes, collect if self._dynamic_outputs else None, hook)
        if status == OUT_OF_MEMORY:
            raise Error(
                "out of memory while running the model. Use smaller inputs, and check any that give sizes."
            )
        return self.program.failures[status - 1] if status else outputs

    def __str__(self) -> str:
        return f"threads={self.threads}"


class Executable:
    """Safe to call from several threads. It trusts its pointers: `Model` does the checking.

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
        then: Callable[[Workspace], None] | None = None,
        observer: ProfileHook | None = None,
    ) -> int:
        """Run once on the addresses of the inputs and then the outputs; return the status.

        After a run that succeeds, `then` may read what the entry left in its workspace.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._program, self._pool, self._poison)
        try:
            workspace.point_at(pointers)
            if sizes:
                workspace.sizes[: len(sizes)] = list(sizes)
            if observer:
                hook = _Observe(observer)  # which must outlive the run
                workspace.context.observe = ctypes.cast(hook, ctypes.c_void_p)
            if not (status := self._run(workspace)) and then:
                then(workspace)
            return status
        finally:
            if observer:
                workspace.context.observe = None
            self._idle.append(workspace)

    def bind(self, pointers: Sequence[int]) -> Callable[[], int]:
        """`call` with its preparation done beforehand, for timing. For one thread at a time."""
        workspace = Workspace(self._program, self._pool, self._poison)
        workspace.point_at(pointers)
        return functools.partial(self._run, workspace)

    def _run(self, workspace: Workspace) -> int:
        if not self._poison:
            return self._entry(*workspace.arguments)
        workspace.poison()
        status = self._entry(*workspace.arguments)
        workspace.check_guards()
        return status
