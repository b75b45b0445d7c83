"""The spaces for GPUs. Each counts threads, shared memory and registers before it offers a candidate."""

from tilewright.spaces.gpu.contraction import ContractionSpace
from tilewright.spaces.gpu.general import GeneralSpace
from tilewright.spaces.gpu.winograd import WinogradSpace

__all__ = ["ContractionSpace", "GeneralSpace", "WinogradSpace"]
