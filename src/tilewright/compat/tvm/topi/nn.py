"""`topi.nn`: the layers of neural networks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright import ExpressionError, UnsupportedError, ops, te
from tilewright.compat.tvm import native
from tilewright.compat.tvm.expression import Value, convert
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.native import known, per_axis, warn
from tilewright.compat.tvm.tensor import Tensor, to_shape
from tilewright.compat.tvm.topi.image import resize2d
from tilewright.compat.tvm.topi.results import in_type, native_layout, result

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = PerAxis | str

_KERNEL_LAYOUTS = {"NCHW": ("", "OIW", "OIHW"), "NHWC": ("", "WIO", "HWIO")}


def matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Any:
    a, b = (in_type(t, out_dtype or tensor_a.dtype) for t in (tensor_a, tensor_b))
    product = ops.batch_matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    named = result(product, f"T_matmul_{'NT'[transpose_a]}{'NT'[transpose_b]}", tag="matmul")
    return named if bias is None else named + Tensor(in_type(bias, named.dtype))


def dense(data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None) -> Any:
    return matmul(data, weight, bias, out_dtype, transpose_b=True)


def batch_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    oshape: Sequence[Value] | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    product = matmul(tensor_a, tensor_b, None, out_dtype, transpose_a, transpose_b).native
    if oshape and tuple(to_shape(oshape)) != product.shape:
        raise ExpressionError(f"the product has the shape {product.shape}, not {tuple(oshape)}.")
    return result(product, product.name.replace("T_", "T_batch_"), tag="batch_matmul")


def relu(x: Tensor) -> Tensor:
    return result(ops.relu(x.native), "compute", tag="elemwise")


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return result(ops.leaky_relu(x.native, alpha=alpha), "compute", tag="elemwise")


def prelu(x: Tensor, slope: Tensor, axis: int = 1) -> Tensor:
    slopes = ops.reshape(slope.native, shape=[-1, *[1] * (x.ndim - 1 - axis % x.ndim)])
    return result(ops.prelu(x.native, slopes), "compute", tag="broadcast")


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return result(ops.softmax(x.native, axes=axis), "T_softmax_norm", tag="softmax_output")


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return result(ops.log_softmax(x.native, axes=axis), "compute", tag="log_softmax_output")


def layer_norm(
    data: Tensor, gamma: Tensor, beta: Tensor | None, axis: Sequence[int], epsilon: float = 1e-5
) -> Tensor:
    bias = beta.native if beta else None
    return result(ops.layer_norm(data.native, gamma.native, bias, axes=axis, epsilon=epsilon), "T_layer_norm")


def rms_norm(data: Tensor, weight: Tensor, axis: Sequence[int], epsilon: float = 1e-5) -> Tensor:
    return result(ops.rms_norm(data.native, weight.native, axes=axis, epsilon=epsilon), "T_rms_norm")


def group_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    num_groups: int,
    channel_axis: int,
    axes: Sequence[int],
    epsilon: float = 1e-5,
) -> Tensor:
    if {axis % data.ndim for axis in (channel_axis, *axes)} != set(range(1, data.ndim)):
        raise UnsupportedError(
            "group_norm supports only the axes that are neither the batch nor the channels."
        )
    layout = _channels_at(data, channel_axis)
    normed = ops.group_norm(
        data.native, gamma.native, beta.native, groups=num_groups, epsilon=epsilon, layout=layout
    )
    return result(normed, "T_group_norm")


def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> list[Tensor]:
    """For inference, so the statistics come back as they went in."""
    affine = gamma.native if scale else None, beta.native if center else None
    layout = _channels_at(data, axis)
    normed = ops.batch_norm(
        data.native, moving_mean.native, moving_var.native, *affine, epsilon=epsilon, layout=layout
    )
    statistics = [result(t.native, "T_identity", t) for t in (moving_mean, moving_var)]
    return [result(normed, "T_batch_norm"), *statistics]


def lrn(
    data: Tensor, size: int, axis: int = 1, alpha: float = 0.0001, beta: float = 0.75, bias: float = 2
) -> Tensor:
    layout = _channels_at(data, axis)
    normed = ops.local_response_norm(data.native, size=size, alpha=alpha, beta=beta, bias=bias, layout=layout)
    return result(normed, "T_divide", tag="lrn")


def pad(
    data: Tensor,
    pad_before: Sequence[int],
    pad_after: Sequence[int] | None = None,
    pad_value: Value = 0,
    name: str = "PadInput",
) -> Tensor:
    pads, value = list(zip(pad_before, pad_after or pad_before)), convert(pad_value).astype(data.dtype).value
    return result(ops.pad(data.native, pads=pads, value=value), name, data, tag="injective,pad")


def flatten(data: Tensor) -> Tensor:
    rows = ops.reshape(data.native, shape=[data.native.shape[0], -1])
    return result(rows, "compute", data, tag="injective")


def upsampling(
    data: Tensor,
    scale_h: float,
    scale_w: float,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Tensor:
    sizes = data.shape[2:] if native_layout(layout) == "NCHW" else data.shape[1:3]
    size = [int(int(n) * scale + 0.5) for n, scale in zip(sizes, (scale_h, scale_w))]
    return resize2d(data, None, size, layout, method, "align_corners" if align_corners else "asymmetric")


def _channels_at(data: Tensor, axis: int) -> str:
    if axis % data.ndim not in (1, data.ndim - 1):
        raise UnsupportedError(f"the channels must be axis 1 or the last, not {axis}. Transpose first.")
    return "NCHW" if axis % data.ndim == 1 else "NHWC"


# Convolutions. As in TVM, each reads a stage that pads, which a script can inline or place.


def get_pad_tuple(padding: Padding, kernel: Sequence[int]) -> tuple[int, ...]:
    """The pad before each axis, and then the pad after each."""
    if padding == "SAME":
        return (*(k // 2 for k in kernel), *((k - 1) // 2 for k in kernel))
    given = 0 if padding == "VALID" else padding
    pads = [given] * len(kernel) if isinstance(given, int) else given
    if isinstance(pads, str) or len(pads) not in (len(kernel), 2 * len(kernel)):
        raise ExpressionError(
            f"the padding {padding!r} must be 'SAME', 'VALID', or one or two ints for each axis."
        )
    return tuple(map(int, pads)) * (2 * len(kernel) // len(pads))


def _pad_pairs(padding: Padding, kernel: Sequence[int]) -> list[tuple[int, int]]:
    pads = get_pad_tuple(padding, kernel)
    return list(zip(pads[: len(kernel)], pads[len(kernel) :]))


def _padded(data: Tensor, kernel: Tensor, padding: Padding, dilation: PerAxis, layout: str) -> Tensor:
    channels_first = native_layout(layout) == "NCHW"
    taps = kernel.native.shape[2:] if channels_first else kernel.native.shape[:-2]
    spans = [(known(k) - 1) * d + 1 for k, d in zip(taps, per_axis("dilation", dilation, len(taps)))]
    pads = _pad_pairs(padding, spans)
    padded = ops.pad(data.native, pads=[0, 0, *pads] if channels_first else [0, *pads, 0])
    return result(padded, "pad_temp", data, tag="injective,pad")


def _grouped(name: str, layout: str, op: Callable[..., native.Tensor] = ops.conv) -> Callable[..., Tensor]:
    def call(
        Input: Tensor,
        Filter: Tensor,
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        groups: int = 1,
        out_dtype: str | None = None,
    ) -> Tensor:
        padded = _padded(Input, Filter, padding, dilation, layout)
        x, w = (in_type(t, out_dtype or Input.dtype) for t in (padded, Filter))
        grouping = {"groups": groups} if groups != 1 else {}
        y = op(x, w, strides=stride, dilations=dilation, layout=native_layout(layout), **grouping)
        return result(y, name)

    return call


def _ungrouped(name: str, layout: str, op: Callable[..., native.Tensor] = ops.conv) -> Callable[..., Tensor]:
    def call(
        Input: Tensor,
        Filter: Tensor,
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        out_dtype: str | None = None,
    ) -> Tensor:
        return _grouped(name, layout, op)(Input, Filter, stride, padding, dilation, 1, out_dtype)

    return call


def _one_dimensional(layout: str) -> Callable[..., Tensor]:
    def call(
        data: Tensor,
        kernel: Tensor,
        strides: PerAxis = 1,
        padding: Padding = "VALID",
        dilation: PerAxis = 1,
        *,
        groups: int = 1,
        data_layout: str = layout,
        out_dtype: str | None = None,
    ) -> Tensor:
        convolve = _grouped(f"conv1d_{data_layout.lower()}", data_layout)
        return convolve(data, kernel, strides, padding, dilation, groups, out_dtype)

    return call


def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    data_layout: str = "NCHW",
    kernel_layout: str = "",
    out_dtype: str | None = None,
    *,
    layout: str | None = None,
) -> Tensor:
    """`layout` is the older name of `data_layout`."""
    layout = layout or data_layout
    if kernel_layout not in (known_layouts := _KERNEL_LAYOUTS[native_layout(layout)]):
        raise UnsupportedError(f"{layout} data takes {known_layouts[-1]} weights. Transpose them first.")
    convolve = _ungrouped(f"conv2d_{layout.lower()}", layout)
    return convolve(input, filter, strides, padding, dilation, out_dtype)


def conv2d_transpose_nchw(
    Input: Tensor,
    Filter: Tensor,
    strides: PerAxis,
    padding: Padding,
    out_dtype: str | None,
    output_padding: PerAxis = 0,
) -> Tensor:
    x, w = (in_type(t, out_dtype or Input.dtype) for t in (Input, Filter))
    pads = _pad_pairs(padding, [known(k) for k in w.shape[2:]])
    spread = ops.conv_transpose(x, w, strides=strides, pads=pads, output_padding=output_padding)
    return result(spread, "compute", tag="conv2d_transpose_nchw")


conv1d = conv1d_ncw = _one_dimensional("NCW")
conv1d_nwc = _one_dimensional("NWC")
conv2d_nchw, conv2d_nhwc = _ungrouped("conv2d_nchw", "NCHW"), _ungrouped("conv2d_nhwc", "NHWC")
conv3d_ncdhw, conv3d_ndhwc = _grouped("conv3d_ncdhw", "NCDHW"), _grouped("conv3d_ndhwc", "NDHWC")
group_conv2d_nchw = _grouped("group_conv2d_nchw", "NCHW")
group_conv2d_nhwc = _grouped("group_conv2d_nhwc", "NHWC")
depthwise_conv2d_nchw = _ungrouped("DepthwiseConv2d", "NCHW", ops.depthwise_conv)
depthwise_conv2d_nhwc = _ungrouped("DepthwiseConv2d", "NHWC", ops.depthwise_conv)


# Pools and their gradients.


def _is_max(pool_type: str) -> bool:
    if pool_type not in ("max", "avg"):
        raise ExpressionError(f"{pool_type!r} is no type of pool. Choose from: max, avg.")
    return pool_type == "max"


def _geometry(
    kernel: PerAxis, stride: PerAxis, padding: PerAxis, ceil_mode: bool, layout: str
) -> dict[str, Any]:
    window = [kernel] * (len(layout) - 2) if isinstance(kernel, int) else kernel
    pads = _pad_pairs(padding, window)
    return {
        "window": window,
        "strides": stride,
        "pads": pads,
        "ceil_mode": ceil_mode,
        "layout": native_layout(layout),
    }


def _pool(default_layout: str) -> Callable[..., Tensor]:
    def call(
        data: Tensor,
        kernel: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        padding: PerAxis,
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = default_layout,
        count_include_pad: bool = True,
    ) -> Tensor:
        geometry = _geometry(kernel, stride, padding, ceil_mode, layout)
        geometry["dilations"] = dilation
        if _is_max(pool_type):
            return result(ops.max_pool(data.native, **geometry), "pool_max")
        pooled = ops.average_pool(data.native, count_include_pad=count_include_pad, **geometry)
        return result(pooled, "pool_avg")

    return call


def pool_grad(
    grads: Tensor,
    data: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Tensor:
    geometry = _geometry(kernel, stride, padding, ceil_mode, layout)
    dy = _leading_part(grads.native, ops.max_pool(data.native, **geometry))
    if _is_max(pool_type):
        dx = ops.max_pool_grad(dy, data.native, **geometry)
    else:
        dx = ops.average_pool_grad(dy, data.native, count_include_pad=count_include_pad, **geometry)
    return result(dx, "T_pool_grad", tag=f"pool_grad_{pool_type}")


def _leading_part(dy: native.Tensor, pooled: native.Tensor) -> native.Tensor:
    """TVM never checks the gradient's shape, and scripts rely on that. One too small is still refused."""
    covers = [
        n == m or (isinstance(n, int) and isinstance(m, int) and n > m)
        for n, m in zip(dy.shape, pooled.shape)
    ]
    if dy.shape == pooled.shape or dy.rank != pooled.rank or not all(covers):
        return dy
    warn(
        f"pool_grad: {dy.name!r} has the shape {dy.shape}, but the pool gives {pooled.shape}. "
        "Only that leading part is read."
    )
    return te.compute(pooled.shape, lambda *at: dy[at], f"{dy.name}_leading")


def global_pool(data: Tensor, pool_type: str, layout: str = "NCHW") -> Tensor:
    pool = ops.global_max_pool if _is_max(pool_type) else ops.global_average_pool
    return result(pool(data.native, layout=native_layout(layout)), f"adaptive_pool_{pool_type}")


def adaptive_pool(data: Tensor, output_size: PerAxis, pool_type: str, layout: str = "NCHW") -> Tensor:
    pool = ops.adaptive_max_pool if _is_max(pool_type) else ops.adaptive_average_pool
    pooled = pool(data.native, size=output_size, layout=native_layout(layout))
    return result(pooled, f"adaptive_pool_{pool_type}", data)


adaptive_pool3d = adaptive_pool
pool1d, pool2d, pool3d = map(_pool, ("NCW", "NCHW", "NCDHW"))
__getattr__ = lacking(__name__, "tw.ops has more operators, and te.compute can express the rest.")
