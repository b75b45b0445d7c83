"""The fused layers that ONNX Runtime's optimisers write. They are taken apart, for our own passes to fuse."""

from functools import partial

from onnx import AttributeProto, GraphProto, helper

from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.onnx.converters import matrices, windows
from tilewright.frontend.onnx.converters.normalisation import rms_norm
from tilewright.frontend.onnx.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.ops import robust
from tilewright.ops.movement import along_axis, strided_slice

# The attributes of each activation that a layer may end in, in the order that FusedConv lists them.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
    "Softmax": ("axis",),
}


def gelu(op: Operator, node: OnnxNode) -> Value:
    return node.apply(op, biased(node, node.floats(), 1))


def quick_gelu(node: OnnxNode) -> Value:
    x = node.floats()
    gate = node.apply(ops.sigmoid, node.apply(ops.mul, x, scalar(node.number("alpha", 1.702), x)))
    return node.apply(ops.mul, x, gate)


def skip_norm(node: OnnxNode, centred: bool) -> list[Value | None]:
    """The last result is the sum that was normalised. Those between are for training."""
    total = biased(node, node.apply(ops.add, node.floats(0), node.floats(1)), 4 if centred else 3)
    op, epsilon = robust.layer_norm if centred else ops.rms_norm, node.number("epsilon", 1e-12)
    y = node.apply(ops.mul, node.apply(op, total, axes=(-1,), epsilon=epsilon), node.floats(2))
    y = biased(node, y, 3) if centred else y
    return [y] if node.wants(1) or node.wants(2) else [y, None, None, total]


