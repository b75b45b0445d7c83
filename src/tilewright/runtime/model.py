"""The compiled model that users hold, and the engine that does its work.

There are four engines: `CpuEngine`, `GpuEngine`, `jit.JitEngine` and the cluster's `RemoteEngine`. Whatever
lasts from one run to the next, such as device memory or the count of runs, belongs to the engine.
"""

import copy
import itertools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.errors import InputError, UnsupportedError, printable
from tilewright.runtime.containers import Result, packed, unpacked, user_specs
from tilewright.runtime.feeds import as_input, check_names, symbolic_sizes
from tilewright.runtime.files import SourceFile, sources_at
from tilewright.runtime.gpu.program import GpuProgram
from tilewright.runtime.gpu.tensors import no_streams
from tilewright.runtime.host import checked_threads
from tilewright.runtime.link import unmap_llvm
from tilewright.runtime.program import FINISHED, RUN_NUMBER, KernelSpec, ProfileHook, Program, TensorSpec
from tilewright.runtime.twfile import read_prepared, write_program

AnyProgram: TypeAlias = Program | GpuProgram
Arrays: TypeAlias = Sequence[NDArray[Any]]
Feeds: TypeAlias = Mapping[str, ArrayLike | Sequence[ArrayLike] | None]
Outputs: TypeAlias = dict[str, Result]
Buffers: TypeAlias = Mapping[str, Any] | None


