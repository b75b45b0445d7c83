"""Softmax and the norms. A norm's scale and bias become nodes of their own, which later passes fuse."""

from functools import partial

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters.elementwise import stretchable
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.ops import robust
from tilewright.ops.arguments import without
from tilewright.ops.normalisation import inverse_rms, lp_norm

_MOST_CANCELLED = 16  # of a batch norm's shift, which then costs its result four bits at most


def softmax(op: Operator, node: OnnxNode) -> Value:
    x = node.floats()
    return node.apply(op, x, axes=(node.axis(x, -1),) if node.opset >= 13 else _axes_from(node, x, 1))


def batch_norm(node: OnnxNode) -> list[Value]:
    x, momentum, spatial = node.floats(), node.number("momentum", 0.9), node.flag("spatial", True)
    if node.opset < 14 and any(node.proto.output[1:]):
        raise UnsupportedError(
            "training mode is not supported before opset 14. Export the model for inference."
        )
    scale, bias, mean, variance = (
        _per_channel(node, position, x) if spatial else node.graph.conform(node.floats(position), x.shape[1:])
        for position in range(1, 5)
    )
    running = []
    if node.flag("training_mode"):
        fresh = _moments(node, x, without(range(len(x.shape)), [1]))
        for position, old, new in zip((3, 4), (mean, variance), fresh):
            mixed = _affine(node, new, scalar(1 - momentum, x), node.apply(ops.mul, old, scalar(momentum, x)))
            mixed = node.apply(ops.reshape, mixed, shape=node.input(position).shape)
            running.append(node.apply(ops.cast, mixed, dtype=node.input(position).dtype))
        mean, variance = fresh
    deviation = node.apply(ops.sqrt, node.apply(ops.add, variance, scalar(_epsilon(node), x)))
    factor = node.apply(ops.div, scale, deviation)
    shift = node.apply(ops.mul, mean, factor)
    if shift.data is not None and (abs(shift.data) <= _MOST_CANCELLED).all():
        return [_affine(node, x, factor, node.apply(ops.sub, bias, shift)), *running]
    return [_affine(node, node.apply(ops.sub, x, mean), factor, bias), *running]


def mean_variance_norm(node: OnnxNode) -> Value:
    x, usual = node.floats(), () if node.opset < 9 and node.flag("across_channels") else (0, 2, 3)
    mean, variance = _moments(node, x, node.integers("axes", usual) or tuple(range(len(x.shape))))
    if node.opset < 9 and not node.flag("normalize_variance", True):
        return node.apply(ops.sub, x, mean)
    deviation = node.apply(ops.add, node.apply(ops.sqrt, variance), scalar(node.number("epsilon", 1e-9), x))
    return node.apply(ops.div, node.apply(ops.sub, x, mean), deviation)


def lp_normalisation(node: OnnxNode) -> Value:
    if (p := node.integer("p", 2)) not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}.")
    return node.apply(lp_norm, node.floats(), axis=node.axis(node.input(), -1), p=p)


def instance_norm(node: OnnxNode) -> Value:
    x = node.floats()
    normal = node.apply(robust.layer_norm, x, axes=tuple(range(2, len(x.shape))), epsilon=_epsilon(node))
    return _affine(node, normal, _per_channel(node, 1, x), _per_channel(node, 2, x))


