"""Which nodes of an ONNX graph matter, an order in which they run, and how far its functions expand."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx

from tilewright import limits
from tilewright.errors import ModelError, UnsupportedError
from tilewright.graph.graph import reachable


def label(node: onnx.NodeProto) -> str:
    """How messages name a node. One with no name goes by its first result."""
    return f"node {node.name or next(filter(None, node.output), '')!r} ({operator_name(node)})"


def operator_name(node: onnx.NodeProto) -> str:
    name = str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    return name if name.isprintable() else repr(name)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all those nested in it."""
    pending = [graph]
    while pending:
        yield (graph := pending.pop())
        pending += [inner for node in graph.node for inner in subgraphs(node)]


def live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, producers first and otherwise in the file's order."""
    nodes = list(graph.node)
    defined = {entry.name for entry in graph.input} | {tensor.name for tensor in graph.initializer}
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in defined or name in producers:
                raise ModelError(f"{label(node)} defines {name!r}, which is already defined.")
            producers[name] = number
    needs = [sorted({producers[name] for name in reads(node) if name in producers}) for node in nodes]
    last = [producers[output.name] for output in graph.output if output.name in producers]
    live = reachable(last, needs.__getitem__)
    ordered: dict[int, None] = {}
    entered, stack = set(), [(number, False) for number in sorted(live, reverse=True)]
    while stack:
        number, ready = stack.pop()
        if ready:
            ordered[number] = None
        elif number not in ordered:
            if number in entered:
                raise ModelError(f"the graph has a cycle: {label(nodes[number])} depends on its own result.")
            entered.add(number)
            stack += [(number, True), *((need, False) for need in reversed(needs[number]))]
    return [nodes[number] for number in ordered]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and whatever its subgraphs may take from outside."""
    yield from node.input
    for graph in (nested for inner in subgraphs(node) for nested in graphs_in(inner)):
        yield from (name for inner in graph.node for name in inner.input)
        yield from (output.name for output in graph.output)


# How large and how deep a model is once its functions are expanded, found without expanding them.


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
