"""`tvm.te`: tensor expressions and their schedules."""

from tilewright.compat.tvm import intrinsics, tensor
from tilewright.compat.tvm.expression import Var as size_var
from tilewright.compat.tvm.expression import Var as var
from tilewright.compat.tvm.expression import const
from tilewright.compat.tvm.function import create_prim_func
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.intrinsics import *  # noqa: F403
from tilewright.compat.tvm.intrinsics import reduce_axis
from tilewright.compat.tvm.te.schedule import Schedule, Stage, create_schedule, thread_axis
from tilewright.compat.tvm.tensor import ComputeOp, PlaceholderOp, Tensor, compute, placeholder

__all__ = [
    "ComputeOp",
    "PlaceholderOp",
    "Schedule",
    "Stage",
    "Tensor",
    "compute",
    "const",
    "create_prim_func",
    "create_schedule",
    "placeholder",
    "reduce_axis",
    "size_var",
    "tensor",
    "thread_axis",
    "var",
]
__all__ += intrinsics.__all__

__getattr__ = lacking(
    __name__,
    "Write the computation with te.compute and reducers, or take it from topi.",
    {"decl_tensor_intrin": "Use tw.Schedule.tensorize, which knows the target's instructions by name."},
)
