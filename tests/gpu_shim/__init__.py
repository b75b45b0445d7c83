"""Run GPU kernels with no GPU, and fail on what a GPU would let pass by luck.

In: the very text printed for CUDA, HIP or Metal. It is compiled as C++ for this CPU and run with one fiber
for each thread. Out: results, or a `KernelError` with the line at fault. Shared memory starts poisoned, and
every load and store is checked for bounds, alignment and races. OpenCL gets the like from Oclgrind.
"""

from gpu_shim.compiler import KernelError, check_metal
from gpu_shim.kernels import Kernel, load
from gpu_shim.opencl import oclgrind
from gpu_shim.programs import global_loads, run

__all__ = ["Kernel", "KernelError", "check_metal", "global_loads", "load", "oclgrind", "run"]
