"""Steps to a CPU's program: one arena, and one native function that calls each kernel."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tilewright.activity import announce, counted
from tilewright.assemble.constants import pack_constants, plain_bytes, specs_of, stored_bytes
from tilewright.assemble.cpu_host import CpuHost
from tilewright.assemble.entry import Entry
from tilewright.assemble.memory_plan import MemoryPlan
from tilewright.assemble.order import Order, passed_on
from tilewright.assemble.shortcuts import find_shortcuts
from tilewright.assemble.slices import find_slices
from tilewright.assemble.steps import Step
from tilewright.assemble.work import spec_of
from tilewright.codegen import CpuCode, compile_object, emit_entry
from tilewright.codegen.blocks import BLOCK_FUNCTIONS
from tilewright.codegen.observing import OBSERVE_FUNCTION
from tilewright.graph.graph import Graph
from tilewright.ir.index import Size, maximum, size, symbols
from tilewright.ir.loops import Function, access, byte_buffer
from tilewright.runtime import Program
from tilewright.target import Cpu


def link_for_cpu(
    graph: Graph, steps: Sequence[Step], cpu: Cpu, planned: Callable[[MemoryPlan], object] | None = None
) -> Program:
    described = steps
    slices, steps = find_slices(graph, steps)
    shortcuts = find_shortcuts(steps, cpu)
    with ThreadPoolExecutor(1) as packer:  # LLVM and NumPy both work without the GIL
        packing = packer.submit(pack_constants, steps)
        every = (*steps, *shortcuts.values())
        codes = {step: step.kernel.code for step in every if isinstance(step.kernel.code, CpuCode)}
        objects = list(dict(code.object for code in counted(codes.values(), "compiling kernels")).values())
    weights, packed = packing.result()
    announce("linking")
    tensors = [*graph.inputs, *(value for _, value in graph.outputs)]
    given = {*graph.inputs, *(value for value in tensors if not symbols(*value.shape))}
    elsewhere = {*given, *slices}

    nbytes: dict[Hashable, Size] = {s: s.in_graph(code.code.workspace_bytes) for s, code in codes.items()}
    nbytes |= {step: size(maximum(nbytes[step], nbytes.pop(other))) for step, other in shortcuts.items()}
    nbytes |= {
        s.group.output: stored_bytes(*s.operands[-1]) for s in described if s.group.output not in elsewhere
    }
    nbytes |= {value: plain_bytes(value) for value in passed_on(graph)}
    order, constants = Order(steps), byte_buffer("constants")
    wholes: dict[Hashable, Hashable] = {part: whole for part, (whole, _) in slices.items()}
    host = CpuHost(
        tensors,
        nbytes,
        touches := [[wholes.get(item, item) for item in items] for items in order.touches(graph)],
        {operand: access(constants, [at]) for operand, at in packed.items()},
        roomy=cpu.l3 * 7 // 8 if cpu.threads > 1 else 0,
        observed=described,
        shortcuts=shortcuts,
    )
    if planned:
        planned(MemoryPlan(touches, nbytes, host.offsets, host.numbers))
    host.offsets = host.offsets | {
        part: host.offsets[whole] + start for part, (whole, start) in slices.items()
    }
    entry = Entry(order, host)
    function = Function((constants, host.arena, *host.given.values()), (), entry.whole(graph))
    texts = [
        emit_entry(function, host.views),
        OBSERVE_FUNCTION + BLOCK_FUNCTIONS * bool(host.blocks or graph.regions),
    ]
    scratch = [step.in_graph(code.code.scratch_bytes) for step, code in codes.items()]
    return Program(
        cpu.triple,
        cpu.required_features,
        (*objects, *(compile_object(text, cpu) for text in texts)),
        *specs_of(graph),
        constants=weights,
        arena_bytes=host.arena_bytes,
        scratch_bytes=max((n for n in scratch if isinstance(n, int)), default=0),
        failures=tuple(entry.failures),
        threads=cpu.threads,
        blocks=host.blocks,
        kernels=tuple(map(spec_of, described)),
    )
