"""Run a whole program in the shim."""

import math
from collections.abc import Sequence

import numpy as np
from kernel_runner import fenced

from gpu_shim.kernels import load
from tilewright.errors import InputError
from tilewright.runtime.gpu.program import GpuProgram


def run(
    program: GpuProgram, texts: Sequence[str], inputs: Sequence[np.ndarray], warp: int = 64
) -> list[np.ndarray]:
    """The outputs. `texts` are the kernels' sources, and only ROCm has a choice of `warp`."""
    buffers = _execute(program, texts, inputs, warp)[0][len(inputs) :]
    return [buffer.view(spec.dtype).reshape(spec.shape) for spec, buffer in zip(program.outputs, buffers)]


def global_loads(program: GpuProgram, texts: Sequence[str], inputs: Sequence[np.ndarray]) -> list[int]:
    """How many bytes the threads load from each of the program's buffers."""
    return _execute(program, texts, inputs, 64)[1]


def _execute(program, texts, inputs, warp):
    buffers = _buffers(program, inputs)
    loaded = [0] * len(buffers)
    for launch in program.fixed_launches:
        kernel = program.kernels[launch.kernel]
        counts = load(program.kind, texts[launch.kernel], kernel.name, warp).launch(
            launch.grid,
            kernel.threads,
            kernel.shared_bytes,
            [buffers[n] for n in launch.buffers],
            launch.sizes,
        )
        for number, count in zip(launch.buffers, counts):
            loaded[number] += count
    for number, message in program.failures:
        if buffers[number][0]:
            raise InputError(message)
    return buffers, loaded


def _buffers(program, inputs):
    """Pages lie between them, so that a stray access cannot pass as one of the next buffer."""

    def poisoned(nbytes):
        return fenced(nbytes, np.uint8, at_end=False)[0]

    def holding(data):
        buffer = poisoned(data.nbytes)
        buffer[:] = data
        return buffer

    given = [holding(np.ascontiguousarray(array).reshape(-1).view(np.uint8)) for array in inputs]
    sizes = [math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in (*program.inputs, *program.outputs)]
    assert [buffer.nbytes for buffer in given] == sizes[: len(program.inputs)]
    constants = [holding(program.constants[start : start + size]) for start, size in program.constant_spans]
    return [*given, *map(poisoned, sizes[len(given) :]), *constants, *map(poisoned, program.temporaries)]
