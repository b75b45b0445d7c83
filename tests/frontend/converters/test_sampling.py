import itertools

import numpy as np
import pytest
from dynamic_shapes import check_at_sizes, check_dynamic_node
from onnx_builder import Builder, check_model, check_node, one_node, randn, run_model, run_onnxruntime

import tilewright as tw

X = randn(2, 3, 9, 12)
BOXES = np.float32([[0, 0, 23, 17], [3.3, 1.2, 4, 9.5], [-6, -5, 30, 8], [5, 5, 5, 5], [20, 14, 40, 30]])
IMAGES = np.int64([0, 1, 1, 0, 1])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("nearest", 0), ("linear", 0), ("linear", 1), ("cubic", 1)])
def test_grid_sample_inside_and_far_outside(mode, corners, padding):
    check_node("GridSample", X, 2 * randn(2, 4, 5, 2), mode=mode, padding_mode=padding, align_corners=corners)


def test_grid_sample_of_volumes_and_by_its_first_names():
    check_node("GridSample", randn(1, 2, 3, 4, 5), randn(1, 2, 3, 2, 3))
    check_node("GridSample", X, randn(2, 4, 5, 2), mode="bicubic", opset=16)


def test_grid_sample_at_dynamic_shapes():
    dims = [["n", 2, "h", "w"], ["n", "rows", 3, 2]]
    sizes = {"n": (1, 2), "h": (4, 2), "w": (7, 5), "rows": (2, 6)}
    check_dynamic_node("GridSample", dims, sizes, padding_mode="reflection")


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"sampling_ratio": 2},
        {"mode": "max", "sampling_ratio": 1},
        {"mode": "max"},
        {"coordinate_transformation_mode": "output_half_pixel"},
        {"opset": 10},
    ],
)
def test_roi_align_of_small_large_and_stray_boxes(attrs):
    model, feeds = one_node(
        "RoiAlign", X, BOXES, IMAGES, output_height=2, output_width=3, spatial_scale=0.5, **attrs
    )
    check_at_sizes(model, [feeds, feeds | {"x1": BOXES / 4}])


def test_max_roi_pool():
    boxes = np.column_stack([IMAGES, BOXES]).astype("float32")
    model, feeds = one_node("MaxRoiPool", X, boxes, pooled_shape=[2, 3], spatial_scale=0.5)
    check_at_sizes(model, [feeds])


def test_there_may_be_any_number_of_boxes():
    b = Builder()
    inputs = (
        b.input(X, "x", ["n", 3, "h", "w"]),
        b.input(BOXES, "boxes", ["r", 4]),
        b.input(IMAGES, "images", ["r"]),
    )
    model = b.model(b.node("RoiAlign", *inputs, output_height=2, output_width=2))
    check_at_sizes(model, [{"x": X, "boxes": BOXES[:r], "images": IMAGES[:r]} for r in (3, 0, 1)])


@pytest.mark.parametrize(("rank", "corners"), [(2, 0), (3, 1)])
def test_an_affine_grid_for_any_batch(rank, corners):
    b = Builder()
    theta, size = (
        b.input(randn(1), "theta", ["n", rank, rank + 1]),
        b.input(np.int64([1] * (rank + 2)), "size"),
    )
    feeds = [
        {"theta": randn(n, rank, rank + 1), "size": np.int64([n, 1, 3, 2 + n, 2][: rank + 2])} for n in (1, 3)
    ]
    check_at_sizes(b.model(b.node("AffineGrid", theta, size, align_corners=corners)), feeds)


def test_a_bad_box_is_an_error_and_the_model_stays_usable():
    model, feeds = one_node("RoiAlign", X, BOXES, IMAGES)
    compiled = tw.compile(model)
    with pytest.raises(tw.InputError, match="an image's number is out of range"):
        compiled.run(feeds | {"x2": IMAGES + 1})
    with pytest.raises(tw.InputError, match="the side of a bin"):
        compiled.run(feeds | {"x1": BOXES * np.float32(1e20)})
    assert np.isfinite(compiled.run(feeds)["n0:0"]).all()


