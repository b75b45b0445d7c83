"""A schedule's plan to native code.

In: a `Plan` and a device. Out: for a CPU, LLVM IR with explicit vectors and from that an object file; for
a GPU, source in its dialect and what its driver loads.
"""

from typing import TypeAlias

from tilewright.codegen.code import CpuCode
from tilewright.codegen.entry import emit_entry
from tilewright.codegen.gpu.code import GpuCode
from tilewright.codegen.objects import compile_object
from tilewright.schedule import Plan
from tilewright.target import Cpu, Device

__all__ = ["CpuCode", "GpuCode", "KernelCode", "compile_kernel", "compile_object", "emit_entry"]

KernelCode: TypeAlias = CpuCode | GpuCode


def compile_kernel(plan: Plan, device: Device, cache: bool = False) -> KernelCode:
    """Its `source` takes one of its `forms`."""
    return CpuCode(plan, device, cache) if isinstance(device, Cpu) else GpuCode(plan, device, cache)
