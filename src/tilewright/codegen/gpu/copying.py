"""The kernel with which the host copies bytes from the start of one buffer to any place in another."""

from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.printer import kernel_name, print_launch
from tilewright.ir.expr import op
from tilewright.ir.index import Size, Var, ceil_div
from tilewright.ir.loops import Buffer, For, Function, If, Store, access
from tilewright.lower.gpu import LaunchLoops
from tilewright.runtime.gpu import GpuKernel
from tilewright.target import Gpu

_THREADS = 64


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
        function=Function((source, target), (count, offset), (body,)),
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
