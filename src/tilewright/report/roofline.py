"""The most that this machine computes and reads in a second, measured on kernels generated for that."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tilewright import te
from tilewright.backends import compile_kernel
from tilewright.ir.stage import Kernel
from tilewright.runtime import Executable, allocate, available_threads
from tilewright.runtime.model import KernelProfile
from tilewright.schedule import Schedule
from tilewright.target import Cpu, parse_target
from tilewright.target.instructions import INSTRUCTIONS

_STEPS, _REPEATS = 32, 4000  # the K loop's length, so that its operands stay in L1, and how often it runs
_STREAMS = 4  # that one thread reads at once, since a single one leaves the memory idle
_LEAST_READ = 32 << 20  # bytes, in one timed call
_IN_CACHE = 64 << 10  # bytes for each thread
_SMALLEST, _BEYOND_CACHE = 16 << 10, 8  # working sets that are measured: in bytes, and in last-level caches


@dataclass(frozen=True)
class Roofline:
    """This machine's limits, as one model meets them."""

    cpu: Cpu
    peaks: Mapping[str, float]  # operations a second, by the arithmetic
    weight_bytes: int  # of the whole model, all of which pass through the caches between two uses of one

    @staticmethod
    def of(kernels: Sequence[KernelProfile], threads: int) -> "Roofline":
        cpu = parse_target("cpu", min(threads, available_threads()))
        assert isinstance(cpu, Cpu)
        kinds = sorted({k.spec.arithmetic for k in kernels if k.operations})
        peaks = {kind: peak_operations(cpu, kind) for kind in kinds}
        return Roofline(cpu, peaks, sum(k.weight_bytes // k.calls for k in kernels))

    @property
    def weight_rate(self) -> float:
        return self._reading_rate(self.weight_bytes)

    @property
    def cache_rate(self) -> float:
        return self._reading_rate(_IN_CACHE * self.cpu.threads)

    def least_time(self, k: KernelProfile) -> tuple[float, str]:
        """The fewest seconds that a kernel could take, and whether compute or memory sets them."""
        compute = k.operations / self.peaks[k.spec.arithmetic] if k.operations else 0
        other_rate = self._reading_rate(k.other_bytes // k.calls)
        memory = k.weight_bytes / self.weight_rate + k.other_bytes / other_rate
        return max((compute, "compute"), (memory, "memory"))

    def _reading_rate(self, nbytes: int) -> float:
        """Bytes a second. The size is rounded to the nearest power of two, so that few are measured."""
        scaled = nbytes * 7 // 5  # by about the root of 2, so that rounding down gives the nearest
        clamped = min(max(scaled, _SMALLEST), _BEYOND_CACHE * self.cpu.l3)
        return peak_bytes(self.cpu, 1 << (clamped.bit_length() - 1))


@functools.cache
def peak_operations(cpu: Cpu, arithmetic: str) -> float:
    """Multiplications and additions a second, in a dot-product instruction or in a plain type."""
    dot = INSTRUCTIONS.get(arithmetic)
    dtypes, terms = (dot.types[:2], dot.k) if dot else ((arithmetic,) * 2, 1)
    wide = dot.accumulator if dot else arithmetic  # the accumulators' type
    lanes = dot.n if dot else cpu.vector_bytes // np.dtype(wide).itemsize
    rows = cpu.vector_registers // 3
    a = te.placeholder((_STEPS, rows, terms), dtypes[0], name="a")
    b = te.placeholder((_STEPS, 2, lanes, terms), dtypes[1], name="b")
    repeat, k, r = te.reduce_axis(_REPEATS, "repeat"), te.reduce_axis(_STEPS, "k"), te.reduce_axis(terms, "r")
    out = te.compute(
        (cpu.threads, rows, 2, lanes),
        lambda t, i, v, j: te.sum(a[k, i, r].astype(wide) * b[k, v, j, r].astype(wide), over=[repeat, k, r]),
        "out",
    )
    s = Schedule(Kernel((a, b), (out,), small=frozenset({b})))
    s.reorder(out, "t", "repeat", "k", *("ivrj" if dot else "rivj"))
    for loop in "iv":
        s.unroll(out, loop)
    s.vectorize(out, "j")
    if dot:
        s.tensorize(out, "r", arithmetic)
    return 4 * cpu.threads * rows * lanes * terms * _STEPS * _REPEATS / _best_seconds(s, cpu)


@functools.cache
def peak_bytes(cpu: Cpu, working_set: int) -> float:
    """Bytes read a second, when that many are read again and again."""
    lanes = 16
    steps = max(working_set // (cpu.threads * _STREAMS * lanes * 4), 1) | 1  # odd, to spread over cache sets
    x = te.placeholder((cpu.threads, _STREAMS, steps, lanes), "int32", name="x")
    repeats = max(_LEAST_READ // working_set, 1)
    repeat, k = te.reduce_axis(repeats, "repeat"), te.reduce_axis(steps, "k")
    out = te.compute(
        (cpu.threads, _STREAMS, lanes), lambda t, i, j: te.sum(x[t, i, k, j], [repeat, k]), "out"
    )
    s = Schedule([x, out])
    s.reorder(out, "t", "repeat", "k", "i", "j")
    s.unroll(out, "i")
    s.vectorize(out, "j")
    return cpu.threads * _STREAMS * steps * lanes * 4 * repeats / _best_seconds(s, cpu)


def _best_seconds(s: Schedule, cpu: Cpu) -> float:
    s.parallel("out", "t")
    program = compile_kernel(s.plan, cpu, cache=True).program({})
    specs = (*program.inputs, *program.outputs)
    buffers = [allocate(spec.shape_with()[0] * np.dtype(spec.dtype).itemsize) for spec in specs]
    for buffer in buffers:
        buffer.fill(0)  # pages that were never written are all one page
    mean = cast(Executable, program.engine().open()).timer(buffers[:-1], buffers[-1:])
    return min(mean(1) for _ in range(7))  # after the timer's own first run
