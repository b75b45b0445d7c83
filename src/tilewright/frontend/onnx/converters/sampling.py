"""Operators that read an image at places which another input holds."""

from tilewright import ops
from tilewright.errors import ModelError
from tilewright.frontend.onnx.converters.elementwise import on_reals
from tilewright.frontend.onnx.converters.indexing import require_within
from tilewright.frontend.onnx.node import Converter, OnnxNode
from tilewright.graph.graph import Value
from tilewright.ir.index import Size
from tilewright.ops import sampling

_MOST_SAMPLES = 2**12  # along one side of a bin: a box of absurd size must fail, and not run for ever


def grid_sample(node: OnnxNode) -> Value:
    x, grid, prefix = node.input(0), node.floats(1), "bi" * (node.opset < 20)
    mode = node.choice("mode", f"{prefix}linear", "nearest", f"{prefix}cubic").removeprefix("bi")
    grid = node.graph.conform(grid, (*x.shape[:1], *grid.shape[1:-1], len(x.shape) - 2))
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    attrs = {"mode": mode, "padding": padding, "align_corners": node.flag("align_corners")}
    if mode == "nearest":
        return node.apply(sampling.grid_sample, x, grid, **attrs)
    return on_reals(node, sampling.grid_sample, grid, **attrs)


def affine_grid(node: OnnxNode) -> Value:
    """ONNX's own body squeezes without axes, which needs every size and drops a batch of one."""
    theta, shape = node.floats(), node.sizes(1)
    if len(theta.shape) != 3 or len(shape) not in (4, 5):
        raise ModelError(
            f"it needs a batch of matrices and 4 or 5 sizes, not {theta.shape} and {list(shape)}."
        )
    sizes = node.graph.extents(shape[2:], "a size of the grid is negative.")
    theta = node.graph.conform(theta, (theta.shape[0], len(sizes), len(sizes) + 1))
    return node.apply(sampling.affine_grid, theta, sizes=sizes, align_corners=node.flag("align_corners"))


def roi_align(node: OnnxNode) -> Value:
    (x, boxes), ratio = _image_and_boxes(node, 4), node.integer("sampling_ratio", 0)
    images = node.graph.conform(node.input(2), boxes.shape[:1])
    require_within(node, images, 0, x.shape[0] - 1, "an image's number")
    bins = _bins(node.integer("output_height", 1), node.integer("output_width", 1))
    conventions = ("half_pixel", "output_half_pixel")[node.opset < 16 :]
    half_pixel = node.choice("coordinate_transformation_mode", *conventions) == "half_pixel"
    scale, mode = node.number("spatial_scale", 1), node.choice("mode", "avg", "max")
    spans = node.apply(sampling.aligned_bins, boxes, bins=bins, scale=scale, half_pixel=half_pixel)
    samples: Size = ratio
    if ratio <= 0:
        most = node.apply(sampling.most_samples, spans)
        require_within(node, most, 0, _MOST_SAMPLES, "the side of a bin")
        samples = node.graph.size_from(node.apply(ops.clip, most, low=1, high=_MOST_SAMPLES), "samples")
    x = node.apply(ops.identity, node.apply(ops.transpose, x, perm=(0, 2, 3, 1)))  # a copy, and not a view
    y = node.apply(
        sampling.roi_align, x, spans, images, bins=bins, samples=samples, adaptive=ratio <= 0, mode=mode
    )
    return node.apply(ops.transpose, y, perm=(0, 3, 1, 2))


def max_roi_pool(node: OnnxNode) -> Value:
    (x, boxes), scale = _image_and_boxes(node, 5), node.number("spatial_scale", 1)
    images = node.apply(ops.cast, node.apply(ops.take, boxes, axis=1, position=0), dtype="int64")
    require_within(node, images, 0, x.shape[0] - 1, "an image's number")
    spans = [
        node.apply(sampling.whole_bins, boxes, axis=axis, bins=bins, scale=scale, size=x.shape[2 + axis])
        for axis, bins in enumerate(_bins(*node.integers("pooled_shape")))
    ]
    window = tuple(node.graph.size_from(node.apply(sampling.most_pixels, v), "pixels") for v in spans)
    return node.apply(sampling.roi_max_pool, x, *spans, images, window=window)


def _image_and_boxes(node: OnnxNode, columns: int) -> tuple[Value, Value]:
    x, boxes = node.floats(0), node.floats(1)
    if (len(x.shape), len(boxes.shape)) != (4, 2):
        raise ModelError(f"it needs images of rank 4 and boxes of rank 2, not {x.shape} and {boxes.shape}.")
    return x, node.graph.conform(boxes, (boxes.shape[0], columns))


def _bins(*counts: int) -> tuple[int, ...]:
    if len(counts) != 2 or min(counts) < 1:
        raise ModelError(f"the result needs a positive height and width, not {list(counts)}.")
    return counts


CONVERTERS: dict[str, Converter] = {
    "AffineGrid": affine_grid,
    "GridSample": grid_sample,
    "MaxRoiPool": max_roi_pool,
    "RoiAlign": roi_align,
}
