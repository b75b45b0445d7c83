"""Convolutions. As in TVM, each reads a stage that pads, which a script can inline or place."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright import ops
from tilewright.compat.tvm.tensor import Tensor
from tilewright.compat.tvm.topi.results import in_type, native_layout, result
from tilewright.errors import ExpressionError, UnsupportedError
from tilewright.ir import stage as native
from tilewright.ir.index import known
from tilewright.ops.arguments import per_axis

__all__ = [
    "conv1d",
    "conv1d_ncw",
    "conv1d_nwc",
    "conv2d",
    "conv2d_nchw",
    "conv2d_nhwc",
    "conv2d_transpose_nchw",
    "conv3d_ncdhw",
    "conv3d_ndhwc",
    "depthwise_conv2d_nchw",
    "depthwise_conv2d_nhwc",
    "get_pad_tuple",
    "group_conv2d_nchw",
    "group_conv2d_nhwc",
]

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = PerAxis | str

_KERNEL_LAYOUTS = {"NCHW": ("", "OIW", "OIHW"), "NHWC": ("", "WIO", "HWIO")}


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


def pad_pairs(padding: Padding, kernel: Sequence[int]) -> list[tuple[int, int]]:
    pads = get_pad_tuple(padding, kernel)
    return list(zip(pads[: len(kernel)], pads[len(kernel) :]))


def _padded(data: Tensor, kernel: Tensor, padding: Padding, dilation: PerAxis, layout: str) -> Tensor:
    channels_first = native_layout(layout) == "NCHW"
    taps = kernel.native.shape[2:] if channels_first else kernel.native.shape[:-2]
    spans = [(known(k) - 1) * d + 1 for k, d in zip(taps, per_axis("dilation", dilation, len(taps)))]
    pads = pad_pairs(padding, spans)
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
        x, w = (
            in_type(t, out_dtype or Input.dtype)
            for t in (_padded(Input, Filter, padding, dilation, layout), Filter)
        )
        grouping = {"groups": groups} if groups != 1 else {}
        return result(
            op(x, w, strides=stride, dilations=dilation, layout=native_layout(layout), **grouping), name
        )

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
    return _ungrouped(f"conv2d_{layout.lower()}", layout)(
        input, filter, strides, padding, dilation, out_dtype
    )


def conv2d_transpose_nchw(
    Input: Tensor,
    Filter: Tensor,
    strides: PerAxis,
    padding: Padding,
    out_dtype: str | None,
    output_padding: PerAxis = 0,
) -> Tensor:
    x, w = (in_type(t, out_dtype or Input.dtype) for t in (Input, Filter))
    pads = pad_pairs(padding, [known(k) for k in w.shape[2:]])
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
