"""Steps to a GPU's program: numbered buffers, which intermediates take turns in, and launches."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.assemble.constants import pack_constants, stored_bytes
from tilewright.assemble.steps import Step
from tilewright.codegen.gpu.code import GpuCall, GpuCode, link_calls
from tilewright.errors import UnsupportedError
from tilewright.graph.graph import Graph
from tilewright.graph.memory import plan_buffers
from tilewright.ir.index import known
from tilewright.runtime import TensorSpec
from tilewright.runtime.gpu import GpuProgram
from tilewright.target import Gpu


def link_for_gpu(graph: Graph, steps: Sequence[Step], gpu: Gpu) -> GpuProgram:
    if graph.effects or any(node.symbols for node in graph.nodes):
        raise UnsupportedError("on a GPU, sizes must be known at compile time. Give input_shapes.")
    weights, packed = pack_constants(steps)
    codes = {step: step.kernel.code for step in steps if isinstance(step.kernel.code, GpuCode)}
    given = (*graph.inputs, *(value for _, value in graph.outputs))
    sizes: dict[Hashable, int] = {}
    touched: list[list[Hashable]] = []
    for step, code in codes.items():
        own = {(step, buffer): known(buffer.nbytes) for buffer in code.function.temporaries}
        sizes.update(own.items())
        if step.group.output not in given:
            sizes[step.group.output] = known(stored_bytes(*step.operands[-1]))
        touched.append([*(x if x in packed else x[0] for x in step.operands), *own])
    homes, temporaries = plan_buffers([*touched, [check.failed for check in graph.checks]], sizes)

    numbers: dict[Hashable, int] = {item: number for number, item in enumerate((*given, *packed))}
    numbers |= {item: len(given) + len(packed) + home for item, home in homes.items()}
    calls = [GpuCall(code, [numbers[item] for item in items]) for code, items in zip(codes.values(), touched)]
    return replace(
        link_calls(calls, gpu, {}),
        inputs=tuple(TensorSpec(value.name, value.sizes, value.dtype) for value in graph.inputs),
        outputs=tuple(TensorSpec(name, value.sizes, value.dtype) for name, value in graph.outputs),
        constants=weights,
        constant_spans=tuple((start, known(stored_bytes(*operand))) for operand, start in packed.items()),
        temporaries=tuple(temporaries),
        failures=tuple((numbers[check.failed], check.message) for check in graph.checks),
    )