def fused_matmul(node: OnnxNode) -> Value:
    def operand(position: int, letter: str) -> Value:
        x = node.floats(position)
        order = list(range(len(x.shape)))
        if node.flag(f"transBatch{letter}"):
            if len(order) < 3:
                raise ModelError(f"transBatch{letter} needs 3 axes or more, not {list(x.shape)}.")
            order = [*order[1:-1], 0, order[-1]]
        if node.flag(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return x if order == sorted(order) else node.apply(ops.transpose, x, perm=tuple(order))

    y, alpha = node.apply(ops.matmul, operand(0, "A"), operand(1, "B")), node.number("alpha", 1)
    return y if alpha == 1 else node.apply(ops.mul, y, scalar(alpha, y))


def biased(node: OnnxNode, y: Value, position: int) -> Value:
    bias = node.optional(position)
    return node.apply(ops.add, y, bias) if bias else y


def fused_conv(node: OnnxNode) -> Value:
    y = windows.conv(node)
    if residual := node.optional(3):
        y = node.apply(ops.add, y, node.graph.conform(residual, y.shape))
    return _activated(node, y)


def nhwc_conv(node: OnnxNode) -> Value:
    """Its weights have their input channels last too."""
    x, weights, residual = (v and channels_first(node, v) for v in map(node.optional, (0, 1, 3)))
    return channels_last(node, fused_conv(node.with_inputs(x, weights, node.optional(2), residual)))


def nhwc_max_pool(node: OnnxNode) -> Value:
    return channels_last(node, windows.max_pool(node.with_inputs(channels_first(node, node.input())))[0])


def channels_first(node: OnnxNode, x: Value) -> Value:
    return node.apply(ops.transpose, x, perm=(0, len(x.shape) - 1, *range(1, len(x.shape) - 1)))


def channels_last(node: OnnxNode, x: Value) -> Value:
    return node.apply(ops.transpose, x, perm=(0, *range(2, len(x.shape)), 1))


def _activated(node: OnnxNode, x: Value) -> Value:
    if not node.has("activation"):
        return x
    name = node.choice("activation", *_ACTIVATIONS)
    numbers = dict(zip(_ACTIVATIONS[name], node.attribute("activation_params", AttributeProto.FLOATS, ())))
    for key in (key for key in _ACTIVATIONS[name] if node.has(f"activation_{key}")):
        numbers[key] = (node.integer if key == "axis" else node.number)(f"activation_{key}")
    if name == "Clip":
        for key, op in (("min", ops.maximum), ("max", ops.minimum)):
            x = node.apply(op, x, scalar(numbers[key], x))
        return x
    proto = GraphProto(node=[helper.make_node(name, ["x"], ["y"], **numbers)])
    proto.input.add(name="x")
    proto.output.add(name="y")
    (y,) = node.run_graph(proto, [x])
    assert isinstance(y, Value)
    return y


def bias_softmax(node: OnnxNode) -> Value:
    x, bias = node.floats(0), node.floats(1)
    node.ignore("is_inner_broadcast")  # the optimiser sets it from the shapes, which say the same
    return node.apply(
        ops.softmax, node.apply(ops.add, x, bias), axes=tuple(range(node.axis(x, 1), len(x.shape)))
    )


def bias_split_gelu(node: OnnxNode) -> Value:
    x = biased(node, node.floats(), 1)
    half = node.known(x.shape[-1], "the hidden size") // 2
    left, right = (
        node.apply(strided_slice, x, **along_axis(x.shape, -1, start, half)) for start in (0, half)
    )
    return node.apply(ops.mul, left, node.apply(ops.gelu, right))


def group_norm(node: OnnxNode, x: Value) -> Value:
    last, groups = node.flag("channels_last", True), node.integer("groups")
    x = channels_first(node, x) if last else x
    if len(x.shape) != 4 or groups < 1 or node.known(x.shape[1], "the count of channels") % groups:
        raise ModelError(f"the channels of the image {list(x.shape)} do not form {groups} groups.")
    y = node.apply(ops.reshape, x, shape=(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = node.apply(robust.layer_norm, y, axes=(2, 3, 4), epsilon=node.number("epsilon", 1e-5))
    y = node.apply(ops.reshape, y, shape=x.shape)
    for op, position in ((ops.mul, 1), (ops.add, 2)):
        y = node.apply(op, y, node.apply(ops.reshape, node.floats(position), shape=(x.shape[1], 1, 1)))
    y = node.apply(ops.swish, y, alpha=1) if node.flag("activation") else y
    return channels_last(node, y) if last else y


def skip_group_norm(node: OnnxNode) -> list[Value]:
    x, skip = node.floats(0), node.floats(3)
    if not node.flag("channels_last", True):
        raise UnsupportedError("it is supported only with its channels last, as in ONNX Runtime.")
    skip = node.apply(ops.expand_dims, skip, axes=(1, 2)) if len(skip.shape) == 2 else skip
    total = biased(node, node.apply(ops.add, x, skip), 4)
    return [group_norm(node, total), total]


_NAMED: dict[str, Converter] = {
    "BiasAdd": lambda node: biased(node, biased(node, node.floats(), 1), 2),
    "BiasGelu": partial(gelu, ops.gelu),
    "BiasSoftmax": bias_softmax,
    "BiasSplitGelu": bias_split_gelu,
    "FastGelu": partial(gelu, ops.gelu_tanh),
    "FusedConv": fused_conv,
    "FusedGemm": lambda node: _activated(node, matrices.gemm(node)),
    "FusedMatMul": fused_matmul,
    "FusedMatMulActivation": lambda node: _activated(node, fused_matmul(node)),
    "Gelu": partial(gelu, ops.gelu),
    "GemmFastGelu": lambda node: node.apply(ops.gelu_tanh, biased(node, fused_matmul(node), 2)),
    "GroupNorm": lambda node: group_norm(node, node.floats()),
    "NhwcConv": nhwc_conv,
    "NhwcFusedConv": nhwc_conv,
    "NhwcMaxPool": nhwc_max_pool,
    "QuickGelu": quick_gelu,
    "SkipGroupNorm": skip_group_norm,
    "SkipLayerNormalization": partial(skip_norm, centred=True),
    "SkipSimplifiedLayerNormalization": partial(skip_norm, centred=False),
    "TransposeMatMul": fused_matmul,
}

CONVERTERS = {f"com.microsoft.{name}": converter for name, converter in _NAMED.items()}
CONVERTERS["SimplifiedLayerNormalization"] = rms_norm  # which it puts in the default domain
