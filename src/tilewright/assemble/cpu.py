"""Steps to a CPU's program: one arena, and one native function that calls each kernel."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tilewright.assemble.constants import pack_constants, stored_bytes
from tilewright.assemble.steps import Step
from tilewright.codegen import CpuCode, compile_object, emit_entry
from tilewright.graph.graph import Graph, Value
from tilewright.graph.memory import plan_arena
from tilewright.ir.expr import cast
from tilewright.ir.index import known
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Access, Call, Fail, Function, If, Statement, access, byte_buffer
from tilewright.runtime import Program, TensorSpec
from tilewright.target import Cpu


def link_for_cpu(graph: Graph, steps: Sequence[Step], cpu: Cpu) -> Program:
    with ThreadPoolExecutor(1) as packer:  # LLVM and NumPy both work without the GIL
        packing = packer.submit(pack_constants, steps)
        codes = {step: step.kernel.code for step in steps if isinstance(step.kernel.code, CpuCode)}
        objects = dict(code.object for code in codes.values())
    weights, packed = packing.result()
    constants, arena = byte_buffer("constants"), byte_buffer("arena")
    given = {value: byte_buffer(value.name) for value in (*graph.inputs, *(v for _, v in graph.outputs))}

    sizes: dict[Hashable, int] = {step: known(code.code.workspace_bytes) for step, code in codes.items()}
    sizes |= {s.group.output: stored_bytes(*s.operands[-1]) for s in steps if s.group.output not in given}
    touched = [[*s.group.inputs, s.group.output, s] for s in steps]
    offsets, arena_bytes = plan_arena(touched, sizes, roomy=cpu.l3 * 7 // 8 if cpu.threads > 1 else 0)

    def place(value: Value, layout: Layout) -> Access:
        if value in given:
            return access(given[value], [0])
        return (
            access(arena, [offsets[value]])
            if value in offsets
            else access(constants, [packed[value, layout]])
        )

    body: list[Statement] = []
    statuses = {check.failed: status for status, check in enumerate(graph.checks, 1)}
    for step in steps:
        arguments = [place(*operand) for operand in step.operands]
        body.append(Call(codes[step].object[0], (*arguments, access(arena, [offsets[step]]))))
        if status := statuses.get(step.group.output):
            body.append(If(cast(arguments[-1], "bool"), (Fail(status),)))
    entry = emit_entry(Function((constants, arena, *given.values()), (), tuple(body)))
    return Program(
        triple=cpu.triple,
        features=cpu.required_features,
        objects=(*objects.values(), compile_object(entry, cpu)),
        inputs=tuple(TensorSpec(value.name, value.sizes, value.dtype) for value in graph.inputs),
        outputs=tuple(TensorSpec(name, value.sizes, value.dtype) for name, value in graph.outputs),
        constants=weights,
        arena_bytes=arena_bytes,
        scratch_bytes=max((known(code.code.scratch_bytes) for code in codes.values()), default=0),
        failures=tuple(check.message for check in graph.checks),
        threads=cpu.threads,
    )
