"""The most that this machine computes and reads in a second, measured on kernels generated for that."""

import functools
import time

import numpy as np

from tilewright import te
from tilewright.codegen import CpuCode
from tilewright.ir.stage import Kernel
from tilewright.lower import lower
from tilewright.runtime import Executable, allocate
from tilewright.runtime.model import KernelProfile
from tilewright.schedule import Schedule
from tilewright.target import Cpu
from tilewright.target.instructions import INSTRUCTIONS

_STEPS, _SWEEPS = 32, 4000  # of the sums, over operands that stay in the first cache
_STREAMS = 4  # that one thread reads at once, since a single one leaves the memory idle
_LEAST_READ = 32 << 20  # bytes, in one timed call
_SMALLEST, _BEYOND_CACHE = 16 << 10, 8  # working sets that are measured: in bytes, and in last-level caches


def least_time(k: KernelProfile, cpu: Cpu, all_weights: int) -> tuple[float, str]:
    """The least time, and what sets it. All the model's weights pass through the caches between two uses."""
    compute = k.operations and k.operations / peak_operations(cpu, k.spec.arithmetic)
    memory = k.weight_bytes / reading_rate(cpu, all_weights) + k.other_bytes / reading_rate(
        cpu, k.other_bytes // k.calls
    )
    return max((compute, "compute"), (memory, "memory"))


def reading_rate(cpu: Cpu, nbytes: int) -> float:
    """At the nearest power of two, so that few are measured."""
    return peak_bytes(
        cpu, 1 << (min(max(nbytes * 7 // 5, _SMALLEST), _BEYOND_CACHE * cpu.l3).bit_length() - 1)
    )


@functools.cache
def peak_operations(cpu: Cpu, arithmetic: str) -> float:
    """Multiplications and additions a second, in a dot-product instruction or in a plain type."""
    dot = INSTRUCTIONS.get(arithmetic)
    dtypes, terms = (dot.operands, dot.depth) if dot else ((arithmetic,) * 2, 1)
    sums = "int32" if dot else arithmetic
    lanes = dot.lanes if dot else cpu.vector_bytes // np.dtype(sums).itemsize
    rows = cpu.vector_registers // 3
    a = te.placeholder((_STEPS, rows, terms), dtypes[0], name="a")
    b = te.placeholder((_STEPS, 2, lanes, terms), dtypes[1], name="b")
    sweep, k, r = te.reduce_axis(_SWEEPS, "sweep"), te.reduce_axis(_STEPS, "k"), te.reduce_axis(terms, "r")
    out = te.compute(
        (cpu.threads, rows, 2, lanes),
        lambda t, i, v, j: te.sum(a[k, i, r].astype(sums) * b[k, v, j, r].astype(sums), over=[sweep, k, r]),
        "out",
    )
    s = Schedule(Kernel((a, b), (out,), small=frozenset({b})))
    s.reorder(out, "t", "sweep", "k", *("ivrj" if dot else "rivj"))
    for loop in "iv":
        s.unroll(out, loop)
    s.vectorize(out, "j")
    if dot:
        s.tensorize(out, "r", arithmetic)
    return 4 * cpu.threads * rows * lanes * terms * _STEPS * _SWEEPS / _best_seconds(s, cpu)


@functools.cache
def peak_bytes(cpu: Cpu, working_set: int) -> float:
    """Bytes read a second, when that many are read again and again."""
    lanes = 16
    steps = max(working_set // (cpu.threads * _STREAMS * lanes * 4), 1) | 1  # odd, to spread over cache sets
    x = te.placeholder((cpu.threads, _STREAMS, steps, lanes), "int32", name="x")
    sweeps = max(_LEAST_READ // working_set, 1)
    sweep, k = te.reduce_axis(sweeps, "sweep"), te.reduce_axis(steps, "k")
    out = te.compute((cpu.threads, _STREAMS, lanes), lambda t, i, j: te.sum(x[t, i, k, j], [sweep, k]), "out")
    s = Schedule([x, out])
    s.reorder(out, "t", "sweep", "k", "i", "j")
    s.unroll(out, "i")
    s.vectorize(out, "j")
    return cpu.threads * _STREAMS * steps * lanes * 4 * sweeps / _best_seconds(s, cpu)


def _best_seconds(s: Schedule, cpu: Cpu) -> float:
    s.parallel("out", "t")
    program = CpuCode(lower(s.plan), len(s.plan.kernel.inputs), cpu, cache=True).program({})
    specs = (*program.inputs, *program.outputs)
    buffers = [allocate(spec.shape_with()[0] * np.dtype(spec.dtype).itemsize) for spec in specs]
    for buffer in buffers:
        buffer.fill(0)  # pages that were never written are all one page
    run, times = Executable(program, cpu.threads).bind([x.ctypes.data for x in buffers]), []
    for _ in range(8):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
