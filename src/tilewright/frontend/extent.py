"""How large and how deep a model is once its functions are expanded, found without expanding them."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx

from tilewright import limits
from tilewright.errors import UnsupportedError
from tilewright.frontend.ordering import subgraphs


class Extent(NamedTuple):
    """All but `nodes` are depths of nesting."""

    nodes: int = 0
    graphs: int = 0
    loops: int = 0
    calls: int = 0


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, int, int]]:
    """Each node, however deep, with the number of subgraphs and of loops around it."""
    pending = [(nodes, 0, 0)]
    while pending:
        nodes, graphs, loops = pending.pop()
        if graphs > limits.GRAPH_DEPTH:
            raise too_deep("subgraphs", limits.GRAPH_DEPTH)
        for node in nodes:
            yield node, graphs, loops
            pending += [(inner.node, graphs + 1, loops + (node.op_type != "If")) for inner in subgraphs(node)]


def extent_of(nodes: Iterable[onnx.NodeProto], callee: Callable[[onnx.NodeProto], Extent | None]) -> Extent:
    """`callee` gives the extent of the function that a node calls. One past a limit is refused."""
    found = Extent()
    for node, graphs, loops in nested_nodes(nodes):
        inner = callee(node) or Extent(calls=-1)
        found = Extent(
            found.nodes + 1 + inner.nodes,
            max(found.graphs, graphs + inner.graphs),
            max(found.loops, loops + inner.loops),
            max(found.calls, inner.calls + 1),
        )
    for what, depth, most in (
        ("subgraphs", found.graphs, limits.GRAPH_DEPTH),
        ("loops", found.loops, limits.LOOP_DEPTH),
        ("calls of functions", found.calls, limits.CALL_DEPTH),
    ):
        if depth > most:
            raise too_deep(what, most)
    check_node_count(found.nodes)
    return found


def check_node_count(count: int) -> None:
    if count > limits.NODES:
        raise UnsupportedError(
            f"with its functions and loops written out, the model is past the limit of {limits.NODES:,} "
            "nodes. Split it, or export what repeats as a Loop over tensors."
        )


def too_deep(what: str, most: int) -> UnsupportedError:
    return UnsupportedError(f"the model nests {what} past the limit of {most} levels. Export it with fewer.")
