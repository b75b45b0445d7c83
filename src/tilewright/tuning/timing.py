"""What the measuring process runs: a timer for each kind of device, paired timing, and the jobs."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime import AnyProgram, Executable, TensorSpec, allocate
from tilewright.runtime.containers import tensors_in
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.gpu.driver import check_device
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.runtime.host import check_host
from tilewright.runtime.model import Engine
from tilewright.runtime.wasm.module import find_linker
from tilewright.runtime.wasm.node import NodeEngine, node_command
from tilewright.target import Cpu, Device, Gpu, WebAssembly
from tilewright.target.parse import check_present

Stopwatch: TypeAlias = Callable[[], float]  # runs a program, and gives the seconds that one run took

TIMEOUT = 60.0  # seconds after which a kernel of unknown speed is taken to hang

_WARM_UP = 0.004  # seconds, for the pool's threads to wake and reach their own cores
_NOISE = 0.6  # the most that a ratio is taken to be out after one round; it falls as rounds are added
_KEPT_ON_GPU = 6  # kernels
_LONG_ENOUGH = 5e-4  # seconds between two GPU events, for their own cost to vanish
_MOST_REPEATS = 128


class CpuTimer:
    """Times kernels as they run in a model: activations warm, and weights as cold as the model's are."""

    gpu, ordinal, uses_host_cores = None, 0, True

    def __init__(self, cpu: Cpu) -> None:
        self._cpu, self.cache_bytes = cpu, cpu.l3
        self._weights = self._activations = allocate(0)
        self._next_weight = 0
        self._loaded: list[Executable] = []

    def check_present(self) -> None:
        """Raise unless this machine can run what is built for the device."""
        check_host(self._cpu.triple, self._cpu.required_features)

    def device_for(self, program: Any, threads: int | None) -> Device:
        """The device as it would run a program of its kind. Raises if it cannot."""
        check_host(program.triple, program.features)
        return replace(self._cpu, threads=threads or min(program.threads, self._cpu.threads))

    def stopwatches(self, programs: Sequence[Any], job: "TimeKernels") -> list[Stopwatch]:
        sizes = [[_nbytes(spec) for spec in (*program.inputs, *program.outputs)] for program in programs]
        operands = [list(zip_longest(*pair, fillvalue=False)) for pair in zip(sizes, job.constant)]
        span = max(job.cold_bytes, *(sum(n for n, is_weight in own if is_weight) for own in operands))
        offsets = [np.cumsum([0, *(0 if is_weight else n for n, is_weight in own)]) for own in operands]
        self._weights = _at_least(self._weights, span)
        self._activations = _at_least(self._activations, max(int(own[-1]) for own in offsets))
        base = self._activations.ctypes.data
        # Held until the next job has its own, so that the pool's threads live on and keep their cores.
        executables = self._loaded = [Executable(program, program.threads) for program in programs]

        def timed(number: int) -> float:
            pointers = [
                self._cold_weights(n, span) if is_weight else base + int(offset)
                for (n, is_weight), offset in zip(operands[number], offsets[number])
            ]
            start = time.perf_counter()
            executables[number].call(pointers)
            return time.perf_counter() - start

        return [functools.partial(timed, number) for number in range(len(programs))]

    def run(self, program: Any, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        outputs = [np.full(_nbytes(spec), 0xFF, np.uint8).view(spec.dtype) for spec in program.outputs]
        Executable(program, program.threads, poison=True).call([a.ctypes.data for a in (*inputs, *outputs)])
        return outputs

    def _cold_weights(self, nbytes: int, span: int) -> int:
        """The address of the next piece of a ring of `span` bytes."""
        start = self._next_weight if self._next_weight + nbytes <= span else 0
        self._next_weight = start + nbytes
        return int(self._weights.ctypes.data) + start


class GpuTimer:
    """Times kernels by the device's clock, back to back. The latest stay loaded, since most run again."""

    cache_bytes = 0  # weights are not rotated, so its cache is warm

    def __init__(self, gpu: Gpu) -> None:
        self._device, self.gpu, self.ordinal = gpu, gpu.kind, gpu.index
        # Without an architecture the driver compiles on the host, and OpenCL's device may be the CPU itself.
        self.uses_host_cores = not gpu.arch
        self._loaded: dict[Hashable, Stopwatch] = {}

    def check_present(self) -> None:
        check_present(self._device)

    def device_for(self, program: Any, threads: int | None) -> Device:
        check_device(program.on_device(self.ordinal))
        return self._device

    def stopwatches(self, programs: Sequence[Any], job: "TimeKernels") -> list[Stopwatch]:
        found = []
        for program in programs:
            key = program.kernels, program.fixed_launches, program.inputs, program.outputs
            self._loaded[key] = self._loaded.pop(key) if key in self._loaded else self._load(program)
            found.append(self._loaded[key])
        self._loaded = dict(list(self._loaded.items())[-_KEPT_ON_GPU:])
        return found

    def run(self, program: Any, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        outputs = [np.empty(spec.shape_with(), spec.dtype) for spec in program.outputs]
        GpuExecutable(program, poison=True).run(inputs, outputs)
        return outputs

    def _load(self, program: GpuProgram) -> Stopwatch:
        # Random inputs, since constant ones draw less power than real data and the clock would rise.
        noise = np.random.default_rng(0).random(65537, np.float32)
        executable = GpuExecutable(program)
        executable.run(
            [np.resize(noise.astype(spec.dtype), spec.shape_with()) for spec in program.inputs],
            [np.empty(spec.shape_with(), spec.dtype) for spec in program.outputs],
        )
        repeats = min(1 + int(_LONG_ENOUGH / max(executable.time(1), 1e-9)), _MOST_REPEATS)
        return lambda: max(executable.time(repeats), 1e-9)


class WasmTimer:
    """Times kernels in Node.js, by its own clock. Their weights stay in the cache."""

    gpu, ordinal, uses_host_cores, cache_bytes = None, 0, True, 0

    def __init__(self, device: WebAssembly) -> None:
        self._device = device

    def check_present(self) -> None:
        node_command()
        find_linker()

    def device_for(self, program: Any, threads: int | None) -> Device:
        return replace(self._device, threads=threads or program.threads)

    def stopwatches(self, programs: Sequence[Any], job: "TimeKernels") -> list[Stopwatch]:
        engines = [NodeEngine(program, None, ()) for program in programs]
        for engine in engines:
            engine.execute([np.full(x.shape_with(), 0.01).astype(x.dtype) for x in engine.program.inputs])
        return [engine.again for engine in engines]

    def run(self, program: Any, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        return list(NodeEngine(program, None, ()).execute(inputs, poison=True))


Timer: TypeAlias = CpuTimer | GpuTimer | WasmTimer

_TIMERS: dict[type, Callable[[Any], Timer]] = {Cpu: CpuTimer, Gpu: GpuTimer, WebAssembly: WasmTimer}


@functools.cache
def timer_for(device: Device) -> Timer:
    """Always the same one, so the measuring process keeps its memory from job to job."""
    return next(_TIMERS[kind] for kind in type(device).__mro__ if kind in _TIMERS)(device)


def _nbytes(spec: TensorSpec) -> int:
    return -(-spec.shape_with()[0] * np.dtype(spec.dtype).itemsize // 64) * 64


def _at_least(memory: NDArray[np.uint8], nbytes: int) -> NDArray[np.uint8]:
    if memory.size < nbytes:
        memory = allocate(-(-nbytes // 64) * 64)
        memory.view(np.float32)[:] = 0.01  # ordinary numbers: subnormal ones would slow some CPUs down
    return memory


class Timing(NamedTuple):
    seconds: float  # the least
    ratio: float  # to the first program's time, over the rounds that both ran


def time_paired(stopwatches: Sequence[Stopwatch], seconds: float, rounds: int = 4) -> list[Timing]:
    """Interleave programs for about `seconds` each, so that a machine's drift affects them equally.

    One that is clearly slower than the first drops out early. The others run at least `rounds` times.
    """
    warm = time.perf_counter() + _WARM_UP
    for stopwatch in stopwatches:
        stopwatch()
    while time.perf_counter() < warm:
        stopwatches[0]()
    times: list[list[float]] = [[] for _ in stopwatches]
    running, check_at = list(range(len(stopwatches))), 2

    def ratios(n: int) -> list[float]:
        return sorted(ours / theirs for ours, theirs in zip(times[n], times[0]))

    def timing(n: int) -> Timing:
        # The median ratio cancels drift, and minimum times ignore preemption. The one nearer to 1 counts.
        least = min(times[n]) / min(times[0][: len(times[n])])
        return Timing(min(times[n]), statistics.median((statistics.median(ratios(n)), least, 1.0)))

    start = time.perf_counter()
    while len(times[0]) < rounds or time.perf_counter() < start + seconds * len(running):
        first = len(times[0]) % len(running)  # so that none always follows the same program
        for n in (*running[first:], *running[:first]):
            times[n].append(stopwatches[n]())
        if len(times[0]) == check_at:
            limit = 1 + max(_NOISE / check_at, 0.03)
            running = [n for n in running if ratios(n)[check_at // 4] < limit]
            check_at = math.ceil(check_at * 1.5)
            if len(running) == 1 < len(stopwatches):
                break
    return [timing(n) for n in range(len(stopwatches))]


class Job(Protocol):
    """It holds all that it needs, so it can be sent to any device of its kind, and sent again."""

    @property
    def timeout(self) -> float: ...

    def perform(self, timer: Timer) -> Any:
        """Runs in the measuring process."""


@dataclass(frozen=True)
class TimeKernels:
    """Time kernels against the first. `constant` says which of each one's inputs are weights."""

    programs: Sequence[AnyProgram]
    constant: Sequence[Sequence[bool]]
    cold_bytes: int  # of other weights, which pass through the cache between two runs of a kernel
    seconds: float
    timeout: float = TIMEOUT

    def perform(self, timer: Timer) -> list[Timing]:
        return time_paired(timer.stopwatches([_placed(x, timer) for x in self.programs], self), self.seconds)


@dataclass(frozen=True)
class RunKernel:
    """A kernel's outputs, with all other memory poisoned. Arrays are flat, as they lie in memory."""

    program: AnyProgram
    inputs: Sequence[NDArray[Any]]
    timeout: float = TIMEOUT

    def perform(self, timer: Timer) -> list[NDArray[Any]]:
        return timer.run(_placed(self.program, timer), self.inputs)


@dataclass(frozen=True)
class TimeModels:
    """Time whole models against the first, by the host's clock."""

    programs: Sequence[AnyProgram]
    feeds: Mapping[str, NDArray[Any]]
    rounds: int
    seconds: float
    timeout: float = TIMEOUT

    def perform(self, timer: Timer) -> list[Timing]:
        fits_in_cache = self.programs[0].constants.size < 2 * timer.cache_bytes

        def timed(engine: Engine) -> float:
            # If it fits, a first run takes the cache back from the other models.
            return engine.time(self.feeds, 2 if fits_in_cache else 1)[-1]

        stopwatches = [functools.partial(timed, _placed(x, timer).engine()) for x in self.programs]
        return time_paired(stopwatches, self.seconds, self.rounds)


@dataclass(frozen=True)
class RunModels:
    """Every tensor that each model gives."""

    programs: Sequence[AnyProgram]
    feeds: Mapping[str, NDArray[Any]]
    timeout: float = TIMEOUT

    def perform(self, timer: Timer) -> list[list[NDArray[Any]]]:
        answers = (_placed(program, timer).engine().run(self.feeds) for program in self.programs)
        return [[x for result in answer.values() for x in tensors_in(result)] for answer in answers]


def _placed(program: AnyProgram, timer: Timer) -> AnyProgram:
    return program.on_device(timer.ordinal).realigned()
