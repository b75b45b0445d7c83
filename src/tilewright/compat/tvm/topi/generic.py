"""`topi.generic`, and each target's own such as `topi.x86`: every `schedule_*` is the automatic schedule.

Their operators are those of `topi.nn`.
"""

from collections.abc import Sequence
from typing import Any

from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Tensor
from tilewright.compat.tvm.topi import nn


def _automatic(outs: Tensor | Sequence[Tensor], layout: str | None = None) -> Schedule:
    return Schedule([tensor.op for tensor in ([outs] if isinstance(outs, Tensor) else outs)])


def __getattr__(name: str) -> Any:
    if name.startswith("schedule_"):
        return _automatic
    if name.startswith(("conv", "dense", "depthwise", "group_conv", "batch_matmul")) and name in vars(nn):
        return vars(nn)[name]
    return lacking(__name__, "Take the operator from topi.nn: it is the same on every target.")(name)
