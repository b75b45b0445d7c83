"""What a device is: a CPU's vectors, caches and instruction sets, or a GPU's limits and rates.

In: a target string such as "cpu", "llvm -mcpu=znver4" or "cuda", a tag, or the same as JSON or a dict.
Out: a `Cpu` or a `Gpu`, which is plain data. Every name in it is one that its compiler accepts.
"""

from tilewright.target.cpu import Cpu, PortableC, WebAssembly
from tilewright.target.gpu import Gpu
from tilewright.target.parse import Device, Target, parse_target

__all__ = ["Cpu", "Device", "Gpu", "PortableC", "Target", "WebAssembly", "parse_target"]
