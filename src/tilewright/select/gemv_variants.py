"""A second kernel for a matmul whose rows are open, for the runs in which there is only one.

Decoding a token reads every weight once, and a tile that was made for many rows cannot keep up with memory.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright import ops
from tilewright.codegen import compile_kernel
from tilewright.errors import ExpressionError
from tilewright.graph.group import FusionGroup
from tilewright.graph.symbolic import with_symbols
from tilewright.ir.choose import Chooser
from tilewright.ir.index import Var, index, symbols
from tilewright.link.calls import CompiledKernel, KernelCall
from tilewright.schedule import Schedule
from tilewright.spaces import automatic, candidates
from tilewright.target import Cpu

_MOST_TRIED = 24  # schedules, in search of one that reads the weights as they are already packed


def find_shortcuts(steps: Sequence[KernelCall], cpu: Cpu) -> dict[KernelCall, KernelCall]:
    kernels: dict[CompiledKernel, CompiledKernel | None] = {}
    found = {}
    for step in steps:
        if ones := _row_symbols(step.group):
            group = replace(step.group, ones=ones)
            if step.kernel not in kernels:
                kernels[step.kernel] = _reading_alike(group, step, cpu)
            if kernel := kernels[step.kernel]:
                found[step] = KernelCall(group, kernel)
    return found


def _row_symbols(group: FusionGroup) -> tuple[Var, ...]:
    """The symbols that leave a matmul with one row if they are all 1."""
    if not group.anchor or len(shape := group.anchor.output.shape) < 2:
        return ()
    node, stage = group.anchor, group.anchor.definition[1].stage
    weights = [x for x in node.inputs if group.is_constant(x)]
    if node.op is not ops.matmul and not (weights and stage and len(stage.reduce_axes) == 1):
        return ()
    rows = shape[:-1] if weights else shape[-2:-1]
    ones = tuple(symbols(*rows))
    is_single = all(n == 1 for n in with_symbols(rows, dict.fromkeys(ones, index(1))))
    # Where the columns follow the rows, as in an encoder, one row is no work at all.
    return ones if is_single and not (shape[-1] == shape[-2] and not weights) else ()


def _reading_alike(group: FusionGroup, step: KernelCall, cpu: Cpu) -> CompiledKernel | None:
    try:
        kernel = group.kernel(dict(step.operands))
    except ExpressionError:  # the model needs more rows, as when it reads the last but one
        return None
    for candidate in candidates(kernel, cpu)[:_MOST_TRIED]:
        automatic(s := Schedule(kernel), cpu, Chooser(candidate.choices))
        if [s.plan.layout(x) for x in (*kernel.inputs, *kernel.outputs)] == step.kernel.layouts:
            return CompiledKernel(s, compile_kernel(s.plan, cpu, cache=True))
    return None
