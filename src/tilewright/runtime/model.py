"""The compiled model that users hold."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.errors import Error, InputError, printable
from tilewright.fork import new_lock
from tilewright.runtime.feeds import as_input, check_names, open_sizes
from tilewright.runtime.gpu import GpuExecutable, GpuProgram
from tilewright.runtime.gpu.devices import check_not_forked
from tilewright.runtime.gpu.scripted import ScriptedExecutable
from tilewright.runtime.host import available_threads, checked_threads
from tilewright.runtime.link import unmap_llvm
from tilewright.runtime.memory import Output, allocate, new_array
from tilewright.runtime.native import Executable, Observer
from tilewright.runtime.program import OUT_OF_MEMORY, RUN_NUMBER, Program, TensorSpec
from tilewright.runtime.sources import SourceFile, sources_at
from tilewright.runtime.twfile import read_prepared, write_program
from tilewright.runtime.workspace import Workspace


class RunCounter:
    """Numbers the runs, which random numbers depend on. A copy carries on from the same number."""

    def __init__(self, start: int = 0) -> None:
        self._numbers, self._next = itertools.count(start), start

    def take(self) -> int:
        number = next(self._numbers)  # which is atomic
        self._next = number + 1
        return number

    def __reduce__(self) -> tuple[object, ...]:
        return RunCounter, (self._next,)


class Model:
    """A compiled model. `run` is safe from several threads at once and, on the CPU, after a fork."""

    def __init__(
        self, program: Program | GpuProgram, threads: int | None = None, sources: tuple[SourceFile, ...] = ()
    ) -> None:
        """`sources` are the files that it came from, which saving or exporting it must not replace."""
        threads = None if threads is None else checked_threads(threads)
        self._program, self._sources, self._wanted_threads = program, sources, threads
        self._engine = _OnGpu(program) if isinstance(program, GpuProgram) else _OnCpu(program, threads)
        self._input_names = {spec.name for spec in self.inputs}
        self._inputs = [(spec, np.dtype(spec.dtype)) for spec in self.inputs]
        self._runs = RunCounter() if len(self.inputs) < len(program.inputs) else None
        self._is_open = any(spec.open_sizes for spec in program.inputs)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self._program.inputs if spec.name != RUN_NUMBER)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._program.outputs

    @property
    def threads(self) -> int:
        """The most threads that a run uses. It never uses more than the machine offers."""
        return self._engine.threads

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Compute the outputs, as new arrays by name, from the inputs by name."""
        return self._run(feeds, None)

    def _run(self, feeds: Mapping[str, ArrayLike], observer: Observer | None) -> dict[str, NDArray[Any]]:
        if type(feeds) is not dict or feeds.keys() != self._input_names:
            check_names(feeds, self.inputs)
        inputs = [as_input(feeds[spec.name], spec, dtype) for spec, dtype in self._inputs]
        sizes = open_sizes(inputs, self.inputs) if self._is_open else {}
        if self._runs:
            inputs.append(np.array(self._runs.take(), np.int64))
        if isinstance(outputs := self._engine.run(inputs, sizes, observer), str):
            shown = ", ".join(f"{printable(name)} is {n}" for name, n in sizes.items())
            raise InputError(f"{outputs} In this run {shown}." if sizes else outputs)
        return {spec.name: array for spec, array in zip(self._program.outputs, outputs)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tw` file, which `load` reads back with no compiling."""
        write_program(self._program, path, self._sources)

    def __reduce__(self) -> tuple[object, ...]:
        """The program travels, and is linked again where it arrives."""
        return _unpickled, (self._program, self._wanted_threads, self._sources), {"_runs": self._runs}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}), {self._engine}>"


def _unpickled(program: Program | GpuProgram, threads: int | None, sources: tuple[SourceFile, ...]) -> Model:
    constants = allocate(program.constants.size)  # aligned, as they were before they travelled
    constants[:] = program.constants
    return Model(dataclasses.replace(program, constants=constants), threads, sources)


class _OnCpu:
    def __init__(self, program: Program, threads: int | None) -> None:
        self.threads = threads or min(program.threads, available_threads())
        self._failures = program.failures
        self._executable = Executable(program, self.threads)
        self._open = {k: spec for k, spec in enumerate(program.outputs) if spec.open_sizes}
        self._outputs = [(Output(x.dtype), (0,) if x.open_sizes else x.shape_with()) for x in program.outputs]

    def run(
        self, inputs: Sequence[NDArray[Any]], sizes: Mapping[str, int], observer: Observer | None
    ) -> list[NDArray[Any]] | str:
        """The outputs, or why the run failed."""
        outputs = [output.fresh(shape) for output, shape in self._outputs]

        def collect(workspace: Workspace) -> None:
            found = iter(workspace.sizes[len(sizes) :])
            for k, spec in self._open.items():
                outputs[k] = workspace.collect(len(inputs) + k, self._outputs[k][0], spec.shape_with(found))

        pointers = [array.ctypes.data for array in (*inputs, *outputs)]
        status = self._executable.call(pointers, [*sizes.values()], collect if self._open else None, observer)
        if status == OUT_OF_MEMORY:
            raise Error(
                "out of memory while running the model. Use smaller inputs, and check any that give sizes."
            )
        return self._failures[status - 1] if status else outputs

    def __str__(self) -> str:
        return f"threads={self.threads}"


class _OnGpu:
    """Compiling and saving need no device, so it is opened when it is first needed."""

    threads = 1

    def __init__(self, program: GpuProgram) -> None:
        self._program = program
        self._executable: GpuExecutable | ScriptedExecutable | None = None
        self._opening = new_lock()

    def open(self) -> GpuExecutable | ScriptedExecutable:
        check_not_forked(self._program.kind)
        with self._opening:
            kind = GpuExecutable if self._program.script is None else ScriptedExecutable
            self._executable = self._executable or kind(self._program)
            return self._executable

    def run(
        self, inputs: Sequence[NDArray[Any]], sizes: Mapping[str, int], observer: Observer | None
    ) -> list[NDArray[Any]] | str:
        if isinstance(executable := self._executable or self.open(), ScriptedExecutable):
            return executable.run(inputs, [*sizes.values()], observer)
        outputs = [new_array(spec.shape_with(), spec.dtype) for spec in self._program.outputs]
        failure = executable.run(inputs, outputs)
        if observer and not failure:
            executable.observe(observer)
        return failure or outputs

    def __str__(self) -> str:
        return f"on {self._program.kind} device {self._program.device}"


def load(path: str | os.PathLike[str], threads: int | None = None, *, device: int | None = None) -> Model:
    """Load a `.tw` file. It holds native code, so load only files that you trust.

    A model for a GPU goes to the first device of its kind, or to the one whose ordinal is `device`.
    """

    def linked(program: Program | GpuProgram) -> Model:
        if device is not None:
            if not isinstance(program, GpuProgram):
                raise InputError(f"'{path}' was compiled for a CPU, so it takes no device. Leave that out.")
            if isinstance(device, bool) or not isinstance(device, int | np.integer):
                raise InputError(f"device must be a GPU's ordinal, such as 0, not {device!r}.")
            program = dataclasses.replace(program, device=int(device))
        unmap_llvm()  # what importing it touched
        model = Model(program, threads, sources_at(path))
        unmap_llvm()  # before the weights arrive, so that the two are never in memory together
        return model

    model = read_prepared(path, linked)
    if isinstance(model._engine, _OnGpu):
        model._engine.open()
    return model
