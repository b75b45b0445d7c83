"""One record for each kind of device: all that the compiler does differently for it, in the order of use."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

from tilewright.codegen import CpuCode, GpuCode, KernelCode, RunnableCode
from tilewright.codegen.c.kernel import CCode
from tilewright.codegen.wgsl import legalised
from tilewright.graph.graph import Graph
from tilewright.graph.layers import Precision
from tilewright.graph.passes import Partition, cpu_passes, gpu_passes
from tilewright.ir.choose import Choices, Choose
from tilewright.ir.stage import Kernel
from tilewright.link import CompiledKernel, Constants, KernelCall
from tilewright.link.c import link_for_c
from tilewright.link.cpu import link_for_cpu
from tilewright.link.gpu import link_for_gpu
from tilewright.link.memory import Planned
from tilewright.lower import lower, lower_for_gpu
from tilewright.runtime.gpu.webgpu_limits import MOST_BUFFERS
from tilewright.schedule import Plan, Schedule
from tilewright.select.algorithms import Algorithms, cpu_algorithms, gpu_algorithms
from tilewright.spaces import CPU_SPACES, Candidate, Spaces
from tilewright.spaces.gpu import GPU_SPACES
from tilewright.target import Cpu, Device, Gpu, PortableC, WebAssembly
from tilewright.target.gpu import WebGpu

PRECISIONS = ("float32", "float16", "bfloat16", "int16")
D = TypeVar("D", bound=Device)
Loops = TypeVar("Loops")

_MOST_RETRIES = 6  # for a kernel that spills


@dataclass(frozen=True, kw_only=True)
class Backend(Generic[D, Loops]):
    precisions: tuple[str, ...] = ("float32",)
    passes: Callable[[Graph, D, Precision, Choose], Partition]
    keeps_state: bool = False  # whether it can link a graph that changes an input in place
    algorithms: Algorithms  # besides the direct one
    spaces: Spaces[D]
    gemv_variants: bool = False  # whether a matmul with symbolic rows gets a second kernel for one row
    lower: Callable[[Plan, D], Loops]
    has_limits: bool = False  # whether `lower` refuses schedules that need more than the device has
    emit: Callable[[Loops, int, D, bool], KernelCode]  # also given the count of inputs, and whether to cache
    # Where only the native compiler knows what spills: a default schedule, or the next best that does not.
    avoid_spills: Callable[[CompiledKernel], CompiledKernel] | None = None
    link: Callable[[Graph, Sequence[KernelCall], Constants, D, Planned | None], object]

    def compile(self, schedule: Schedule, device: D, cache: bool = True) -> CompiledKernel:
        loops = self.lower(schedule.plan, device)
        return CompiledKernel(schedule, self.emit(loops, len(schedule.plan.kernel.inputs), device, cache))


def _without_spills(first: CompiledKernel) -> CompiledKernel:
    def spilled(compiled: CompiledKernel) -> int:
        return cast(GpuCode, compiled.code).spilled_bytes

    if not spilled(first):
        return first
    kernel, gpu = first.schedule.plan.kernel, cast(GpuCode, first.code).gpu
    backend = backend_of(gpu)
    # Split-K, pipeline stages and staging do not change the registers, so each kind is tried once.
    best: dict[Hashable, Choices] = {}
    for choices, _ in backend.spaces.candidates(kernel, gpu):
        kind = tuple(option for name, option in choices.items() if name not in ("parts", "copies", "staged"))
        best.setdefault(kind, choices)
    tried = [first]
    for choices in list(best.values())[1 : 1 + _MOST_RETRIES]:
        schedule = Schedule(kernel)
        backend.spaces.apply(schedule, gpu, choices)
        tried.append(backend.compile(schedule, gpu))
        if not spilled(tried[-1]):
            break
    return min(tried, key=spilled)


def _webgpu_passes(graph: Graph, gpu: Gpu, precision: Precision, choose: Choose) -> Partition:
    """A kernel's sizes share one uniform, so of its arguments only buffers are scarce."""
    narrowed = replace(gpu, max_arguments=min(gpu.max_arguments, MOST_BUFFERS))
    return gpu_passes(graph, narrowed, precision, choose)


CPU = Backend(
    precisions=PRECISIONS,
    passes=cpu_passes,
    algorithms=cpu_algorithms,
    spaces=CPU_SPACES,
    gemv_variants=True,
    keeps_state=True,
    lower=lambda plan, cpu: lower(plan, flushes=cpu.is_slow_on_subnormals),
    emit=CpuCode,
    link=link_for_cpu,
)
GPU = Backend(
    precisions=("float32", "float16", "bfloat16"),
    passes=gpu_passes,
    algorithms=gpu_algorithms,
    spaces=GPU_SPACES,
    gemv_variants=True,
    keeps_state=True,
    lower=lower_for_gpu,
    has_limits=True,
    emit=GpuCode,
    avoid_spills=_without_spills,
    link=link_for_gpu,
)
C = Backend(
    passes=cpu_passes,
    algorithms=cpu_algorithms,
    spaces=CPU_SPACES,
    lower=lambda plan, cpu: lower(plan),
    emit=lambda loops, inputs, cpu, cache: CCode(loops),
    link=link_for_c,
)
WASM = replace(CPU, keeps_state=False)
WEBGPU = replace(
    GPU,
    precisions=("float32",),
    passes=_webgpu_passes,
    keeps_state=False,
    lower=lambda plan, gpu: legalised(lower_for_gpu(plan, gpu)),
    avoid_spills=None,
)

BACKENDS: dict[type, Backend[Any, Any]] = {
    Cpu: CPU,
    Gpu: GPU,
    PortableC: C,
    WebGpu: WEBGPU,
    WebAssembly: WASM,
}


def backend_of(device: Device) -> Backend[Any, Any]:
    return BACKENDS[type(device)]


def automatic(s: Schedule, device: Device, choose: Choose) -> None:
    """The search space of any kernel on any device."""
    backend_of(device).spaces.choose(s, device, choose)


def candidates(kernel: Kernel, device: Device) -> list[Candidate]:
    """The choices that `automatic` can be given for a kernel, best first."""
    return backend_of(device).spaces.candidates(kernel, device)


def compile_kernel(plan: Plan, device: Device, cache: bool = False) -> RunnableCode:
    """For a device that we can run code on, which is any that `parse_target` gives."""
    backend = backend_of(device)
    loops = backend.lower(plan, device)
    return cast(RunnableCode, backend.emit(loops, len(plan.kernel.inputs), device, cache))
