"""What lowering for a GPU gives, and the checks that a device can run it, which say by how much it cannot."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import UnsupportedError
from tilewright.ir import loops
from tilewright.ir.index import Size, Var, known
from tilewright.ir.loops import Allocate, Block, Buffer, CooperativeStage, LoopFunction
from tilewright.ir.node import walk
from tilewright.lower.gpu.shared import total_bytes
from tilewright.runtime.gpu.program import Triple
from tilewright.schedule.plan import refuse
from tilewright.target.gpu import Gpu

# Far more than any device has registers for. Some drivers put a whole block's on one stack.
_MOST_LOCAL_BYTES, _MOST_BLOCK_LOCAL_BYTES = 32 << 10, 2 << 20


@dataclass(frozen=True, eq=False)
class LaunchLoops:
    """What each thread runs. An access has one index, its offset, and reads 0 where its predicate is false.

    A thread loop no longer repeats: it only names the number of this thread, or of this block.
    """

    stage: str
    function: LoopFunction  # its buffers are those in global memory that it touches
    written: frozenset[Buffer]
    constants: frozenset[Buffer]  # that no launch ever writes
    threads: Triple
    grid: tuple[Size, ...]
    shared: Mapping[Buffer, int]  # where each starts in the block's shared memory
    shared_bytes: int
    warp: int  # as in `GpuKernel`
    overlaps: bool

    def __str__(self) -> str:
        heading = f"launch {self.grid} blocks of {self.threads}, {self.shared_bytes} bytes shared"
        return f"{heading}\n{self.function}"


@dataclass(frozen=True, eq=False)
class GpuFunction:
    buffers: tuple[Buffer, ...]  # the kernel's inputs and then its outputs
    temporaries: tuple[Buffer, ...]  # what one launch leaves for another
    sizes: tuple[Var, ...]
    launches: tuple[LaunchLoops, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.launches))


def check_stage(root: CooperativeStage, gpu: Gpu) -> None:
    for statement in loops.statements(root.body):
        if isinstance(statement, Allocate) and not isinstance((buffer := statement.buffer).nbytes, int):
            refuse(f"the {buffer.scope} buffer {buffer.name!r} has a symbolic size. Place it further in.")
    if not gpu.float64 and uses_float64(root.body):
        raise UnsupportedError(
            f"{root.stage!r} computes in float64, which {gpu.device} lacks. Use float32, or the target 'cpu'."
        )


def check_grid(grid: Sequence[Size], threads: Sequence[int], gpu: Gpu) -> None:
    if math.prod(threads) > gpu.max_threads or any(n > most for n, most in zip(threads, gpu.max_block)):
        refuse(
            f"a block has {_shown(threads)} = {math.prod(threads)} threads, and the limit is "
            f"{gpu.max_threads} in all and {_shown(gpu.max_block)} by axis. Bind fewer steps to threads."
        )
    most = gpu.most_blocks(threads)
    if any(isinstance(n, int) and n > limit for n, limit in zip(grid, most)):
        refuse(f"the grid has {_shown(grid)} blocks, and the limit is {_shown(most)}. Give each block more.")


def check_memory(launch: LaunchLoops, gpu: Gpu) -> None:
    body, arguments = launch.function.body, len(launch.function.buffers) + len(launch.function.sizes)
    if launch.shared_bytes > gpu.shared_bytes:
        refuse(
            f"it needs {launch.shared_bytes:,} bytes of shared memory, and the limit is "
            f"{gpu.shared_bytes:,}. The buffers are {_listed(launch.shared)}. "
            "Use smaller tiles, or place them further in."
        )
    local = dict.fromkeys(x.buffer for x in loops.statements(body) if isinstance(x, Allocate))
    most = min(_MOST_LOCAL_BYTES, _MOST_BLOCK_LOCAL_BYTES // math.prod(launch.threads))
    if (nbytes := sum(known(buffer.nbytes) for buffer in local)) > most:
        refuse(
            f"each thread needs {nbytes:,} bytes of its own, and the limit is {most:,}. "
            f"The buffers are {_listed(local)}. Use smaller tiles, or place them further in."
        )
    if arguments > gpu.max_arguments:
        refuse(
            f"it takes {arguments} buffers and sizes, and the limit is {gpu.max_arguments}. "
            "Compute it in several kernels."
        )


def uses_float64(body: Block) -> bool:
    return any(expr.dtype == "float64" for expr in walk(loops.expressions(body)))


def _shown(sizes: Iterable[Size]) -> str:
    return " x ".join(map(str, sizes))


def _listed(buffers: Iterable[Buffer]) -> str:
    return ", ".join(
        f"{b.name!r} ({total_bytes(b) if b.scope == 'shared' else known(b.nbytes):,})" for b in buffers
    )
