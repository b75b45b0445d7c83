"""Operator fusion: gather nodes into fusion groups, each of which becomes one kernel.

An anchor (a convolution, matmul or pool) takes the elementwise nodes after it as its epilogue. Then,
from the outputs back, every other node joins its readers if that saves a trip through memory. Any
grouping gives the right answer, so these rules are only about profit.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum

from tilewright import ops
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.ir.expr import Load
from tilewright.ir.index import product, typical
from tilewright.ir.stage import Stage, contraction_operands, is_aligned, shared_axes, stages_behind
from tilewright.ops.attention import causal_attention
from tilewright.ops.matrices import widening_matmul
from tilewright.ops.packed import packed_matmul
from tilewright.ops.quantisation import dequantise

_MOST_NODES = 24  # in a group: bounds the depth of an expression and the time to compile it
_MOST_COPIES = 4  # of a node that only moves data
_TAKE_PROLOGUES = packed_matmul, causal_attention  # whose kernels start with a pass over their inputs anyway


@dataclass(frozen=True)
class Traits:
    """What fusion needs to know about a node. It is read from the node's stages, so no operator lists it."""

    moves: bool  # only moves data, so it can vanish into its readers' indices
    reduces: bool
    by_rows: bool  # each row along the last axis is computed on its own, with no contraction
    aligned: frozenset[Value]  # inputs that are read only at the element being computed
    row_aligned: frozenset[Value]  # inputs that are read only in the row being computed
    opaque: bool = False  # has a procedure, so it is a kernel of its own

    @property
    def anchors(self) -> bool:
        """Whether the node is heavy enough to be the main computation of a kernel."""
        return self.reduces and not self.by_rows


def traits_of(node: Node) -> Traits:
    tensors, result = node.definition
    stages = stages_behind([result], tensors)
    if any(stage.procedure for stage in stages):
        return Traits(False, False, False, frozenset(), frozenset(), opaque=True)
    leading = result.shape[:-1]

    def rowwise(stage: Stage, read: Load) -> bool:
        return read.array.shape[: len(leading)] == leading and shared_axes(read, stage.axes) >= len(leading)

    aligned, row_aligned = set(node.inputs), set(node.inputs)
    for stage in stages:
        for read in stage.loads:
            value = next((v for v, tensor in zip(node.inputs, tensors) if tensor is read.array), None)
            if len(stages) > 1 or stage.reduction or not is_aligned(read, stage.axes):
                aligned.discard(value)
            if not rowwise(stage, read):
                row_aligned.discard(value)
    return Traits(
        moves=len(stages) == 1 and isinstance(stages[0].values[0], Load) and len(stages[0].loads) == 1,
        reduces=any(stage.reduction for stage in stages),
        by_rows=bool(leading and node.inputs)
        and node.inputs[0] in row_aligned
        and len(node.inputs[0].shape) == result.rank
        and not any(stage.role or contraction_operands(stage) for stage in stages),
        aligned=frozenset(aligned),
        row_aligned=frozenset(row_aligned),
    )


class FusionRefusal(Enum):
    """Why a kernel's result is stored, and is not computed inside the kernels that read it."""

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
class _OpenGroup:
    nodes: list[Node]
    refusal: FusionRefusal  # why it ends where it does
    anchor: Node | None = None
    prologue: set[Node] = field(default_factory=set)  # the anchor, and the nodes that feed it


