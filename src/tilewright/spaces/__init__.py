"""Search spaces: the schedules worth trying for a kernel.

In: a Kernel and a device. Out: candidates ranked by an analytic cost, or the schedule for one of them.
Every candidate is valid by construction, and the first is what an untuned model gets.

A kernel's space follows from the roles of its stages, if an algorithm labelled them, and else from its
structure. This package has the spaces for CPUs, and `gpu` has those for GPUs.
"""

from tilewright.ir.expr import TRUE
from tilewright.ir.stage import Role, is_inside
from tilewright.schedule import Schedule
from tilewright.spaces.attention import AttentionSpace, copy_operands
from tilewright.spaces.bands import DepthwiseFusionSpace, ProjectionFusionSpace
from tilewright.spaces.causal import CausalAttentionSpace
from tilewright.spaces.contraction import ContractionSpace
from tilewright.spaces.general import GeneralSpace
from tilewright.spaces.packed import PackedSpace
from tilewright.spaces.paired import PairedSpace
from tilewright.spaces.space import Candidate, Recomputation, Refinements, Spaces, apply_best, pick, refined
from tilewright.spaces.winograd import WinogradSpace
from tilewright.target import Cpu

__all__ = ["CPU_SPACES", "Candidate", "Refinements", "Spaces", "pick", "refined"]

_CHEAP = {"add", "sub", "mul", "neg", "min", "max", "cast"}
_BOUNDS_TESTS = {"lt", "le", "and", "select"}
_MOST_REPEATED = 2  # cheap operations that are worth doing again to save a store and a load


def _worth_recomputing(inlined: Recomputation) -> bool:
    if any(user.reduction and is_inside(read) is not TRUE for user, read in inlined.reads):
        return False  # padding costs nothing in a load, but needs a branch round a formula
    arithmetic = [name for name in inlined.operations if name not in _BOUNDS_TESTS]
    cheap = len(arithmetic) <= _MOST_REPEATED and _CHEAP.issuperset(arithmetic)
    return inlined.repeats <= (4 if cheap else 1)


def _schedule_rest(s: Schedule, cpu: Cpu, stage: str) -> None:
    if contraction := ContractionSpace.of(s, cpu, stage):
        apply_best(contraction)
    else:
        GeneralSpace(s, cpu).schedule_alone(stage)


CPU_SPACES = Spaces[Cpu](
    by_role={
        Role.WINOGRAD_OUTPUT: WinogradSpace.match,
        Role.PAIRED_PRODUCTS: PairedSpace.match,
        Role.PACKED_PRODUCTS: PackedSpace.match,
        Role.ATTENDED: CausalAttentionSpace.match,
    },
    by_structure=(
        AttentionSpace.match,
        ProjectionFusionSpace.match,
        DepthwiseFusionSpace.match,
        ContractionSpace.match,
        GeneralSpace,
    ),
    worth_recomputing=_worth_recomputing,
    schedule_rest=_schedule_rest,
    before_inlining=copy_operands,
)
