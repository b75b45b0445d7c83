"""From a partitioned graph and its choices to a program: schedules, code, packed weights and memory.

In: a `Partition`, and a decision for each main computation. Out: a `Program` or a `GpuProgram`.
"""

from collections.abc import Callable, Sequence

from tilewright.assemble.cpu import link_for_cpu
from tilewright.assemble.decisions import Decision
from tilewright.assemble.gpu import link_for_gpu
from tilewright.assemble.memory_plan import MemoryPlan
from tilewright.assemble.steps import Lowered, Step, lower_model, without_spills
from tilewright.graph.graph import Graph
from tilewright.runtime import Program
from tilewright.runtime.gpu import GpuProgram
from tilewright.target import Cpu, Device

__all__ = ["Decision", "Lowered", "Step", "link", "lower_model", "without_spills"]


def link(
    graph: Graph, steps: Sequence[Step], device: Device, planned: Callable[[MemoryPlan], object] | None = None
) -> Program | GpuProgram:
    """`planned` hears where the intermediates are kept."""
    if isinstance(device, Cpu):
        return link_for_cpu(graph, steps, device, planned)
    return link_for_gpu(graph, steps, device, planned)