def fuse(
    graph: Graph,
    most_inputs: float = math.inf,
    refusals: dict[Value, FusionRefusal] | None = None,
    take_prologues: Container[object] = _TAKE_PROLOGUES,
) -> list[FusionGroup]:
    """The groups, in an order that runs. `refusals` is told why each one's result is stored.

    The operators in `take_prologues` also take in the work that feeds only them.
    """
    position = {node: i for i, node in enumerate(graph.nodes)}
    traits = {node: traits_of(node) for node in graph.nodes}
    readers, results = graph.readers(), set(graph.results)
    homes: dict[Node, list[_OpenGroup]] = {}  # a node that only moves data may be in several

    def why_epilogue_ends(nodes: list[Node], after: Node) -> FusionRefusal | None:
        if nodes[-1].output in results:
            return FusionRefusal.RESULT
        if after in homes:
            return FusionRefusal.MAIN_READER if traits[after].anchors else FusionRefusal.TAKEN
        if not {node.output for node in nodes}.intersection(after.inputs) <= traits[after].aligned:
            return FusionRefusal.UNALIGNED
        return FusionRefusal.INPUTS if _inputs([*nodes, after]) > most_inputs else None

    def with_epilogue(anchor: Node) -> _OpenGroup:
        """The longest run of the anchor's readers from which only the last result is read elsewhere."""
        nodes, best, refusal = [anchor], 1, FusionRefusal.NODES
        while len(nodes) < _MOST_NODES:
            if all(set(nodes).issuperset(readers[n.output]) for n in nodes[:-1]):
                best = len(nodes)
            outside = [r for node in nodes for r in readers.get(node.output, []) if r not in nodes]
            after = min(outside, key=position.__getitem__, default=None)
            if after is None:
                refusal = FusionRefusal.RESULT
                break
            if reason := why_epilogue_ends(nodes, after):
                refusal = reason
                break
            nodes.append(after)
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
        return _OpenGroup(nodes[:best], refusal, anchor, {anchor})

    # Later anchors go first, so that a residual sum joins the branch that finishes last.
    for node in reversed(graph.nodes):
        if traits[node].anchors:
            group = with_epilogue(node)
            homes |= {member: [group] for member in group.nodes}

    for node in reversed(graph.nodes):
        if node in homes:
            continue
        users = [(reader, group) for reader in readers.get(node.output, []) for group in homes[reader]]
        refused: FusionRefusal | None = FusionRefusal.RESULT
        if node.output not in results:
            refused = _refusal(node, users, traits, most_inputs, take_prologues)
        if refused:
            homes[node] = [_OpenGroup([node], refused)]
            continue
        homes[node] = list(dict.fromkeys(group for _, group in users))
        for group in homes[node]:
            group.nodes.append(node)
        for reader, group in users:
            if reader in group.prologue:
                group.prologue.add(node)

    opened = dict.fromkeys(group for found in homes.values() for group in found)
    groups = [FusionGroup(tuple(sorted(x.nodes, key=position.__getitem__)), x.anchor) for x in opened]
    if refusals is not None:
        refusals.update((group.output, x.refusal) for group, x in zip(groups, opened))
    return sorted(groups, key=lambda group: position[group.nodes[-1]])


def _refusal(
    node: Node,
    users: list[tuple[Node, _OpenGroup]],
    traits: dict[Node, Traits],
    most_inputs: float,
    take_prologues: Container[object],
) -> FusionRefusal | None:
    """Why the node does not join its readers, or None if it does."""
    joined = {group for _, group in users}
    if node.op is ops.identity:
        return FusionRefusal.LAYOUT
    if any(len(group.nodes) >= _MOST_NODES for group in joined):
        return FusionRefusal.NODES
    if any(_inputs([node, *group.nodes]) > most_inputs for group in joined):
        return FusionRefusal.INPUTS
    if traits[node].opaque or any(traits[reader].opaque for reader, _ in users):
        return FusionRefusal.PROCEDURE
    fed = [group.anchor for reader, group in users if reader in group.prologue and group.anchor]
    if fed and len(joined) == 1 and len(fed) == len(users) and fed[0].op in take_prologues:
        return None
    if traits[node].moves:
        # A window reads each element many times, and wants it stored with a halo.
        if any(anchor.op not in (ops.matmul, widening_matmul, *_TAKE_PROLOGUES) for anchor in fed):
            return FusionRefusal.MAIN_READER
        return FusionRefusal.SHARED if len(joined) > _MOST_COPIES else None
    if fed or len(joined) > 1:
        return FusionRefusal.MAIN_READER if fed else FusionRefusal.SHARED
    (group,) = joined
    rows = {
        other.output.shape[:-1]
        for other in (node, *group.nodes)
        if other in (node, group.nodes[0]) or traits[other].reduces
    }
    read_by_rows = all(node.output in traits[reader].row_aligned for reader, _ in users)
    if group.anchor is None and len(rows) == 1 and read_by_rows:
        return None  # whatever cannot be inlined is computed a row at a time
    if any(traits[other].reduces for other in (node, *group.nodes) if other is not group.anchor):
        return FusionRefusal.REDUCTION
    grows = any(_elements(node.output) < _elements(reader.output) for reader, _ in users)
    return FusionRefusal.BROADCAST if grows else None


def _inputs(nodes: list[Node]) -> int:
    return len({value for node in nodes for value in node.inputs} - {node.output for node in nodes})


def _elements(value: Value) -> int:
    return typical(product(value.shape))
