"""The engine of an exported GPU model: C that carries the kernels, and opens the driver when it is asked to.

`engine.c` runs the program, through one vendor's side of `driver.h`. Nothing needs a vendor's header or SDK.
"""

from tilewright.deploy.gpu.tables import gpu_engine

__all__ = ["gpu_engine"]
