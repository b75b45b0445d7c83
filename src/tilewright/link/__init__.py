"""From a partitioned graph and its choices to a program: schedules, code, packed weights and memory.

In: a `Partition`, and a decision for each main computation. Out: a `Program` or a `GpuProgram`.
"""

from collections.abc import Callable, Sequence

from tilewright.graph.graph import Graph
from tilewright.link.calls import CompiledKernel, KernelCall, lower_model, without_spills
from tilewright.link.cpu import link_for_cpu
from tilewright.link.gpu import link_for_gpu
from tilewright.link.memory import MemoryPlan
from tilewright.runtime import Program
from tilewright.runtime.gpu import GpuProgram
from tilewright.select.decisions import Decision
from tilewright.target import Cpu, Device

__all__ = ["CompiledKernel", "Decision", "KernelCall", "link", "lower_model", "without_spills"]


def link(
    graph: Graph,
    steps: Sequence[KernelCall],
    device: Device,
    planned: Callable[[MemoryPlan], object] | None = None,
) -> Program | GpuProgram:
    """`planned` hears where the intermediates are kept."""
    if isinstance(device, Cpu):
        return link_for_cpu(graph, steps, device, planned)
    return link_for_gpu(graph, steps, device, planned)
