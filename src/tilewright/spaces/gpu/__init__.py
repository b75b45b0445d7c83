"""The spaces for GPUs. Each counts threads, shared memory and registers before it offers a candidate."""

from tilewright.ir.stage import Role
from tilewright.schedule import Schedule
from tilewright.spaces.gpu.attention import GpuAttentionSpace
from tilewright.spaces.gpu.contraction import GpuContractionSpace, GpuWinogradSpace
from tilewright.spaces.gpu.general import GpuGeneralSpace
from tilewright.spaces.gpu.packed import packed_space
from tilewright.spaces.space import Recomputation, Spaces, apply_best
from tilewright.target import Gpu

__all__ = ["GPU_SPACES"]

_MOST_LOADS = 32  # that inlining one stage may put into its readers
_COPYING = {"cast", "select", "and", "lt", "le"}


def _worth_recomputing(inlined: Recomputation) -> bool:
    """Storing a stage would take a launch, and arithmetic is nearly free."""
    if len(inlined.reads) * len(inlined.stage.loads) > _MOST_LOADS:
        return False
    in_reduction = any(user.reduction for user, _ in inlined.reads)
    return _COPYING.issuperset(inlined.operations) or inlined.repeats <= 4 or not in_reduction


def _schedule_rest(s: Schedule, gpu: Gpu, stage: str) -> None:
    apply_best(GpuContractionSpace.of(s, gpu, stage) or GpuGeneralSpace(s, gpu, stage))


GPU_SPACES = Spaces[Gpu](
    by_role={
        Role.WINOGRAD_OUTPUT: GpuWinogradSpace.match,
        Role.PACKED_PRODUCTS: packed_space,
        Role.ONLINE_SOFTMAX: GpuAttentionSpace.match,
    },
    by_structure=(GpuContractionSpace.match, GpuGeneralSpace),
    worth_recomputing=_worth_recomputing,
    schedule_rest=_schedule_rest,
)
