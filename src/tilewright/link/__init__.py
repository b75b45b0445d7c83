"""Linking: compiled kernels to a whole program, with packed weights, a memory plan and one entry.

In: a graph, a `KernelCall` for each of its fusion groups, and their packed `Constants`.
Out: a `Program`, a `GpuProgram` or a `StaticProgram`, from `cpu.py`, `gpu.py` or `c.py`.
"""

from tilewright.link.calls import CompiledKernel, Constants, KernelCall, pack_constants
from tilewright.link.memory import MemoryPlan

__all__ = ["CompiledKernel", "Constants", "KernelCall", "MemoryPlan", "pack_constants"]