def group_norm(node: OnnxNode) -> Value:
    x, groups = node.floats(), node.integer("num_groups")
    if len(x.shape) < 2 or groups < 1 or node.known(x.shape[1], "the count of channels") % groups:
        raise ModelError(f"the channels of {x.shape} do not form {groups} groups.")
    grouped = node.apply(ops.reshape, x, shape=(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    axes = tuple(range(2, len(grouped.shape)))
    normal = _normalised(node, robust.layer_norm, grouped, axes)
    if node.opset < 21:  # the scale and the bias were per group
        normal = _affine(node, normal, _per_channel(node, 1, grouped), _per_channel(node, 2, grouped))
        return node.apply(ops.reshape, normal, shape=x.shape)
    normal = node.apply(ops.reshape, normal, shape=x.shape)
    return _affine(node, normal, _per_channel(node, 1, x), _per_channel(node, 2, x))


def layer_norm(node: OnnxNode) -> list[Value]:
    x = node.floats()
    axes = _axes_from(node, x, -1)
    result = _affine(node, _normalised(node, robust.layer_norm, x, axes), node.input(1), node.optional(2))
    if not (node.wants(1) or node.wants(2)):
        return [result]
    mean = _mean(node, x, axes)
    centred = node.apply(ops.sub, x, mean)
    inverse = node.apply(inverse_rms, centred, axes=axes, epsilon=_epsilon(node), keepdims=True)
    return [result, *(node.apply(ops.cast, v, dtype=_stash_type(node)) for v in (mean, inverse))]


def rms_norm(node: OnnxNode) -> Value:
    x, scale = node.floats(0), node.floats(1)
    normal = _normalised(node, ops.rms_norm, x, _axes_from(node, x, -1))
    return _affine(node, node.apply(ops.cast, normal, dtype=scale.dtype), scale, None)


def lrn(node: OnnxNode) -> Value:
    factors = {name: node.number(name, v) for name, v in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1))}
    return node.apply(ops.local_response_norm, node.floats(), size=node.integer("size"), **factors)


def _mean(node: OnnxNode, x: Value, axes: tuple[int, ...]) -> Value:
    """Corrected by its own rounding error, which is all the deviation that a flat row would have."""
    rough = node.apply(ops.reduce_mean, x, axes=axes, keepdims=True)
    error = node.apply(ops.reduce_mean, node.apply(ops.sub, x, rough), axes=axes, keepdims=True)
    return node.apply(ops.where, node.apply(ops.is_nan, error), rough, node.apply(ops.add, rough, error))


def _moments(node: OnnxNode, x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance, in two passes so that a large mean spoils nothing."""
    mean = _mean(node, x, axes)
    centred = node.apply(ops.sub, x, mean)
    return mean, node.apply(ops.reduce_mean, node.apply(ops.mul, centred, centred), axes=axes, keepdims=True)


def _epsilon(node: OnnxNode) -> float:
    return node.number("epsilon", 1e-5)


def _stash_type(node: OnnxNode) -> str:
    return node.element_type("stash_type", "float32", "its stash_type")


def _axes_from(node: OnnxNode, x: Value, default: int) -> tuple[int, ...]:
    return tuple(range(node.axis(x, default), len(x.shape)))


def _normalised(node: OnnxNode, op: Operator, x: Value, axes: tuple[int, ...]) -> Value:
    """Computed in the wider of the input's type and the one that the node asks for."""
    wide = node.apply(ops.cast, x, dtype="float64") if _stash_type(node) == "float64" else x
    return node.apply(ops.cast, node.apply(op, wide, axes=axes, epsilon=_epsilon(node)), dtype=x.dtype)


def _per_channel(node: OnnxNode, position: int, x: Value) -> Value:
    values = node.floats(position)
    if len(values.shape) != 1:
        name = node.proto.input[position]
        raise ModelError(f"{name!r} has shape {values.shape}, not one value for each channel of {x.shape}.")
    values = node.graph.conform(values, x.shape[1:2] or (1,))
    values = node.apply(ops.cast, values, dtype=x.dtype)
    return node.apply(ops.reshape, values, shape=(*values.shape, *[1] * (len(x.shape) - 2)))


def _affine(node: OnnxNode, x: Value, scale: Value, bias: Value | None) -> Value:
    for op, operand in ((ops.mul, scale), (ops.add, bias)):
        if operand is not None:
            x = node.apply(op, x, stretchable(node, operand, x.shape, "a scale or bias"))
    return x


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
    "LayerNormalization": layer_norm,
    "LogSoftmax": partial(softmax, ops.log_softmax),
    "LpNormalization": lp_normalisation,
    "LRN": lrn,
    "MeanVarianceNormalization": mean_variance_norm,
    "RMSNormalization": rms_norm,
    "Softmax": partial(softmax, ops.softmax),
}
