"""A kernel for a GPU in each of its forms, and any number of kernels as the code of one program."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.printer import kernel_name, print_launch
from tilewright.codegen.wgsl import print_wgsl
from tilewright.ir.expr import op
from tilewright.ir.index import Size, Var, ceil_div, resolve
from tilewright.ir.loops import (
    Access,
    Buffer,
    For,
    If,
    LoopFunction,
    Store,
    access,
    buffer_of,
    flat_buffer,
    map_expressions,
)
from tilewright.ir.node import Expr, rewriter
from tilewright.lower.gpu import GpuFunction, LaunchLoops
from tilewright.lower.gpu.launch import uses_float64
from tilewright.runtime import TensorSpec, allocate
from tilewright.runtime.gpu import GpuKernel, GpuProgram, LaunchTemplate
from tilewright.target import Gpu

_COPY_THREADS = 64
_PRINTERS: dict[str, Callable[[LaunchLoops], str]] = {
    **{kind: partial(print_launch, dialect=dialect) for kind, dialect in DIALECTS.items()},
    "webgpu": print_wgsl,
}


class GpuCode:
    """It is compiled when its program or its registers are first asked for."""

    instructions = ()

    def __init__(self, function: GpuFunction, inputs: int, gpu: Gpu, cache: bool = False) -> None:
        self.function, self.gpu = function, gpu
        self.texts = [_PRINTERS[gpu.kind](launch) for launch in self.function.launches]
        self.forms = ("loops", "source", *toolchain.forms(gpu))
        self._inputs, self._cache = inputs, cache
        self._binaries: list[toolchain.Binary] | None = None

    def build(self) -> list[toolchain.Binary]:
        if self._binaries is None:  # not a cached property, whose lock would let only one kernel compile
            self._binaries = [toolchain.compile_source(text, self.gpu, self._cache) for text in self.texts]
        return self._binaries

    @property
    def spilled_bytes(self) -> int:
        return sum(binary.spilled_bytes for binary in self.build())

    def shifted(self, operands: Iterable[int]) -> tuple["GpuCode", dict[int, Var]]:
        """The kernel for operands that lie further on in their buffers, and the size that says how far.

        It counts elements, and must keep them aligned. OpenCL cannot pass an address inside a buffer.
        """
        offsets = {k: Var(f"start{k}", least=0) for k in operands}
        by_buffer = {self.function.buffers[k]: var for k, var in offsets.items()}
        launches = tuple(_shifted(launch, by_buffer) for launch in self.function.launches)
        return GpuCode(
            replace(self.function, launches=launches), self._inputs, self.gpu, self._cache
        ), offsets

    def source(self, form: str = "source") -> str:
        if form == "loops":
            return str(self.function)
        if form == "source":
            return "\n".join(self.texts)
        return "\n".join(toolchain.translate(text, self.gpu, form) for text in self.texts)

    def program(self, sizes: Mapping[Var, int]) -> GpuProgram:
        """The kernel alone, with its buffers as they lie in memory for inputs and outputs."""
        function = self.function
        specs = [TensorSpec(b.name, (resolve(b.elements, sizes),), b.dtype) for b in function.buffers]
        return replace(
            link_kernels([(self, range(len(specs) + len(function.temporaries)))], self.gpu),
            script=[
                ["launch", k, *(resolve(n, sizes) for n in (*loops.grid, *loops.function.sizes))]
                for k, loops in enumerate(function.launches)
            ],
            inputs=tuple(specs[: self._inputs]),
            outputs=tuple(specs[self._inputs :]),
            temporaries=tuple(resolve(buffer.nbytes, sizes) for buffer in function.temporaries),
        )


def _shifted(launch: LaunchLoops, offsets: Mapping[Buffer, Var]) -> LaunchLoops:
    def moved(x: Expr) -> Expr:
        if isinstance(x, Access) and buffer_of(x) in offsets:
            return x.rebuild((x.predicate, x.indices[0] + offsets[buffer_of(x)]))
        return x

    function = launch.function
    sizes = (*function.sizes, *(offsets[buffer] for buffer in function.buffers if buffer in offsets))
    body = map_expressions(function.body, rewriter(moved))
    return replace(launch, function=replace(function, sizes=sizes, body=body))


def link_kernels(calls: Sequence[tuple[GpuCode, Sequence[int]]], gpu: Gpu) -> GpuProgram:
    """A program with a template for each launch of each call, but no buffers and no script yet.

    A call is a kernel, and the numbers of the program's buffers for its inputs, outputs and temporaries.
    """
    kernels: dict[GpuKernel, int] = {}
    templates = []
    for code, buffers in calls:
        numbers = dict(zip((*code.function.buffers, *code.function.temporaries), buffers))
        for loops, binary in zip(code.function.launches, code.build()):
            kernel = kernels.setdefault(_kernel_of(loops, binary), len(kernels))
            operands = tuple(numbers[buffer] for buffer in loops.function.buffers)
            templates.append(LaunchTemplate(kernel, operands, len(loops.function.sizes)))
    codes = dict.fromkeys(code for code, _ in calls)
    return GpuProgram(
        kind=gpu.kind,
        arch=toolchain.image_arch([text for code in codes for text in code.texts], gpu),
        kernels=tuple(kernels),
        templates=tuple(templates),
        script=[],
        inputs=(),
        outputs=(),
        constants=allocate(0),
        constant_spans=(),
        temporaries=(),
        needs_float64=any(uses_float64(x.function.body) for code in codes for x in code.function.launches),
        device=gpu.index,
    )


def _kernel_of(loops: LaunchLoops, binary: toolchain.Binary) -> GpuKernel:
    name = kernel_name(loops)
    return GpuKernel(name, binary.image, loops.threads, loops.shared_bytes, loops.warp, loops.overlaps)


# The kernel with which the host copies bytes from the start of one buffer to any place in another.


def copy_grid(nbytes: Size) -> tuple[Size, Size, Size]:
    return ceil_div(nbytes, _COPY_THREADS), 1, 1


def copy_kernel(gpu: Gpu) -> GpuKernel:
    """It takes the source, the target, the count and the offset."""
    count, offset = Var("count"), Var("offset", least=0)
    source, target = flat_buffer("source", "uint8", count), flat_buffer("target", "uint8", offset + count)
    block, thread = Var("block", copy_grid(count)[0]), Var("thread", _COPY_THREADS)
    at = block * _COPY_THREADS + thread
    work = If(op("lt", at, count), (Store((access(target, [offset + at]),), (access(source, [at]),)),))
    body = For(block, (For(thread, (work,), "thread", "thread.x"),), "thread", "block.x")
    launch = LaunchLoops(
        stage="copy",
        function=LoopFunction((source, target), (count, offset), (body,)),
        written=frozenset([target]),
        constants=frozenset(),
        threads=(_COPY_THREADS, 1, 1),
        grid=copy_grid(count),
        shared={},
        shared_bytes=0,
        warp=0,
        overlaps=False,
    )
    return _kernel_of(launch, toolchain.compile_source(_PRINTERS[gpu.kind](launch), gpu, True))
