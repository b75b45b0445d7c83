"""A schedule's plan to loops.

In: a `Plan`. Out: a `Function` whose buffers are the kernel's inputs and then its outputs. For a
GPU, `gpu/` takes that on to launches.
"""

from tilewright.lower.gpu import GpuFunction, lower_for_gpu
from tilewright.lower.kernel import lower

__all__ = ["GpuFunction", "lower", "lower_for_gpu"]
