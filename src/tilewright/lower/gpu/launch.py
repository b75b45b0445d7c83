"""What lowering for a GPU gives."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir.index import Size, Var
from tilewright.ir.loops import Buffer, Function
from tilewright.runtime.gpu.program import Triple


@dataclass(frozen=True, eq=False)
class LaunchLoops:
    """What each thread runs. An access has one index, its offset, and reads 0 where its predicate is false.

    A thread loop no longer repeats: it only names the number of this thread, or of this block.
    """

    stage: str
    function: Function  # its buffers are those in global memory that it touches
    written: frozenset[Buffer]
    constants: frozenset[Buffer]  # that no launch ever writes
    threads: Triple
    grid: tuple[Size, ...]
    shared: Mapping[Buffer, int]  # where each starts in the block's shared memory
    shared_bytes: int
    warp: int  # as in `GpuKernel`
    overlaps: bool

    def __str__(self) -> str:
        return (
            f"launch {self.grid} blocks of {self.threads}, {self.shared_bytes} bytes shared\n{self.function}"
        )


@dataclass(frozen=True, eq=False)
class GpuFunction:
    buffers: tuple[Buffer, ...]  # the kernel's inputs and then its outputs
    temporaries: tuple[Buffer, ...]  # what one launch leaves for another
    sizes: tuple[Var, ...]
    launches: tuple[LaunchLoops, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.launches))
