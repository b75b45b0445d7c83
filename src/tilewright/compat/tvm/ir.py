"""`tvm.ir`, of which scripts need the module and the pass context."""

from tilewright.compat.tvm import function as module
from tilewright.compat.tvm import transform
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking

__all__ = ["IRModule", "module", "transform"]

Array: type = tuple
__getattr__ = lacking(__name__, "Print a module to see its loops, and change them with a schedule.")
