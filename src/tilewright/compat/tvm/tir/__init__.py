"""`tvm.tir`: scalar expressions, and schedules of functions made by `te.create_prim_func`."""

from tilewright import ScheduleError
from tilewright import te as native
from tilewright.compat.tvm import intrinsics
from tilewright.compat.tvm.driver import build
from tilewright.compat.tvm.expression import IntImm, IterVar, PrimExpr, Value, Var, const, convert, lifted
from tilewright.compat.tvm.function import PrimFunc
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.intrinsics import *  # noqa: F403
from tilewright.compat.tvm.tir.schedule import Schedule

__all__ = [
    "Cast",
    "FloatImm",
    "IntImm",
    "IterVar",
    "Max",
    "Min",
    "Not",
    "PrimExpr",
    "PrimFunc",
    "Schedule",
    "ScheduleError",
    "Select",
    "SizeVar",
    "Var",
    "build",
    "const",
]
__all__ += intrinsics.__all__


def Cast(dtype: str, value: Value) -> PrimExpr:
    return convert(value).astype(dtype)


def FloatImm(dtype: str, value: float) -> PrimExpr:
    return const(float(value), dtype)


def Not(a: Value) -> PrimExpr:
    return ~convert(a)


Select, SizeVar = intrinsics.if_then_else, Var
Max, Min = lifted(native.maximum), lifted(native.minimum)
__getattr__ = lacking(__name__, "Write the computation with te.compute, and shape its loops with a schedule.")
