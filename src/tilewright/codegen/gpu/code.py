"""A kernel's launches in source, and any number of such kernels as one program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.printer import kernel_name, print_launch
from tilewright.ir.index import Var, resolve
from tilewright.lower import lower_for_gpu
from tilewright.lower.gpu.limits import uses_float64
from tilewright.runtime import TensorSpec, allocate
from tilewright.runtime.gpu import GpuKernel, GpuProgram, Launch
from tilewright.schedule import Plan
from tilewright.target import Gpu


class GpuCode:
    """It is compiled when its program or its registers are first asked for."""

    def __init__(self, plan: Plan, gpu: Gpu, cache: bool = False) -> None:
        self.function, self.gpu = lower_for_gpu(plan, gpu), gpu
        self.texts = [print_launch(launch, DIALECTS[gpu.kind]) for launch in self.function.launches]
        self.forms = ("loops", "source", *toolchain.forms(gpu))
        self._inputs, self._cache = len(plan.kernel.inputs), cache
        self._binaries: list[toolchain.Binary] | None = None

    @property
    def binaries(self) -> list[toolchain.Binary]:
        if self._binaries is None:  # not a cached property, whose lock would let only one kernel compile
            self._binaries = [toolchain.compile_source(text, self.gpu, self._cache) for text in self.texts]
        return self._binaries

    @property
    def spilled_bytes(self) -> int:
        return sum(binary.spilled_bytes for binary in self.binaries)

    def source(self, form: str = "source") -> str:
        if form == "loops":
            return str(self.function)
        return "\n".join(
            text if form == "source" else toolchain.translate(text, self.gpu, form) for text in self.texts
        )

    def program(self, sizes: Mapping[Var, int]) -> GpuProgram:
        """The kernel alone, with its buffers as they lie in memory for inputs and outputs."""
        function = self.function
        specs = [TensorSpec(b.name, (resolve(b.elements, sizes),), b.dtype) for b in function.buffers]
        return replace(
            link_calls([GpuCall(self, range(len(specs) + len(function.temporaries)))], self.gpu, sizes),
            inputs=tuple(specs[: self._inputs]),
            outputs=tuple(specs[self._inputs :]),
            temporaries=tuple(resolve(buffer.nbytes, sizes) for buffer in function.temporaries),
        )


@dataclass(frozen=True)
class GpuCall:
    code: GpuCode
    buffers: Sequence[int]  # the program's, for the kernel's inputs, outputs and temporaries


def link_calls(calls: Sequence[GpuCall], gpu: Gpu, sizes: Mapping[Var, int] | None) -> GpuProgram:
    """The kernels and launches of a program that has no buffers yet. With no `sizes`, they are templates."""
    kernels: dict[GpuKernel, int] = {}
    launches = []
    for call in calls:
        function = call.code.function
        numbers = dict(zip((*function.buffers, *function.temporaries), call.buffers))
        for loops, binary in zip(function.launches, call.code.binaries):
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
    codes = dict.fromkeys(call.code for call in calls)
    return GpuProgram(
        kind=gpu.kind,
        arch=toolchain.image_arch([text for code in codes for text in code.texts], gpu),
        kernels=tuple(kernels),
        launches=tuple(launches),
        inputs=(),
        outputs=(),
        constants=allocate(0),
        constant_spans=(),
        temporaries=(),
        needs_float64=any(uses_float64(x.function.body) for code in codes for x in code.function.launches),
        device=gpu.index,
    )
