"""Concatenations that need no kernel, because each part's own kernel can write into the whole."""

from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.graph import Graph, Value
from tilewright.ir.index import known
from tilewright.link.calls import KernelCall, stored_bytes
from tilewright.link.memory import ALIGNMENT


def elide_concats(
    graph: Graph, calls: Sequence[KernelCall]
) -> tuple[dict[Value, tuple[Value, int]], list[KernelCall]]:
    """For each such part, the outermost whole and its offset in bytes. Then the calls that must still run."""
    own = {node.output for node in graph.nodes}.difference(graph.results)
    stored = own.intersection(call.group.output for call in calls)
    slices: dict[Value, tuple[Value, int]] = {}
    free = set()
    for call in reversed(calls):
        whole, parts = call.group.output, call.group.nodes[0].inputs
        can_move = stored.issuperset([whole, *parts]) and slices.keys().isdisjoint(parts)
        if can_move and (starts := _starts(call)):
            outermost, base = slices.get(whole, (whole, 0))
            slices |= {part: (outermost, base + start) for part, start in zip(parts, starts)}
            free.add(call)
    return slices, [call for call in calls if call not in free]


def _starts(call: KernelCall) -> list[int]:
    """Where each part starts, if the call only joins parts that would lie one after another as they are."""
    (node, *others), (*parts, (whole, layout)) = call.group.nodes, call.operands
    if others or node.op is not ops.concat or node.symbols or len(parts) != len(node.inputs):
        return []
    axis = node.attrs.get("axis", 0) % len(whole.shape)
    position, (_, block) = next((p, digit) for p, digit in enumerate(layout.digits) if digit[0] == axis)
    if (
        any(n != 1 for n in layout.extents(whole.shape)[:position])
        or block != layout.steps(axis)[-1]
        or any(layout.margins(axis))
        or any(own != layout for _, own in parts)
        or any(known(part.shape[axis]) % block for part, _ in parts[:-1])
    ):
        return []
    starts = [0]
    for operand in parts:
        starts.append(starts[-1] + known(stored_bytes(*operand)))
    fits = starts.pop() == stored_bytes(whole, layout) and not any(start % ALIGNMENT for start in starts)
    return starts if fits else []
