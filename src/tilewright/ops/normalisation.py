"""Softmax and the norms: statistics of each row, then the row rescaled by them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Term
from tilewright.ops.arguments import Axes, check_floats, checked_axes, of_tensors, replaced, whole, without
from tilewright.ops.elementwise import log1p
from tilewright.ops.movement import reshape
from tilewright.ops.reductions import Point, count, p_norm, reduce_max, reduce_mean, reduced, sums
from tilewright.ops.windows import channel_axis


@of_tensors
def softmax(x: Tensor, *, axes: Axes = -1) -> Tensor:
    return _softmax(x, axes, -math.inf, lambda total: 1 / total)


def softmax_or_zeros(x: Tensor, *, axes: Axes = -1) -> Tensor:
    """A row that is all masked, by -inf, gives zeros and not NaN."""
    lowest = float(np.finfo(x.dtype).min)
    return _softmax(x, axes, lowest, lambda total: te.select(total == 0, 0, 1 / total))


def _softmax(x: Tensor, axes: Axes, least_peak: float, inverse: Callable[[Term], Term]) -> Tensor:
    check_floats("softmax", x)
    row = checked_axes(axes, x.rank)
    peak = reduced("max", x, row, False, lambda at, r: _largest_number(x[at], r, least_peak))
    exp = te.compute(x.shape, lambda *at: te.exp(x[at] - peak[without(at, row)]), "exp")
    scale = reduced("sum", exp, row, False, lambda at, r: inverse(te.sum(exp[at], r)))
    return te.compute(x.shape, lambda *at: exp[at] * scale[without(at, row)], "softmax")


def _largest_number(v: Term, over: Point, least: float) -> Term:
    """Passing over a NaN takes fewer instructions than keeping it, and it still reaches the row's sum."""
    return te.reduce(lambda a, b: [te.select(a[0] < b[0], b[0], a[0])], [least], [v], over, "peak")[0]


@of_tensors
def log_softmax(x: Tensor, *, axes: Axes = -1) -> Tensor:
    check_floats("log_softmax", x)
    row = checked_axes(axes, x.rank)
    peak = reduce_max(x, axes=row)

    def shifted(at: Point) -> Term:
        return x[at] - peak[without(at, row)]

    log_sum = reduced("log_sum", x, row, False, lambda at, r: _log_of_exponentials(shifted(at), r))
    return te.compute(x.shape, lambda *at: shifted(at) - log_sum[without(at, row)], "log_softmax")


def log_of_exponentials(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), with no shift of its own."""
    return reduced("log_sum", x, axes, keepdims, lambda at, r: _log_of_exponentials(x[at], r))


def _log_of_exponentials(v: Term, over: Point) -> Term:
    """Terms of exactly 1 are counted apart, so that log1p can keep the digits of a result near 0."""
    terms = [(v == 0).astype(v.dtype), te.select(v == 0, 0, te.exp(v))]
    ones, rest = sums(terms, over)
    return te.select(ones == 0, te.log(rest), log1p(ones - 1 + rest))


@of_tensors
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axes: Axes = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 over the axes, whose shape `scale` and `bias` have."""
    check_floats("layer_norm", x)
    row = sorted(checked_axes(axes, x.rank))
    mean = reduce_mean(x, axes=row)

    def centred(at: Point) -> Term:  # two passes, so that a large mean does not spoil the variance
        return x[at] - mean[without(at, row)]

    def inverse_deviation(at: Point, r: Point) -> Term:
        return 1 / te.sqrt(te.sum(centred(at) * centred(at), r) / count(x, row, x.dtype) + epsilon)

    inverse = reduced("variance", x, row, False, inverse_deviation)
    return _affine("layer_norm", x, lambda at: centred(at) * inverse[without(at, row)], row, scale, bias)


@of_tensors
def rms_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axes: Axes = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """A mean square of 1 over the axes, whose shape `scale` and `bias` have."""
    check_floats("rms_norm", x)
    row = sorted(checked_axes(axes, x.rank))
    inverse = inverse_rms(x, axes=row, epsilon=epsilon)
    return _affine("rms_norm", x, lambda at: x[at] * inverse[without(at, row)], row, scale, bias)


