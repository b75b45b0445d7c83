"""What the report calls a kernel: its kind and its shapes."""

from collections.abc import Container, Mapping

from tilewright import ops
from tilewright.assemble.work import operands_of
from tilewright.graph.graph import Node, Value
from tilewright.graph.group import Group
from tilewright.graph.layouts import is_depthwise
from tilewright.graph.traits import traits_of
from tilewright.ir.index import Size, Var, index, resolve, symbols
from tilewright.ir.stage import stages_behind


def kind_of(group: Group, checks: Container[Value]) -> str:
    """Named after what costs the most. Views and elementwise work count only where there is nothing else."""
    if group.output in checks:
        return "check"
    if group.anchor and group.chained:
        return _chain(group, group.anchor)
    if group.anchor:
        return group.anchor.op.__name__
    traits = {node: traits_of(node) for node in group.nodes}
    if len(reducing := [node for node, x in traits.items() if x.reduces]) > 1:
        return "row reductions"
    working = [node for node, x in traits.items() if not x.moves]
    main = reducing or [node for node in working if not _is_elementwise(node)]
    names = " + ".join(sorted({node.op.__name__ for node in main}))
    return names or ("elementwise" if working else "copy")


def shapes_of(group: Group, sizes: Mapping[Var, int]) -> str:
    """A size that only a run decides is a question mark."""

    def spelt(n: Size) -> str:
        return str(resolve(n, sizes)) if all(var in sizes for var in symbols(n)) else "?"

    *operands, result = (
        "\N{MULTIPLICATION SIGN}".join(map(spelt, value.shape)) or "1"
        for value in (*operands_of(group), group.output)
    )
    return f"{', '.join(operands)} → {result}".lstrip()


def _chain(group: Group, anchor: Node) -> str:
    """Any work on rows may lie between two matmuls, and only with a softmax are they an attention."""
    between = group.nodes[group.nodes.index(anchor) : group.nodes.index(group.chained[-1])]
    has_softmax = any(node.op is ops.softmax for node in between) or (
        any(node.op is ops.exp for node in between) and any(traits_of(node).reduces for node in between[1:])
    )
    if anchor.op is ops.matmul and has_softmax:
        return "attention"
    return " + ".join(
        "depthwise conv" if node.op is ops.conv and is_depthwise(node) else node.op.__name__
        for node in (anchor, *group.chained)
    )


def _is_elementwise(node: Node) -> bool:
    """Whether each element comes from the same place of every input, broadcasting apart."""
    tensors, result = node.definition
    return node.op is not ops.concat and all(
        not stage.procedure and all(at in (*stage.axes, index(0)) for x in stage.loads for at in x.indices)
        for stage in stages_behind([result], tensors)
    )
