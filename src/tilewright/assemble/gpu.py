"""Steps to a GPU's program: numbered buffers, which intermediates take turns in, and launches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from tilewright.assemble.constants import pack_constants, plain_bytes, specs_of, stored_bytes
from tilewright.assemble.entry import Entry
from tilewright.assemble.gpu_host import GpuHost
from tilewright.assemble.memory_plan import MemoryPlan
from tilewright.assemble.order import Order, passed_on
from tilewright.assemble.steps import Step
from tilewright.assemble.work import spec_of, work_of
from tilewright.codegen.gpu.code import GpuCode
from tilewright.codegen.gpu.copying import copy_kernel
from tilewright.codegen.gpu.linking import link_calls
from tilewright.graph.graph import Graph
from tilewright.graph.memory import plan_buffers
from tilewright.ir.index import Size, index, known, symbols, typical
from tilewright.runtime.gpu import GpuProgram, Launch
from tilewright.runtime.gpu.program import GpuStep
from tilewright.target import Gpu


def link_for_gpu(
    graph: Graph, steps: Sequence[Step], gpu: Gpu, planned: Callable[[MemoryPlan], object] | None = None
) -> GpuProgram:
    weights, packed = pack_constants(steps)
    codes = {step: step.kernel.code for step in steps if isinstance(step.kernel.code, GpuCode)}
    given, order = (*graph.inputs, *(value for _, value in graph.outputs)), Order(steps)
    nbytes: dict[Hashable, Size] = {value: plain_bytes(value) for value in (*given, *passed_on(graph))}
    operands: dict[Hashable, list[Hashable]] = {}
    for step, code in codes.items():
        own = {(step, buffer): step.in_graph(buffer.nbytes) for buffer in code.function.temporaries}
        nbytes.update([*own.items(), (step.group.output, stored_bytes(*step.operands[-1]))])
        operands[step] = [*(x if x in packed else x[0] for x in step.operands), *own]
    touches = [operands.get(items[-1], items) for items in order.touches(graph) if items]
    guesses = {item: typical(n) for item, n in nbytes.items() if item not in given}
    homes, temporaries = plan_buffers([*touches, [check.failed for check in graph.checks]], guesses)
    if planned:
        moments = [[*operands.get(items[-1], ()), *items] for items in order.touches(graph) if items]
        planned(MemoryPlan(moments, nbytes, {}, homes))

    numbers: dict[Hashable, int] = {item: number for number, item in enumerate((*given, *packed))}
    numbers |= {item: len(given) + len(packed) + home for item, home in homes.items()}
    calls = [code.call([numbers[item] for item in operands[step]]) for step, code in codes.items()]
    scripted = graph.effects or symbols(*(n for x in given for n in x.shape))
    inputs, outputs = specs_of(graph)
    program = replace(
        link_calls(calls, gpu, None if scripted else {}),
        inputs=inputs,
        outputs=outputs,
        constants=weights,
        constant_spans=tuple((start, known(stored_bytes(*operand))) for operand, start in packed.items()),
        temporaries=tuple(temporaries),
        failures=tuple((numbers[check.failed], check.message) for check in graph.checks),
    )
    # A fixed launch of no blocks is left out.
    counts = (
        sum(bool(scripted) or 0 not in map(known, x.grid) for x in c.function.launches)
        for c in codes.values()
    )
    spans = dict(zip(codes, pairwise(accumulate(counts, initial=0))))
    host = GpuHost(numbers, nbytes, {step: first for step, (first, _) in spans.items()}, graph.checks)
    entry = Entry(order, host)
    script = host.script(entry.whole(graph)) if scripted else None
    described = (
        GpuStep(spec_of(step), tuple(range(*span)), tuple(host.formula(index(n)) for n in work_of(step)))
        for step, span in spans.items()
    )
    program = replace(program, steps=tuple(described))
    if not scripted:
        return program
    copies = [Launch(len(program.kernels), (1, 1, 1), pair, (0, 0)) for pair in reversed(host.copies)]
    fixed = [0] * len(temporaries)
    for item, home in homes.items():
        fixed[home] = max(fixed[home], n if isinstance(n := nbytes[item], int) else 0)
    return replace(
        program,
        kernels=(*program.kernels, copy_kernel(gpu)) if copies else program.kernels,
        launches=(*program.launches, *copies),
        temporaries=tuple(fixed),
        script=script,
        refusals=tuple(entry.failures),
    )
