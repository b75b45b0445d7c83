"""What ONNX Runtime's optimiser fuses into operators of its own. They come apart again, for our fusion."""

from functools import partial

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.converters.normalisation import rms_norm
from tilewright.frontend.node import Converter, OnnxNode, scalar
from tilewright.graph.graph import Operator, Value
from tilewright.ops import robust


def gelu(op: Operator, node: OnnxNode) -> Value:
    return node.apply(op, biased(node, node.floats(), 1))


def quick_gelu(node: OnnxNode) -> Value:
    x = node.floats()
    gate = node.apply(ops.sigmoid, node.apply(ops.mul, x, scalar(node.number("alpha", 1.702), x)))
    return node.apply(ops.mul, x, gate)


def skip_norm(node: OnnxNode, centred: bool) -> list[Value | None]:
    """The last result is the sum that was normalised. Those between are for training."""
    total = biased(node, node.apply(ops.add, node.floats(0), node.floats(1)), 3 + centred)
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
    return node.apply(ops.add, y, bias) if (bias := node.optional(position)) else y


_NAMED: dict[str, Converter] = {
    "BiasGelu": partial(gelu, ops.gelu),
    "FastGelu": partial(gelu, ops.gelu_tanh),
    "FusedMatMul": fused_matmul,
    "Gelu": partial(gelu, ops.gelu),
    "QuickGelu": quick_gelu,
    "SkipLayerNormalization": partial(skip_norm, centred=True),
    "SkipSimplifiedLayerNormalization": partial(skip_norm, centred=False),
}
CONVERTERS = {f"com.microsoft.{name}": converter for name, converter in _NAMED.items()}
CONVERTERS["SimplifiedLayerNormalization"] = rms_norm  # which it puts in the default domain
