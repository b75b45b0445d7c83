"""`tvm.driver`: building, and `tvmc`."""

from tilewright.compat.tvm.driver.build_module import build, lower
from tilewright.compat.tvm.gaps import lacking

__all__ = ["build", "lower"]

__getattr__ = lacking(__name__)
