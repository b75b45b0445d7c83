"""What fusion needs to know about a node, read from the structure of its stages."""

from dataclasses import dataclass

from tilewright.graph.graph import Node, Value
from tilewright.ir.expr import Load
from tilewright.ir.stage import Stage, contraction_operands, is_aligned, shared_axes, stages_behind


@dataclass(frozen=True)
class Traits:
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
        and not any(contraction_operands(stage) for stage in stages),
        aligned=frozenset(aligned),
        row_aligned=frozenset(row_aligned),
    )
