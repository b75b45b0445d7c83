"""The Reduce family, ArgMax and ArgMin."""

import operator
from functools import partial, reduce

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


def reduction(op: Operator, node: OnnxNode, axes_input_since: int = 18) -> Value:
    x, keepdims = node.input(), node.flag("keepdims", True)
    axes = checked_axes(node.moved_integers("axes", 1, axes_input_since, ()), len(x.shape))
    if not node.flag("noop_with_empty_axes") and not axes:
        axes = tuple(range(len(x.shape)))
    if not axes and op in _KEEP_A_LONE_ELEMENT:
        return x
    if op in _OF_FLOATS:
        return on_reals(node, op, axes=tuple(sorted(axes)), keepdims=keepdims)
    return node.apply(op, x, axes=tuple(sorted(axes)), keepdims=keepdims)


def position(op: Operator, node: OnnxNode) -> Value:
    x, keepdims, last = node.input(), node.flag("keepdims", True), node.flag("select_last_index")
    axis = node.axis(x, 0)
    if not isinstance(x.shape[axis], int):
        empty = [term(n) == 0 for d, n in enumerate(x.shape) if d != axis]  # and then so is the result
        message = f"axis {axis} is empty, so it has no position to give."
        node.graph.require(reduce(operator.or_, empty, term(x.shape[axis]) > 0), message)
    return node.apply(op, x, axes=axis, keepdims=keepdims, last=last)


CONVERTERS: dict[str, Converter] = {
    "ArgMax": partial(position, ops.argmax),
    "ArgMin": partial(position, ops.argmin),
    "ReduceL1": partial(reduction, ops.reduce_l1),
    "ReduceL2": partial(reduction, robust.reduce_l2),
    "ReduceLogSum": partial(reduction, reduce_log_sum),
    "ReduceLogSumExp": partial(reduction, ops.reduce_log_sum_exp),
    "ReduceMax": partial(reduction, ops.reduce_max),
    "ReduceMean": partial(reduction, robust.reduce_mean),
    "ReduceMin": partial(reduction, ops.reduce_min),
    "ReduceProd": partial(reduction, ops.reduce_prod),
    "ReduceSum": partial(reduction, ops.reduce_sum, axes_input_since=13),
    "ReduceSumSquare": partial(reduction, reduce_sum_square),
}
