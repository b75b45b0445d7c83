"""A GPU's launches as WGSL, the language of WebGPU.

In: a `LaunchLoops`. Out: a shader whose entry is `main`, as `runtime/gpu/webgpu.py` describes it.
`legalise.py` rewrites what WGSL cannot say, and the printer holds each missing type in 32-bit words.
"""

from tilewright.codegen.wgsl.legalise import legalised
from tilewright.codegen.wgsl.printer import print_wgsl

__all__ = ["legalised", "print_wgsl"]
