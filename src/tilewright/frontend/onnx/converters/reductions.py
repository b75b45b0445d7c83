"""The Reduce family, ArgMax and ArgMin."""

import operator
from functools import reduce

from tilewright import ops
from tilewright.frontend.onnx.converters.elementwise import on_reals
from tilewright.frontend.onnx.node import Converter, OnnxNode
from tilewright.graph.graph import Operator, Value
from tilewright.graph.sizes import term
from tilewright.ops import robust
from tilewright.ops.arguments import checked_axes
from tilewright.ops.reductions import reduce_log_sum, reduce_sum_square

_OF_FLOATS = (robust.reduce_l2, reduce_log_sum, ops.reduce_log_sum_exp)
_KEEP_A_LONE_ELEMENT = (ops.reduce_max, robust.reduce_mean, ops.reduce_min, ops.reduce_prod, ops.reduce_sum)


def _reduction(op: Operator, axes_input_since: int = 18) -> Converter:
    def convert(node: OnnxNode) -> Value:
        x, keepdims = node.input(), node.flag("keepdims", True)
        axes = checked_axes(node.moved_integers("axes", 1, axes_input_since, ()), len(x.shape))
        if not node.flag("noop_with_empty_axes") and not axes:
            axes = tuple(range(len(x.shape)))
        if not axes and op in _KEEP_A_LONE_ELEMENT:
            return x
        if op in _OF_FLOATS:
            return on_reals(node, op, axes=tuple(sorted(axes)), keepdims=keepdims)
        return node.apply(op, x, axes=tuple(sorted(axes)), keepdims=keepdims)

    return convert


def _position(op: Operator) -> Converter:
    def convert(node: OnnxNode) -> Value:
        x, keepdims, last = node.input(), node.flag("keepdims", True), node.flag("select_last_index")
        axis = node.axis(x, 0)
        if not isinstance(x.shape[axis], int):
            empty = [term(n) == 0 for d, n in enumerate(x.shape) if d != axis]  # and then so is the result
            message = f"axis {axis} is empty, so it has no position to give."
            node.graph.require(reduce(operator.or_, empty, term(x.shape[axis]) > 0), message)
        return node.apply(op, x, axes=axis, keepdims=keepdims, last=last)

    return convert


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _position(ops.argmax),
    "ArgMin": _position(ops.argmin),
    "ReduceL1": _reduction(ops.reduce_l1),
    "ReduceL2": _reduction(robust.reduce_l2),
    "ReduceLogSum": _reduction(reduce_log_sum),
    "ReduceLogSumExp": _reduction(ops.reduce_log_sum_exp),
    "ReduceMax": _reduction(ops.reduce_max),
    "ReduceMean": _reduction(robust.reduce_mean),
    "ReduceMin": _reduction(ops.reduce_min),
    "ReduceProd": _reduction(ops.reduce_prod),
    "ReduceSum": _reduction(ops.reduce_sum, axes_input_since=13),
    "ReduceSumSquare": _reduction(reduce_sum_square),
}
