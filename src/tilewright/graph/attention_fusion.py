"""Join the kernels of an attention: a matmul, any work on each row of it, and a matmul of those rows.

Only that shape is matched, so scales, masks, biases, caps and a softmax written out all take part.
"""

from collections.abc import Callable, Mapping, Sequence

from tilewright import ops
from tilewright.graph.fusion import traits_of
from tilewright.graph.graph import Graph, Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.simplify import is_reshape

_FEWEST_QUERIES = 4  # with fewer, packing the keys costs more than their products
_MOST_BETWEEN = 24  # nodes between the two matmuls
_MOST_NODES = 64  # in the group, past which it takes in no more of what feeds it


def fuse_attention(
    graph: Graph,
    groups: Sequence[FusionGroup],
    fewest_queries: int = _FEWEST_QUERIES,
    suits: Callable[[FusionGroup], bool] = lambda group: True,
) -> list[FusionGroup]:
    position = {node: i for i, node in enumerate(graph.nodes)}
    makers = {node.output: node for node in graph.nodes}
    readers, results = graph.readers(), set(graph.results)
    stored = {group.output: group for group in groups}
    users: dict[Value, set[FusionGroup]] = {}
    for group in groups:
        for value in group.inputs:
            users.setdefault(value, set()).add(group)

    taken: set[FusionGroup] = set()
    fused = []
    for last in reversed(groups):
        if last in taken or not (last.anchor and _is_product(last.anchor, fewest_queries)):
            continue
        chain = _chain(last.anchor, makers, position, fewest_queries)
        inside = {*chain, last.anchor}
        if not chain or any(n.output in results or not inside.issuperset(readers[n.output]) for n in chain):
            continue
        parts = [last, *(stored[node.output] for node in chain if node.output in stored)]
        for part in parts:  # grows by the scales and rotations that only the attention reads
            for value in part.inputs:
                if (
                    (feeder := stored.get(value))
                    and feeder not in parts
                    and value not in results
                    and users[value].issubset(parts)
                    and sum(len(group.nodes) for group in (*parts, feeder)) <= _MOST_NODES
                    and _is_operand(feeder, (chain[0], last.anchor), readers)
                ):
                    parts.append(feeder)
        nodes = sorted({node for part in parts for node in part.nodes}, key=position.__getitem__)
        if suits(group := FusionGroup(tuple(nodes), chain[0], chained=(last.anchor,))):
            taken.update(parts)
            fused.append(group)
    kept = [group for group in groups if group not in taken]
    return sorted([*kept, *fused], key=lambda group: position[group.nodes[-1]])


def _is_product(node: Node, fewest_queries: int) -> bool:
    """Whether it multiplies two matrices that are known only at run time."""
    if node.op is not ops.matmul or node.output.dtype != "float32" or node.inputs[0] is node.inputs[1]:
        return False
    if any(len(value.shape) < 2 or value.data is not None for value in node.inputs):
        return False
    queries = node.output.shape[-2]
    return not isinstance(queries, int) or queries >= fewest_queries


def _chain(
    second: Node, makers: Mapping[Value, Node], position: Mapping[Node, int], fewest_queries: int
) -> list[Node]:
    """The first matmul and the nodes that lead from it to the second's left operand, in order."""
    queries, keys = second.inputs[0].shape[-2:]
    behind, values = dict[Node, None](), [second.inputs[0]]
    while values and len(behind) < 4 * _MOST_BETWEEN:
        node = makers.get(value := values.pop(0))
        if node and node not in behind and value.shape[-2:] in ((queries, keys), (queries, 1)):
            behind[node] = None
            values += () if node.op is ops.matmul else node.inputs
    ordered = sorted(behind, key=position.__getitem__)
    products = (n for n in reversed(ordered) if _is_product(n, fewest_queries))
    first = next((n for n in products if n.output.shape[-1] == keys), None)
    if not first:
        return []
    chain = {first.output: first}
    for node in ordered[ordered.index(first) + 1 :]:
        if read := chain.keys() & node.inputs:
            traits = traits_of(node)
            same_rows = is_reshape(node) and node.inputs[0].shape[-2:] == node.output.shape[-2:]
            if traits.opaque or traits.anchors or not (same_rows or read <= traits.row_aligned):
                return []
            chain[node.output] = node
    whole = second.inputs[0] in chain and second.inputs[1] not in chain
    return list(chain.values()) if whole and len(chain) <= _MOST_BETWEEN else []


def _is_operand(group: FusionGroup, products: Sequence[Node], readers: Mapping[Value, list[Node]]) -> bool:
    """Whether the group works element by element, and one of the matmuls reads it, at most through views."""
    if group.anchor or any(traits.reduces or traits.opaque for traits in map(traits_of, group.nodes)):
        return False
    after = readers[group.output]
    while len(after) == 1 and traits_of(after[0]).moves:
        after = readers[after[0].output]
    return len(after) == 1 and after[0] in products
