"""Which of a kernel's arithmetic takes subnormal numbers as 0.

An x86 core can take a hundred times as long over a product with a subnormal operand or result. So a float32
contraction flushes them, which moves each of its terms by next to nothing. Other arithmetic must keep them.
Switching costs time, so an epilogue stays in the contraction's mode where that is no worse than the flushing
of the sum itself: a bias, a residual or a ReLU does, and an exponential does not.
"""

from tilewright.ir.expr import FLOATS, Const, Load, Op
from tilewright.ir.loops import Block, Subnormals
from tilewright.ir.node import Expr, walk
from tilewright.ir.stage import Kernel, Role, Stage, contraction_operands, loads_in

# These do not magnify a tiny change in an operand, nor make a tiny result of an ordinary one.
_GENTLE = {"neg", "abs", "min", "max", "erf", "tanh", "round", "cast", "lt", "le", "mul", "fma", "div"}
_MOST_SCALE = 2.0**20
_LEAST_GUARD = 2.0**-120  # a smaller constant is there to keep a result from being 0


def in_mode(stage: Stage, kernel: Kernel, block: Block) -> Block:
    """All of a stage's loops, in the mode that it needs."""
    if _is_contraction(stage) or (_is_fast_algorithm(stage) and not _needs_subnormals(stage, kernel)):
        return (Subnormals(True, block),)
    if stage.reduction or _needs_subnormals(stage, kernel):
        return (Subnormals(False, block),)
    return block


def epilogue_in_mode(stage: Stage, kernel: Kernel, block: Block) -> Block:
    return (Subnormals(False, block),) if _needs_subnormals(stage, kernel) else block


def _is_contraction(stage: Stage) -> bool:
    if not (stage.reduction and stage.reduction.terms[0].dtype == "float32"):
        return False
    return _is_fast_algorithm(stage) or contraction_operands(stage) is not None


def _is_fast_algorithm(stage: Stage) -> bool:
    return stage.role not in (None, Role.COPY)


def _needs_subnormals(stage: Stage, kernel: Kernel) -> bool:
    """Whether flushing could change the stage's values by more than it changes a sum."""
    if stage.role and _is_fast_algorithm(stage) and not stage.role.takes_epilogue:
        return False
    given = set(kernel.inputs) - kernel.constants

    def is_apart(expr: Expr) -> bool:
        """Whether it comes from the kernel's inputs, and not by way of a sum."""
        arrays = {read.array for read in loads_in([expr])}
        has_sum = stage.reduction and not expr.free.isdisjoint(stage.reduction.totals)
        return not has_sum and arrays <= set(kernel.inputs) and not given.isdisjoint(arrays)

    def is_gentle(x: Op) -> bool:
        if any(isinstance(a, Const) and 0 < abs(a.value) < _LEAST_GUARD for a in x.args):
            return False
        if x.name in ("add", "sub", "select", "mux"):
            return True
        scales = [abs(a.value) for a in x.args if isinstance(a, Const) and x.name in ("mul", "fma", "div")]
        return (
            x.name in _GENTLE
            and all(1 / _MOST_SCALE <= scale <= _MOST_SCALE for scale in scales)
            and (x.name != "div" or isinstance(x.args[1], Const | Load))
            and not any(is_apart(a) for a in x.args if a.dtype in FLOATS)
        )

    operations = [
        x for x in walk(stage.values) if isinstance(x, Op) and any(a.dtype in FLOATS for a in x.args)
    ]
    is_linked = _is_contraction(stage) or _is_fast_algorithm(stage)
    return not all(map(is_gentle, operations)) if is_linked else any(x.name != "select" for x in operations)