def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    """Each row over its p-norm, or zeros for zeros. The peak goes first, as the norm may overflow."""
    peak = reduced("peak", x, axis, False, lambda at, r: te.max(abs(x[at]), r))

    def scaled(at: Point) -> Term:
        top = peak[without(at, [axis])]
        return x[at] / te.select((top > 0) & (top < math.inf), top, 1)

    norm = reduced("norm", x, axis, False, lambda at, r: te.maximum(p_norm(scaled(at), p, r), 1))
    return te.compute(x.shape, lambda *at: scaled(at) / norm[without(at, [axis])], "lp_norm")


def inverse_rms(x: Tensor, *, axes: Sequence[int], epsilon: float, keepdims: bool = False) -> Tensor:
    def element(at: Point, r: Point) -> Term:
        return 1 / te.sqrt(te.sum(x[at] * x[at], r) / count(x, axes, x.dtype) + epsilon)

    return reduced("inverse_rms", x, axes, keepdims, element)


def _affine(
    name: str,
    x: Tensor,
    normal: Callable[[Point], Term],
    axes: Sequence[int],
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """A norm's last stage: `normal(a point of x)`, times a scale and plus a bias that span `axes`."""
    _check_parameters(x, axes, scale=scale, bias=bias)

    def element(*at: Term) -> Term:
        along = tuple(at[axis] for axis in axes)
        value = normal(at) if scale is None else normal(at) * scale[along]
        return value if bias is None else value + bias[along]

    return te.compute(x.shape, element, name)


def _check_parameters(x: Tensor, axes: Sequence[int], **parameters: Tensor | None) -> None:
    shape = tuple(x.shape[axis] for axis in axes)
    for name, tensor in parameters.items():
        if tensor is not None and (tensor.shape, tensor.dtype) != (shape, x.dtype):
            raise ExpressionError(
                f"the {name} is {tensor.dtype} {tensor.shape}. It must be {x.dtype} {shape}, "
                f"to match the axes {tuple(axes)} of {x.shape}."
            )


# The norms of images, whose scale and bias hold one value for each channel.


@of_tensors
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    layout: str = "NCHW",
) -> Tensor:
    """For inference: each channel is normalised by the given statistics."""
    check_floats("batch_norm", x)
    axis = channel_axis(x, layout, least_rank=2)
    _check_parameters(x, [axis], mean=mean, variance=variance)
    inverse = te.compute(variance.shape, lambda c: 1 / te.sqrt(variance[c] + epsilon), "inverse_deviation")

    def normal(at: tuple[Term, ...]) -> Term:
        return (x[at] - mean[at[axis]]) * inverse[at[axis]]

    return _affine("batch_norm", x, normal, [axis], scale, bias)


@of_tensors
def instance_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    layout: str = "NCHW",
) -> Tensor:
    """Mean 0 and variance 1 over each channel of each image."""
    check_floats("instance_norm", x)
    axis = channel_axis(x, layout)
    normal = layer_norm(x, axes=without(range(x.rank), [0, axis]), epsilon=epsilon)
    return _affine("instance_norm", x, lambda at: normal[at], [axis], scale, bias)


@of_tensors
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    layout: str = "NCHW",
) -> Tensor:
    """Mean 0 and variance 1 over each group of neighbouring channels of each image."""
    check_floats("group_norm", x)
    axis, groups = channel_axis(x, layout, least_rank=2), whole("groups", groups)
    if x.shape[axis] % groups != 0:
        raise ExpressionError(
            f"the {x.shape[axis]} channels of {x.shape} do not form {groups} groups. Choose a divisor."
        )
    width = x.shape[axis] // groups
    grouped = reshape(x, shape=replaced(x.shape, axis, groups, width))
    normal = layer_norm(grouped, axes=without(range(grouped.rank), [0, axis]), epsilon=epsilon)

    def ungrouped(at: tuple[Term, ...]) -> Term:
        return normal[replaced(at, axis, at[axis] // width, at[axis] % width)]

    return _affine("group_norm", x, ungrouped, [axis], scale, bias)


@of_tensors
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, layout: str = "NCHW"
) -> Tensor:
    """Each element scaled by the energy of `size` neighbouring channels."""
    check_floats("local_response_norm", x)
    axis, tap = channel_axis(x, layout, least_rank=2), te.reduce_axis(whole("size", size), "kc")

    def element(*at: Term) -> Term:
        neighbour = x.padded(replaced(at, axis, at[axis] + tap - (size - 1) // 2), 0)
        return x[at] / te.power(bias + alpha / size * te.sum(neighbour * neighbour, tap), beta)

    return te.compute(x.shape, element, "local_response_norm")
