"""Gather nodes into kernels.

An anchor (a convolution, matmul or pool) takes the elementwise nodes after it as its epilogue. Then,
from the outputs back, every other node joins its readers if that saves a trip through memory. Any
grouping gives the right answer, so these rules are only about profit.
"""

import math
from dataclasses import dataclass, field
from enum import Enum

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.traits import Traits, traits_of
from tilewright.ir.index import product, typical
from tilewright.ops.matrices import widening_matmul
from tilewright.ops.quantisation import dequantise

_MOST_NODES = 24  # in a group: bounds the depth of an expression and the time to compile it
_MOST_COPIES = 4  # of a node that only moves data


# Why a kernel's result is stored, and is not computed inside the kernels that read it.


class FusionRefusal(Enum):
    RESULT = "It is an output, or the host reads it between kernels."
    MAIN_READER = "A convolution, matmul, pool or reduction reads it, and those take stored inputs."
    TAKEN = "Its reader has joined another kernel, which finishes later."
    UNALIGNED = "Its reader does not go element by element: it may be a norm, a join or a transpose."
    SHARED = "Several kernels read it, and each would compute it again."
    REDUCTION = "It or its reader has a reduction, and they do not work on the same rows."
    BROADCAST = "Its reader is larger, and would compute each element many times."
    PROCEDURE = "It or its reader sorts, scans or scatters, which takes a kernel of its own."
    LAYOUT = "It is a copy that changes the layout."
    BYTES = "It is stored as bytes, which its readers dequantise."
    NODES = "The kernel would have too many operators."
    INPUTS = "The kernel would have more inputs than the device allows."


@dataclass(eq=False)
class _Draft:
    nodes: list[Node]
    refusal: FusionRefusal  # why it ends where it does
    anchor: Node | None = None
    prologue: set[Node] = field(default_factory=set)  # the anchor, and the nodes that feed it


def fuse(
    graph: Graph, most_inputs: float = math.inf, refusals: dict[Value, FusionRefusal] | None = None
) -> list[FusionGroup]:
    """The groups, in an order that runs. `refusals` is told why each one's result is stored."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    traits = {node: traits_of(node) for node in graph.nodes}
    readers, results = graph.readers(), set(graph.results)
    homes: dict[Node, list[_Draft]] = {}

    # Later anchors go first, so that a residual sum joins the branch that finishes last.
    for anchor in reversed(graph.nodes):
        if traits[anchor].anchors:
            nodes, best, refusal = [anchor], 1, FusionRefusal.NODES
            while len(nodes) < _MOST_NODES:
                made = {node.output for node in nodes}
                outside = [r for value in made for r in readers.get(value, []) if r not in nodes]
                if all(set(nodes).issuperset(readers[n.output]) for n in nodes[:-1]):
                    best = len(nodes)
                after = min(outside, key=position.__getitem__, default=None)
                if after is None or nodes[-1].output in results:
                    refusal = FusionRefusal.RESULT
                elif after in homes:
                    refusal = FusionRefusal.MAIN_READER if traits[after].anchors else FusionRefusal.TAKEN
                elif not made.intersection(after.inputs) <= traits[after].aligned:
                    refusal = FusionRefusal.UNALIGNED
                elif _inputs([*nodes, after]) > most_inputs:
                    refusal = FusionRefusal.INPUTS
                else:
                    nodes.append(after)
                    continue
                break
            last = nodes[best - 1]
            if best < len(nodes) and refusal is not FusionRefusal.NODES:
                refusal = FusionRefusal.SHARED  # its readers never came together again
            # Bytes are cheaper to store, where another kernel's epilogue can dequantise them.
            if (
                last.op is dequantise
                and last.inputs[0].dtype != "int32"
                and last.output not in results
                and all(r in homes and not traits[r].anchors for r in readers[last.output])
            ):
                best, refusal = best - 1, FusionRefusal.BYTES
            draft = _Draft(nodes[:best], refusal, anchor, {anchor})
            homes |= {node: [draft] for node in draft.nodes}

    for node in reversed(graph.nodes):
        if node in homes:
            continue
        users = [(reader, draft) for reader in readers.get(node.output, []) for draft in homes[reader]]
        if (
            refused := FusionRefusal.RESULT
            if node.output in results
            else _refusal(node, users, traits, most_inputs)
        ):
            homes[node] = [_Draft([node], refused)]
            continue
        homes[node] = list(dict.fromkeys(draft for _, draft in users))
        for draft in homes[node]:
            draft.nodes.append(node)
        for reader, draft in users:
            if reader in draft.prologue:
                draft.prologue.add(node)

    drafts = dict.fromkeys(draft for found in homes.values() for draft in found)
    groups = [FusionGroup(tuple(sorted(d.nodes, key=position.__getitem__)), d.anchor) for d in drafts]
    if refusals is not None:
        refusals.update((group.output, draft.refusal) for group, draft in zip(groups, drafts))
    return sorted(groups, key=lambda group: position[group.nodes[-1]])


def _refusal(
    node: Node, users: list[tuple[Node, _Draft]], traits: dict[Node, Traits], most_inputs: float
) -> FusionRefusal | None:
    """Why the node does not join its readers, or None if it does."""
    drafts = {draft for _, draft in users}
    if node.op is ops.identity:
        return FusionRefusal.LAYOUT
    if any(len(draft.nodes) >= _MOST_NODES for draft in drafts):
        return FusionRefusal.NODES
    if any(_inputs([node, *draft.nodes]) > most_inputs for draft in drafts):
        return FusionRefusal.INPUTS
    if traits[node].opaque or any(traits[reader].opaque for reader, _ in users):
        return FusionRefusal.PROCEDURE
    fed = [draft.anchor for reader, draft in users if reader in draft.prologue and draft.anchor]
    if traits[node].moves:
        # A window reads each element many times, and wants it stored with a border.
        if any(anchor.op not in (ops.matmul, widening_matmul) for anchor in fed):
            return FusionRefusal.MAIN_READER
        return FusionRefusal.SHARED if len(drafts) > _MOST_COPIES else None
    if fed or len(drafts) > 1:
        return FusionRefusal.MAIN_READER if fed else FusionRefusal.SHARED
    (draft,) = drafts
    rows = {
        other.output.shape[:-1]
        for other in (node, *draft.nodes)
        if other in (node, draft.nodes[0]) or traits[other].reduces
    }
    if (
        draft.anchor is None
        and len(rows) == 1
        and all(node.output in traits[r].row_aligned for r, _ in users)
    ):
        return None  # whatever cannot be inlined is computed a row at a time
    if any(traits[other].reduces for other in (node, *draft.nodes) if other is not draft.anchor):
        return FusionRefusal.REDUCTION
    grows = any(_elements(node.output) < _elements(reader.output) for reader, _ in users)
    return FusionRefusal.BROADCAST if grows else None


def _inputs(nodes: list[Node]) -> int:
    return len({value for node in nodes for value in node.inputs} - {node.output for node in nodes})


def _elements(value: Value) -> int:
    return typical(product(value.shape))
