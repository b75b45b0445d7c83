"""Run a `GpuProgram` on a device. Each driver API has one file, imported when it is first needed."""

from tilewright.runtime.gpu.driver import FaultError, Limits, find_devices
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.runtime.gpu.program import GpuKernel, GpuProgram, Launch

__all__ = ["FaultError", "GpuExecutable", "GpuKernel", "GpuProgram", "Launch", "Limits", "find_devices"]
