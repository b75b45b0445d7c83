"""A schedule's plan to loops.

In: a `Plan`. Out: a `LoopFunction` whose buffers are the kernel's inputs and then its outputs.
`kernel` walks the loop nests, `storage` does bounds inference and makes loads and stores safe, and
`reduction` builds the microkernel and its K loop. For a GPU, `gpu/` takes the loops on to launches.
"""

from tilewright.lower.gpu import GpuFunction, lower_for_gpu
from tilewright.lower.kernel import lower

__all__ = ["GpuFunction", "lower", "lower_for_gpu"]
