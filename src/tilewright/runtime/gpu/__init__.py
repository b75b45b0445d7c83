"""Run a `GpuProgram` on a device.

In: a `GpuProgram`. Out: its engine, or below that a `GpuExecutable`, which can also time it.
Each vendor's API has one file, which is imported when it is first needed.
"""

from tilewright.runtime.gpu.driver import FaultError, Limits, find_devices
from tilewright.runtime.gpu.program import GpuKernel, GpuProgram, Launch, LaunchTemplate

__all__ = ["FaultError", "GpuKernel", "GpuProgram", "Launch", "LaunchTemplate", "Limits", "find_devices"]
