"""Concatenations that need no kernel, because each part's own kernel can write into the whole."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import ops
from tilewright.graph.graph import Graph, Value
from tilewright.ir.bounds import remainders
from tilewright.ir.expr import FALSE, all_of, op
from tilewright.ir.index import Size, index, known, size, symbols
from tilewright.ir.node import Expr
from tilewright.link.calls import KernelCall, stored_bytes
from tilewright.link.memory import ALIGNMENT


class Slice(NamedTuple):
    """A part lies `offset` bytes into its `whole` in the runs where `holds` is true, as with a batch of 1."""

    whole: Value
    offset: Size
    holds: Expr


def elide_concats(
    graph: Graph, calls: Sequence[KernelCall]
) -> tuple[dict[Value, Slice], dict[KernelCall, Expr]]:
    """Each such part's place. Then for each such concatenation, the condition on which it need not run."""
    own = {node.output for node in graph.nodes}.difference(graph.results)
    stored = own.intersection(call.group.output for call in calls)
    slices: dict[Value, Slice] = {}
    free = {}
    for call in reversed(calls):
        whole, parts = call.group.output, call.group.nodes[0].inputs
        if (
            stored.issuperset([whole, *parts])
            and slices.keys().isdisjoint(parts)
            and (found := _slices(call))
        ):
            slices.update(zip(parts, found))
            free[call] = found[0].holds
    return slices, free


def _slices(call: KernelCall) -> list[Slice]:
    """One for each part, if the call only joins parts that would lie one after another as they are."""
    (node, *others), (*parts, (whole, layout)) = call.group.nodes, call.operands
    if others or node.op is not ops.concat or len(parts) != len(node.inputs):
        return []
    axis = node.attrs.get("axis", 0) % len(whole.shape)
    position, (_, block) = next((p, digit) for p, digit in enumerate(layout.digits) if digit[0] == axis)
    holds = all_of([op("eq", index(n), index(1)) for n in layout.extents(whole.shape)[:position]])
    if (
        holds is FALSE
        or symbols(*(part.shape[axis] for part, _ in parts))  # the first part would not know the whole's size
        or block != layout.steps(axis)[-1]
        or any(layout.margins(axis))
        or any(own != layout for _, own in parts)
        or any(known(part.shape[axis]) % block for part, _ in parts[:-1])
    ):
        return []
    starts = [index(0)]
    for operand in parts:
        starts.append(starts[-1] + stored_bytes(*operand))
    fits = size(starts.pop()) == stored_bytes(whole, layout)
    is_aligned = all(remainders(start, ALIGNMENT) == {0} for start in starts)
    return [Slice(whole, size(start), holds) for start in starts] if fits and is_aligned else []
