"""Which nodes of an ONNX graph matter, and an order in which they run."""

from collections.abc import Iterator

import onnx

from tilewright.errors import ModelError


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
    live, pending = set(), [producers[output.name] for output in graph.output if output.name in producers]
    while pending:
        if (number := pending.pop()) not in live:
            live.add(number)
            pending += needs[number]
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
