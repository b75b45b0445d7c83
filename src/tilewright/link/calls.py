"""Schedule and lower each group of a model."""

from collections.abc import Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tilewright.activity import counted
from tilewright.codegen import GpuCode, KernelCode, compile_kernel
from tilewright.graph.graph import Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.partition import Partition
from tilewright.graph.symbolic import with_symbols
from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.index import Size
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Kernel
from tilewright.runtime import available_threads
from tilewright.schedule import Schedule
from tilewright.select.algorithms import DIRECT, algorithms
from tilewright.select.decisions import Decision
from tilewright.spaces import automatic, candidates
from tilewright.target import Device

_MOST_RETRIES = 6  # for a kernel that spills


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """A kernel in each of its forms. Groups that are alike share one."""

    schedule: Schedule
    code: KernelCode

    @staticmethod
    def of(kernel: Kernel, device: Device, choices: Choices) -> "CompiledKernel":
        s = Schedule(kernel)
        automatic(s, device, Chooser(choices))
        return CompiledKernel(s, compile_kernel(s.plan, device, cache=True))

    @property
    def layouts(self) -> list[Layout]:
        """Of the inputs, and then the output."""
        plan = self.schedule.plan
        return [plan.layout(tensor) for tensor in (*plan.kernel.inputs, *plan.kernel.outputs)]


@dataclass(frozen=True, eq=False)
class KernelCall:
    group: FusionGroup
    kernel: CompiledKernel

    @property
    def operands(self) -> list[tuple[Value, Layout]]:
        return list(zip((*self.group.inputs, self.group.output), self.kernel.layouts))

    def in_graph(self, n: Size) -> Size:
        """A size of the kernel, in the graph's symbols."""
        found: Size = with_symbols(n, {own: var for var, own in self.group.sizes.items()})
        return found


def lower_model(
    model: Partition,
    decisions: Mapping[FusionGroup, Decision],
    device: Device,
    kept: dict[Hashable, Future[CompiledKernel]] | None = None,
) -> list[KernelCall]:
    """A group with no decision gets its direct form and the analytic model's favourite schedule.

    Calls for one model and device share their kernels if they are given the same `kept`.
    """
    chosen = [_variant(group, decisions.get(group, Decision()), device) for group in model.groups]
    layouts = dict(model.layouts_for([group for group, _ in chosen]))
    kernels = {} if kept is None else kept
    keys: dict[FusionGroup, Hashable] = {}
    with ThreadPoolExecutor(available_threads()) as compilers:  # a vendor's compiler works without the GIL
        tied_first = sorted(chosen, key=lambda pair: not _tied(pair[0], layouts))
        for group, decision in counted(tied_first, "generating kernels"):
            keys[group] = key = group.signature(layouts), tuple(decision.choices.items())
            if key not in kernels:
                lowered = CompiledKernel.of(group.kernel(layouts), device, decision.choices)
                kernels[key] = compilers.submit(
                    without_spills, lowered, 0 if decision.measured else _MOST_RETRIES
                )
            for value in _tied(group, layouts):
                layouts[value] = kernels[key].result().layouts[group.inputs.index(value)]
    return [KernelCall(group, kernels[keys[group]].result()) for group, _ in chosen]


def _tied(group: FusionGroup, layouts: Mapping[Value, Layout]) -> list[Value]:
    """The weights of its main computation that other kernels read too, as this one packs them."""
    return [x for x in (group.anchor.inputs if group.anchor else ()) if x.data is not None and x in layouts]


def without_spills(first: CompiledKernel, retries: int = _MOST_RETRIES) -> CompiledKernel:
    """An automatic schedule or, if the vendor's compiler spills its registers, the next that it does not."""
    if not isinstance(first.code, GpuCode) or not first.code.spilled_bytes:
        return first
    kernel, gpu, tried = first.schedule.plan.kernel, first.code.gpu, [first]
    # Candidates that differ only in other ways would hold just as much.
    ranked = candidates(kernel, gpu)
    kinds = {_registers_follow(c.choices): c.choices for c in reversed(ranked)}
    for kind in list(dict.fromkeys(_registers_follow(c.choices) for c in ranked))[1 : 1 + retries]:
        tried.append(CompiledKernel.of(kernel, gpu, kinds[kind]))
        if not tried[-1].code.spilled_bytes:
            break
    return min(tried, key=lambda lowered: lowered.code.spilled_bytes)


def _registers_follow(choices: Choices) -> Hashable:
    return tuple(option for name, option in choices.items() if name not in ("parts", "copies", "staged"))


def _variant(group: FusionGroup, decision: Decision, device: Device) -> tuple[FusionGroup, Decision]:
    """What applies depends on the weights' values, so a group may lack what was chosen for its task."""
    if (wanted := decision.choices.get("algorithm", DIRECT)) == DIRECT:
        return group, decision
    found = algorithms(group, True, device).get(str(wanted))
    return (found, decision) if found else (group, Decision())
