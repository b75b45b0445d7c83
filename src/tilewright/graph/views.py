"""Rewrites around matmuls with constant weights, which turn other work into views or epilogues."""

from tilewright import ops
from tilewright.graph.graph import Node
from tilewright.ops.reshaping import reshaped


def is_reshape(node: Node) -> bool:
    return node.op in (ops.reshape, reshaped)
