"""What a rig is asked to do. A job holds all that it needs, so it can go to any device, and go again."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from tilewright.runtime import Model, Program, allocate
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.model import profile_once
from tilewright.tuning.benches import CpuBench, GpuBench
from tilewright.tuning.racing import Timing, race

AnyProgram: TypeAlias = Program | GpuProgram
Feeds: TypeAlias = Mapping[str, NDArray[Any]]

PATIENCE = 60.0  # seconds after which a kernel of unknown speed is taken to hang

_CPU, _GPU = CpuBench(), GpuBench()  # the measuring process keeps their memory from job to job


class Job(Protocol):
    @property
    def patience(self) -> float: ...

    def perform(self, ordinal: int) -> Any:
        """Runs in the measuring process. `ordinal` says which of its machine's GPUs to use."""


@dataclass(frozen=True)
class Race:
    """Time kernels against the first. `constant` says which of each one's inputs are weights."""

    programs: Sequence[AnyProgram]
    constant: Sequence[Sequence[bool]]
    cold_bytes: int  # of other weights, which pass through the cache between two runs of a kernel
    seconds: float
    patience: float = PATIENCE

    def perform(self, ordinal: int) -> list[Timing]:
        programs: list[Any] = [placed(program, ordinal) for program in self.programs]
        if isinstance(programs[0], GpuProgram):
            return race(_GPU.timers(programs), self.seconds)
        return race(_CPU.timers(programs, self.constant, self.cold_bytes), self.seconds)


@dataclass(frozen=True)
class RunKernel:
    """A kernel's outputs, with all other memory poisoned. Arrays are flat, as they lie in memory."""

    program: AnyProgram
    inputs: Sequence[NDArray[Any]]
    patience: float = PATIENCE

    def perform(self, ordinal: int) -> list[NDArray[Any]]:
        program = placed(self.program, ordinal)
        if isinstance(program, GpuProgram):
            return _GPU.run(program, self.inputs)
        return _CPU.run(program, self.inputs)


@dataclass(frozen=True)
class RaceModels:
    """Whole models in turns. For each round and each model, it gives seconds by the kernel's number.

    Unless `by_kernel`, all the time is that of kernel 0.
    """

    programs: Sequence[AnyProgram]
    feeds: Feeds
    by_kernel: bool
    warm_up: bool  # with a run that takes the caches back from the rivals, if they can hold the model
    rounds: int  # at least
    seconds: float
    patience: float = PATIENCE

    def perform(self, ordinal: int) -> list[list[dict[int, float]]]:
        models = [Model(placed(program, ordinal).engine()) for program in self.programs]

        def timed(model: Model) -> dict[int, float]:
            if self.warm_up:
                model.run(self.feeds)
            if self.by_kernel:
                return {kernel.number: kernel.seconds for kernel in profile_once(model, self.feeds)}
            return {0: _seconds(model, self.feeds)}

        for model in models:
            model.run(self.feeds)
        found: list[list[dict[int, float]]] = []
        deadline = time.perf_counter() + self.seconds
        while len(found) < self.rounds or time.perf_counter() < deadline:
            order = [(len(found) + n) % len(models) for n in range(len(models))]
            times = {n: timed(models[n]) for n in order}
            found.append([times[n] for n in sorted(times)])
        return found


def _seconds(model: Model, feeds: Feeds) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - start


def placed(program: AnyProgram, ordinal: int) -> AnyProgram:
    """On this machine's device, with its constants aligned as they were before they travelled."""
    if isinstance(program, GpuProgram):
        return replace(program, device=ordinal)
    constants = allocate(program.constants.size)
    constants[:] = program.constants
    return replace(program, constants=constants)
