"""`topi.generic`, and each target's own such as `topi.x86`: every `schedule_*` is the automatic schedule."""

from collections.abc import Callable, Sequence

from tilewright.compat.tvm.gaps import absent
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Tensor


def _automatic(outs: Tensor | Sequence[Tensor], layout: str | None = None) -> Schedule:
    return Schedule([tensor.op for tensor in ([outs] if isinstance(outs, Tensor) else outs)])


def __getattr__(name: str) -> Callable[..., Schedule]:
    if not name.startswith("schedule_"):
        absent("a target's own topi", name, "Take the operator from topi.nn: it is the same on every target.")
    return _automatic
