"""How the measuring process loads and times candidates, on a CPU and on a GPU."""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime import Executable, Program, TensorSpec, allocate
from tilewright.runtime.gpu import GpuExecutable, GpuProgram

Timer: TypeAlias = Callable[[], float]  # runs a candidate, and gives the seconds that one run took

_KEPT_LOADED = 6
_LONG_ENOUGH = 5e-4  # seconds between two device events, for their own cost to vanish
_MOST_REPEATS = 128
_NOISE = 65537  # random values, which repeat through a larger input


class CpuBench:
    """Times kernels as they run in a model: activations warm, and weights as cold as the model's are."""

    def __init__(self) -> None:
        self._weights = self._activations = allocate(0)
        self._next_weight = 0
        self._loaded: list[Executable] = []

    def timers(
        self, programs: Sequence[Program], constant: Sequence[Sequence[bool]], cold_bytes: int
    ) -> list[Timer]:
        """Another algorithm may take other weights, so each program has its own list of which those are."""
        sizes = [[_nbytes(spec) for spec in (*program.inputs, *program.outputs)] for program in programs]
        operands = [list(zip_longest(*pair, fillvalue=False)) for pair in zip(sizes, constant)]
        span = max(cold_bytes, *(sum(n for n, cold in own if cold) for own in operands))
        warm = [np.cumsum([0] + [n * (not cold) for n, cold in own]) for own in operands]
        self._reserve(span, max(int(offsets[-1]) for offsets in warm))
        base = self._activations.ctypes.data
        # Held until the next race has its own, so that the pool's threads live on and keep their cores.
        executables = self._loaded = [Executable(program, program.threads) for program in programs]

        def timed(number: int) -> float:
            pointers = [
                self._cold_weights(n, span) if cold else base + int(at)
                for (n, cold), at in zip(operands[number], warm[number])
            ]
            start = time.perf_counter()
            executables[number].call(pointers)
            return time.perf_counter() - start

        return [functools.partial(timed, number) for number in range(len(programs))]

    def run(self, program: Program, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        outputs = [np.full(_nbytes(spec), 0xFF, np.uint8).view(spec.dtype) for spec in program.outputs]
        Executable(program, program.threads, poison=True).call([a.ctypes.data for a in (*inputs, *outputs)])
        return outputs

    def _reserve(self, weights: int, activations: int) -> None:
        if self._weights.size < weights:
            self._weights = _filled(weights)
        if self._activations.size < activations:
            self._activations = _filled(activations)

    def _cold_weights(self, nbytes: int, span: int) -> int:
        start = self._next_weight if self._next_weight + nbytes <= span else 0
        self._next_weight = start + nbytes
        return int(self._weights.ctypes.data) + start


class GpuBench:
    """Times kernels by the device's clock, back to back. The latest stay loaded, since most race again."""

    def __init__(self) -> None:
        self._loaded: dict[Hashable, Timer] = {}

    def timers(self, programs: Sequence[GpuProgram]) -> list[Timer]:
        found = []
        for program in programs:
            key = program.kernels, program.launches, program.inputs, program.outputs
            self._loaded[key] = self._loaded.pop(key) if key in self._loaded else _gpu_timer(program)
            found.append(self._loaded[key])
        self._loaded = dict(list(self._loaded.items())[-_KEPT_LOADED:])
        return found

    def run(self, program: GpuProgram, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        outputs = [np.empty(spec.shape_with(), spec.dtype) for spec in program.outputs]
        GpuExecutable(program, poison=True).run(inputs, outputs)
        return outputs


def _gpu_timer(program: GpuProgram) -> Timer:
    # Not constants: they draw less power than real data, and the clock would rise.
    noise = np.random.default_rng(0).random(_NOISE, np.float32)
    executable = GpuExecutable(program)
    executable.run(
        [np.resize(noise.astype(spec.dtype), spec.shape_with()) for spec in program.inputs],
        [np.empty(spec.shape_with(), spec.dtype) for spec in program.outputs],
    )
    once = max(executable.time(1), 1e-9)
    repeats = min(1 + int(_LONG_ENOUGH / once), _MOST_REPEATS)
    return lambda: max(executable.time(repeats), 1e-9)


def _nbytes(spec: TensorSpec) -> int:
    return -(-spec.shape_with()[0] * np.dtype(spec.dtype).itemsize // 64) * 64


def _filled(nbytes: int) -> NDArray[np.uint8]:
    memory = allocate(-(-nbytes // 64) * 64)
    memory.view(np.float32)[:] = 0.01  # ordinary numbers: subnormal ones would slow some CPUs down
    return memory