def test_a_deformed_convolution_with_whole_offsets_reads_a_shifted_image():
    x, weights = randn(1, 4, 6, 7), randn(6, 2, 2, 3)
    offsets = np.zeros((1, 2, 6, 2, 5, 5), "float32")
    offsets[:, 1, :, 1] = 1  # the second half of the channels reads one pixel to the right
    moved = np.concatenate([x[:, :2], np.pad(x[:, 2:, :, 1:], [(0, 0)] * 3 + [(0, 1)])], axis=1)
    (expected,) = run_onnxruntime(*one_node("Conv", moved / 2, weights, randn(6), group=2))
    inputs = x, weights, offsets.reshape(1, 24, 5, 5), randn(6), np.full((1, 12, 5, 5), 0.5, "float32")
    check_node("DeformConv", *inputs, group=2, offset_group=2, expected=expected)


def test_a_deformed_convolution_between_pixels():
    attrs = {"strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2], "opset": 22}
    check_node("DeformConv", X, randn(4, 3, 3, 2), 2 * randn(2, 12, 5, 12), **attrs)


@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample_at_huge_and_non_finite_points(corners):
    image, inf = randn(1, 1, 2, 4), np.inf
    far = [1e7 + 1, -1e18, 1e30, 3e38, inf, -inf, np.nan]
    # Ordinary points with the same result. Reflections repeat every 4.
    outside = [7, -7, 7, 7, 7, -7, -1]
    near = {"zeros": outside, "border": outside, "reflection": [1, 0, 0, 0, -1, -1, -1]}

    def grid(xs):
        return np.float32([[[(x, 0.3) for x in xs], [(0.3, x) for x in xs]]])

    b, outputs, expected = Builder(), [], []
    inputs = b.input(image), b.input(grid(far))
    for mode, padding in itertools.product(["nearest", "linear", "cubic"], near):
        attrs = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        outputs.append(b.node("GridSample", *inputs, **attrs))
        expected += run_onnxruntime(*one_node("GridSample", image, grid(near[padding]), **attrs))
    check_model(b.model(*outputs), b.feeds, expected)


def test_a_sample_on_a_pixel_reads_only_that_pixel():
    image = np.float32([[1, np.nan, 2], [np.inf, 3, -np.inf], [4, np.nan, 5]]).reshape(1, 1, 3, 3)
    b = Builder(22)
    x, grid = b.input(image), b.input(np.float32(np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1]), -1)[None]))
    outputs = [
        b.node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=1)
        for mode, padding in itertools.product(["linear", "cubic"], ["zeros", "border", "reflection"])
    ]
    box = b.input(np.float32([[0, 0, 3, 3]]))
    outputs.append(b.node("RoiAlign", x, box, [0], output_height=3, output_width=3, sampling_ratio=1))
    outputs.append(b.node("DeformConv", x, np.ones((1, 1, 1, 1), "f"), b.input(np.zeros((1, 2, 3, 3), "f"))))
    check_model(b.model(*outputs), b.feeds, [image] * len(outputs), rtol=0, atol=0)


def test_a_deformed_window_infinitely_far_away_reads_zeros():
    offsets = np.float32([[np.inf, 0, -3e38], [0, -np.inf, 1e30]]).reshape(1, 2, 1, 3)
    x, weights = np.full((1, 1, 1, 3), np.nan, "f"), np.ones((1, 1, 1, 1), "f")
    check_node("DeformConv", x, weights, offsets, opset=22, expected=np.zeros_like(x))


def test_max_roi_pool_rounds_a_corner_just_short_of_a_tie_down():
    x, short = np.float32([[[[9, 5, 1]]]]), np.nextafter(np.float32(0.5), 0)
    model, feeds = one_node(
        "MaxRoiPool", x, np.float32([[0, short, 0, 2, 0], [0, 0.5, 0, 2, 0]]), pooled_shape=[1, 1]
    )
    assert run_model(model, feeds)[0].ravel().tolist() == [9, 5]
