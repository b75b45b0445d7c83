"""A plan to a GPU's launches: the ordinary lowering, and then the passes that `passes.py` lists.

In: a `Plan` and a `Gpu`. Out: for each stage at the root, the loops that one thread runs, with their
barriers, their place in shared memory and their launch sizes, all within the device's limits.
"""

from tilewright.lower.gpu.launch import GpuFunction, LaunchLoops
from tilewright.lower.gpu.passes import lower_for_gpu

__all__ = ["GpuFunction", "LaunchLoops", "lower_for_gpu"]
