"""A kernel for a GPU in each of its forms, and alone as a program on its buffers as they lie in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.printer import kernel_name, print_launch
from tilewright.codegen.gpu.toolchain import Binary
from tilewright.ir.expr import op
from tilewright.ir.index import Size, Var, ceil_div, resolve
from tilewright.ir.loops import Buffer, For, If, LoopFunction, Store, access
from tilewright.lower.gpu import GpuFunction, LaunchLoops
from tilewright.lower.gpu.launch import uses_float64
from tilewright.runtime import TensorSpec, allocate
from tilewright.runtime.gpu import GpuKernel, GpuProgram, Launch
from tilewright.target import Gpu

_THREADS = 64


# Any number of compiled kernels as one GPU program.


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


class GpuCode:
    """It is compiled when its program or its registers are first asked for."""

    instructions = ()

    def __init__(self, function: GpuFunction, inputs: int, gpu: Gpu, cache: bool = False) -> None:
        self.function, self.gpu = function, gpu
        self.texts = [print_launch(launch, DIALECTS[gpu.kind]) for launch in self.function.launches]
        self.forms = ("loops", "source", *toolchain.forms(gpu))
        self._inputs, self._cache = inputs, cache
        self._binaries: list[toolchain.Binary] | None = None

    @property
    def binaries(self) -> list[toolchain.Binary]:
        if self._binaries is None:  # not a cached property, whose lock would let only one kernel compile
            self._binaries = [toolchain.compile_source(text, self.gpu, self._cache) for text in self.texts]
        return self._binaries

    def build(self) -> list[toolchain.Binary]:
        return self.binaries

    @property
    def spilled_bytes(self) -> int:
        return sum(binary.spilled_bytes for binary in self.binaries)

    def source(self, form: str = "source") -> str:
        if form == "loops":
            return str(self.function)
        return "\n".join(
            text if form == "source" else toolchain.translate(text, self.gpu, form) for text in self.texts
        )

    def call(self, buffers: Sequence[int]) -> GpuCall:
        return GpuCall(self.function, self.texts, self.binaries, buffers)

    def program(self, sizes: Mapping[Var, int]) -> GpuProgram:
        """The kernel alone, with its buffers as they lie in memory for inputs and outputs."""
        function = self.function
        specs = [TensorSpec(b.name, (resolve(b.elements, sizes),), b.dtype) for b in function.buffers]
        return replace(
            link_calls([self.call(range(len(specs) + len(function.temporaries)))], self.gpu, sizes),
            inputs=tuple(specs[: self._inputs]),
            outputs=tuple(specs[self._inputs :]),
            temporaries=tuple(resolve(buffer.nbytes, sizes) for buffer in function.temporaries),
        )


# The kernel with which the host copies bytes from the start of one buffer to any place in another.


def copy_grid(nbytes: Size) -> tuple[Size, Size, Size]:
    return ceil_div(nbytes, _THREADS), 1, 1


def copy_kernel(gpu: Gpu) -> GpuKernel:
    """It takes the source, the target, the count and the offset."""
    count, offset = Var("count"), Var("offset", least=0)
    source, target = (
        Buffer(name, (n,), "uint8", (1,), n) for name, n in (("source", count), ("target", offset + count))
    )
    block, thread = Var("block", copy_grid(count)[0]), Var("thread", _THREADS)
    at = block * _THREADS + thread
    work = If(op("lt", at, count), (Store((access(target, [offset + at]),), (access(source, [at]),)),))
    body = For(block, (For(thread, (work,), "thread", "thread.x"),), "thread", "block.x")
    launch = LaunchLoops(
        stage="copy",
        function=LoopFunction((source, target), (count, offset), (body,)),
        written=frozenset([target]),
        constants=frozenset(),
        threads=(_THREADS, 1, 1),
        grid=copy_grid(count),
        shared={},
        shared_bytes=0,
        warp=0,
        overlaps=False,
    )
    binary = toolchain.compile_source(print_launch(launch, DIALECTS[gpu.kind]), gpu, True)
    return GpuKernel(kernel_name(launch), binary.image, launch.threads, 0)
