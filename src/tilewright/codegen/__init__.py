"""Code generation: a kernel's loops in, its code out.

A CPU gets LLVM IR with explicit vectors, and from that an object file. A GPU gets source in its dialect,
and from that what its driver loads. The target `c` gets C99.
"""

from tilewright.codegen.code import CpuCode, KernelCode, RunnableCode
from tilewright.codegen.entry import emit_entry
from tilewright.codegen.gpu.code import GpuCode
from tilewright.codegen.objects import compile_object

__all__ = ["CpuCode", "GpuCode", "KernelCode", "RunnableCode", "compile_object", "emit_entry"]
