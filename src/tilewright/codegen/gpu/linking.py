"""Any number of compiled kernels as one GPU program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.binary import Binary
from tilewright.codegen.gpu.printer import kernel_name
from tilewright.ir.index import Var, resolve
from tilewright.lower.gpu import GpuFunction
from tilewright.lower.gpu.limits import uses_float64
from tilewright.runtime import allocate
from tilewright.runtime.gpu import GpuKernel, GpuProgram, Launch
from tilewright.target import Gpu


@dataclass(frozen=True)
class GpuCall:
    function: GpuFunction
    texts: Sequence[str]  # of its launches
    binaries: Sequence[Binary]
    buffers: Sequence[int]  # the program's, for the kernel's inputs, outputs and temporaries


def link_calls(calls: Sequence[GpuCall], gpu: Gpu, sizes: Mapping[Var, int] | None) -> GpuProgram:
    """The kernels and launches of a program that has no buffers yet. With no `sizes`, they are templates."""
    kernels: dict[GpuKernel, int] = {}
    launches = []
    for call in calls:
        function = call.function
        numbers = dict(zip((*function.buffers, *function.temporaries), call.buffers))
        for loops, binary in zip(function.launches, call.binaries):
            x, y, z = (1 if sizes is None else resolve(n, sizes) for n in loops.grid)
            kernel = GpuKernel(
                kernel_name(loops),
                binary.image,
                loops.threads,
                loops.shared_bytes,
                loops.warp,
                loops.overlaps,
            )
            buffers = tuple(numbers[buffer] for buffer in loops.function.buffers)
            given = tuple(0 if sizes is None else sizes[var] for var in loops.function.sizes)
            if min(x, y, z) > 0:
                launches.append(Launch(kernels.setdefault(kernel, len(kernels)), (x, y, z), buffers, given))
    functions = dict.fromkeys(call.function for call in calls)
    return GpuProgram(
        kind=gpu.kind,
        arch=toolchain.image_arch([text for call in calls for text in call.texts], gpu),
        kernels=tuple(kernels),
        launches=tuple(launches),
        inputs=(),
        outputs=(),
        constants=allocate(0),
        constant_spans=(),
        temporaries=(),
        needs_float64=any(uses_float64(x.function.body) for function in functions for x in function.launches),
        device=gpu.index,
    )
