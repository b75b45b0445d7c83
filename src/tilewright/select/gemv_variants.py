"""A second kernel for a matmul with a symbolic number of rows, for the runs in which there is only one.

Decoding a token reads every weight once, and a microkernel made for many rows cannot keep up with memory.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilewright import ops
from tilewright.errors import ExpressionError
from tilewright.graph.graph import Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.symbolic import with_symbols
from tilewright.ir.index import Var, index, symbols
from tilewright.ir.layout import Layout
from tilewright.ops.attention import causal_attention
from tilewright.ops.online_softmax import tiled_scores
from tilewright.schedule import Schedule
from tilewright.spaces import Spaces
from tilewright.target import Device

_MOST_TRIED = 24  # schedules


def with_one_row(group: FusionGroup) -> FusionGroup | None:
    """A matmul's or an attention's group, with the symbols that count its rows taken to be 1."""
    node = group.anchor
    if not node or len(node.output.shape) < 2:
        return None
    shape, stage = node.output.shape, node.definition[1].stage
    if node.op is causal_attention:
        return replace(group, ones=(shape[1],)) if isinstance(shape[1], Var) else None
    weights = [x for x in node.inputs if group.is_constant(x)]
    if node.op not in (ops.matmul, tiled_scores) and not (weights and stage and len(stage.reduce_axes) == 1):
        return None
    rows = shape[:-1] if weights else shape[-2:-1]
    ones = tuple(symbols(*rows))
    is_single = all(n == 1 for n in with_symbols(rows, dict.fromkeys(ones, index(1))))
    # Where the columns follow the rows, as in an encoder, one row is no work at all.
    is_square = shape[-1] == shape[-2] and not weights
    return replace(group, ones=ones) if ones and is_single and not is_square else None


def gemv_schedule(
    group: FusionGroup, layouts: Mapping[Value, Layout], spaces: Spaces[Any], device: Device
) -> Schedule | None:
    """The best that takes its operands in these `layouts`, so that the weights are stored only once."""
    try:
        kernel = group.kernel(layouts)
    except ExpressionError:  # the model needs more rows, as when it reads the last but one
        return None
    for candidate in spaces.candidates(kernel, device)[:_MOST_TRIED]:
        schedule = Schedule(kernel)
        spaces.apply(schedule, device, candidate.choices)
        if schedule.plan.operand_layouts == [layouts[x] for x in (*group.inputs, group.output)]:
            return schedule
    return None