class Engine(Protocol):
    """Runs a model somewhere. It can be pickled, and `str` of it ends the model's `repr`."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    threads: int
    sources: tuple[SourceFile, ...]  # the files that it came from, which saving it must not replace

    @property
    def program(self) -> AnyProgram:
        """Raises `OpenInputsError` if the model is compiled at first use, and so has no one program."""

    @property
    def where(self) -> str:
        """What it runs on, such as "4 threads" or "cuda device 0"."""

    def run(self, feeds: Feeds, hook: ProfileHook | None = None, into: Buffers = None) -> Outputs:
        """As `Model.run`. A hook is told about each kernel.

        An output may be computed in its array of `into`, which is then the result. Those arrays are
        contiguous, and overlap nothing else in the run. A GPU's engine also takes a `Place` there.
        """

    def time(self, feeds: Feeds, runs: int) -> list[float]:
        """The seconds of each of so many runs, by the clock of the machine that makes them."""


class Model:
    """A compiled model. `run` is safe from several threads at once and, on the CPU, after a fork."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._engine.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._engine.outputs

    @property
    def threads(self) -> int:
        """The most threads that a run uses. It never uses more than the machine offers."""
        return self._engine.threads

    def run(self, feeds: Feeds, *, stream: object = None) -> Outputs:
        """Compute the outputs, as new arrays by name, from the inputs by name.

        A sequence is a list of arrays, and an empty optional is None. If an input is on the model's GPU, so
        are the outputs. With a CUDA or HIP `stream` they are too, and the run joins that stream.
        """
        if stream is None:
            return self._engine.run(feeds)
        if not isinstance(self._engine, LocalEngine):
            raise InputError(f"a model that is {self._engine} takes no stream. Leave that out.")
        return self._engine.run_on(stream, feeds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tw` file, which `load` reads back with no compiling."""
        write_program(self._engine.program, path, self._engine.sources)

    def __copy__(self) -> "Model":
        return Model(copy.copy(self._engine))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}), {self._engine}>"


def engine_of(model: Model) -> Engine:
    """For the rest of Tilewright. It is no attribute of `Model`, since all of those are promised to users."""
    return model._engine


def load(path: str | os.PathLike[str], threads: int | None = None, *, device: int | None = None) -> Model:
    """Load a `.tw` file. It holds native code, so load only files that you trust.

    A model for a GPU goes to the first device of its kind, or to the one whose ordinal is `device`.
    """

    def linked(program: AnyProgram) -> LocalEngine:
        if device is not None:
            if program.kind == "cpu":
                raise InputError(f"'{path}' was compiled for a CPU, so it takes no device. Leave that out.")
            if isinstance(device, bool) or not isinstance(device, int | np.integer):
                raise InputError(f"device must be a GPU's ordinal, such as 0, not {device!r}.")
            program = program.on_device(int(device))
        unmap_llvm()  # what importing it touched
        engine = program.engine(threads, sources_at(path))
        unmap_llvm()  # before the weights arrive, so that the two are never in memory together
        return engine

    engine = read_prepared(path, linked)
    engine.open()
    return Model(engine)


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


class LocalEngine(ABC):
    """An engine that runs one program in this process. `program.engine()` makes the right kind."""

    threads = 1

    def __init__(self, program: AnyProgram, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        self.program, self.sources = program, sources
        self.inputs, self.outputs = fed_inputs(program), user_specs(program.outputs)
        self.runs = RunCounter()
        self._wanted_threads = None if threads is None else checked_threads(threads)
        # Worked out once, since a small model's whole run takes only microseconds.
        self._input_names = {spec.name for spec in self.inputs}
        self._typed_inputs = [(spec, np.dtype(spec.dtype)) for spec in self.inputs]
        self._takes_run_number = any(spec.name == RUN_NUMBER for spec in program.inputs)
        self._is_dynamic = any(spec.symbolic_dims for spec in program.inputs)
        self._has_containers = any(spec.holds for spec in (*program.inputs, *program.outputs))

    @property
    @abstractmethod
    def where(self) -> str: ...

    @abstractmethod
    def open(self) -> object:
        """The executable. The first call takes the device, and so needs the program's constants."""

    @abstractmethod
    def _execute(
        self, inputs: Arrays, sizes: Sequence[int], hook: ProfileHook | None, into: Buffers
    ) -> Sequence[Any] | str:
        """The outputs, or why the run failed. The inputs have been checked."""

    def run(self, feeds: Feeds, hook: ProfileHook | None = None, into: Buffers = None) -> Outputs:
        inputs, sizes = self._checked(feeds, as_input)
        return self._named(self._execute(inputs, [*sizes.values()], hook, into), sizes)

    def run_on(self, stream: object, feeds: Feeds) -> Outputs:
        raise no_streams(self.program.kind)

    def _checked(self, feeds: Feeds, take: Callable[..., Any]) -> tuple[list[Any], dict[str, int]]:
        """The program's inputs, and their symbolic sizes. `take` is like `as_input`."""
        if type(feeds) is not dict or feeds.keys() != self._input_names:
            check_names(feeds, self.inputs)
        if self._has_containers:
            inputs = [x for spec in self.inputs for x in packed(feeds.get(spec.name), spec, take)]
        else:
            inputs = [take(feeds[spec.name], spec, dtype) for spec, dtype in self._typed_inputs]
        sizes = symbolic_sizes(inputs, self.program.inputs) if self._is_dynamic else {}
        if self._takes_run_number:
            inputs.append(np.array(self.runs.take(), np.int64))
        return inputs, sizes

    def _named(self, outputs: Any, sizes: Mapping[str, int]) -> Outputs:
        """From what `_execute` gave."""
        if isinstance(outputs, str):
            shown = ", ".join(f"{printable(name)} is {n}" for name, n in sizes.items())
            raise InputError(f"{outputs} In this run {shown}." if sizes else outputs)
        return unpacked(self.program.outputs, outputs)

    def time(self, feeds: Feeds, runs: int) -> list[float]:
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            self.run(feeds)
            times.append(time.perf_counter() - start)
        return times

    def __reduce__(self) -> tuple[object, ...]:
        """The program travels, and is linked again where it arrives."""
        return _unpickled, (self.program, self._wanted_threads, self.sources), {"runs": self.runs}


def _unpickled(program: AnyProgram, threads: int | None, sources: tuple[SourceFile, ...]) -> LocalEngine:
    return program.realigned().engine(threads, sources)


def fed_inputs(program: AnyProgram) -> tuple[TensorSpec, ...]:
    """The inputs that a user gives, as opposed to those that the engine supplies."""
    return user_specs(spec for spec in program.inputs if spec.name != RUN_NUMBER)


# Profiling: the time of each kernel, as it runs inside its whole model.


@dataclass(frozen=True)
class KernelProfile:
    """Its figures are for one run of the model, over all of its calls in that run."""

    number: int  # its place in the program's `kernel_specs`
    spec: KernelSpec
    calls: int
    seconds: float
    operations: int
    weight_bytes: int
    other_bytes: int


def profile(model: Model, feeds: Feeds, runs: int = 10) -> list[KernelProfile]:
    """Each kernel that runs, with its median time. One more run comes first, to warm the caches."""
    history = [{k.number: k for k in profile_once(model, feeds)} for _ in range(runs + 1)][1:]
    return [
        replace(kernel, seconds=float(np.median([run[number].seconds for run in history if number in run])))
        for number, kernel in history[-1].items()
    ]


def profile_once(model: Model, feeds: Feeds) -> list[KernelProfile]:
    """Each kernel of one run, in the program's order."""
    engine = engine_of(model)
    if (specs := engine.program.kernel_specs) is None:
        raise UnsupportedError("this file is too old to describe its kernels. Compile the model again.")
    events: list[tuple[tuple[int, ...], int]] = []
    engine.run(feeds, lambda *told: events.append((told, time.perf_counter_ns())))
    totals: dict[int, list[int]] = {}
    for ((number, *work), start), ((_, device_time, *_), end) in itertools.pairwise(events):
        if number != FINISHED:
            call = 1, device_time or end - start, *work
            totals[number] = [a + b for a, b in zip(totals.get(number, [0] * len(call)), call)]
    return [
        KernelProfile(number, specs[number], calls, nanoseconds / 1e9, *work)
        for number, (calls, nanoseconds, *work) in sorted(totals.items())
    ]
