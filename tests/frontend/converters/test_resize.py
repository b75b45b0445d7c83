import numpy as np
import pytest
from onnx_builder import Builder, check_model, check_node, randn
from open_sizes import check_at_sizes

from tilewright import ops
from tilewright.frontend import import_model

X = randn(1, 2, 5, 11)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def resizer(*inputs, dims=None, **attrs):
    b = Builder()
    x = b.input(X, "x", dims)
    return b.model(b.node("Resize", x, *inputs, **attrs))


def check_resize(*inputs, **attrs):
    check_model(resizer(*inputs, **attrs), {"x": X})


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("floor", [0, 2]), ("ceil", [1, 3]), ("round_prefer_floor", [0, 2]), ("round_prefer_ceil", [1, 3])],
)
def test_nearest_rounds_a_position_between_two_pixels_its_own_way(mode, rows):
    x = randn(1, 1, 4, 3)
    check_node("Resize", x, "", "", [1, 1, 2, 3], nearest_mode=mode, expected=x[:, :, rows])


@pytest.mark.parametrize(
    ("transform", "positions"),
    [
        ("half_pixel", (np.arange(4) + 0.5) * 11 / 4 - 0.5),
        ("asymmetric", np.arange(4) * 11 / 4),
        ("align_corners", np.arange(4) * 10 / 3),
    ],
)
def test_linear_samples_where_the_transform_says(transform, positions):
    expected = np.apply_along_axis(lambda row: np.interp(positions, range(11), row), 3, X).astype("float32")
    attrs = {"mode": "linear", "coordinate_transformation_mode": transform}
    check_node("Resize", X, "", "", [1, 2, 5, 4], **attrs, expected=expected)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_fractional_scales_agree_with_onnx_runtime(mode, transform):
    check_resize("", np.float32([1, 1, 1.7, 0.65]), mode=mode, coordinate_transformation_mode=transform)


@pytest.mark.parametrize(
    "attrs",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "cubic", "exclude_outside": 1},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"keep_aspect_ratio_policy": "not_smaller"},
    ],
)
def test_filters_and_policies(attrs):
    check_resize("", "", [8, 3], axes=[2, 3], **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_beyond_the_image_gives_the_extrapolation_value(mode):
    attrs = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check_resize(np.float32([0, 0, -0.2, 0.3, 1, 1, 0.9, 1.4]), "", [1, 2, 4, 7], mode=mode, **attrs)


def test_integers_are_rounded_and_saturated():
    x = np.uint8([[0, 0, 255, 255]])
    check_node(
        "Resize", x, "", "", [1, 8], mode="cubic", expected=np.uint8([[0, 0, 0, 58, 197, 255, 255, 255]])
    )


@pytest.mark.parametrize(("op", "opset", "scale"), [("Upsample", 9, 2.5), ("Resize", 10, 0.6)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(op, opset, scale, mode):
    b = Builder(opset)
    check_model(b.model(b.node(op, b.input(X), np.float32([1, 1, 2, scale]), mode=mode)), b.feeds)


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        (["", np.float32([1, 1, 2, 0.7])], {}),
        (
            ["", np.float32([1, 1, 1.5, 2])],
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        ),
        (["", "", [4, 6]], {"mode": "cubic", "antialias": 1, "axes": [2, 3]}),
    ],
)
def test_one_build_resizes_images_of_any_size(inputs, attrs):
    model = resizer(*inputs, dims=["n", 2, "h", "w"], **attrs)
    check_at_sizes(model, [{"x": randn(*shape)} for shape in ((1, 2, 5, 10), (2, 2, 17, 3), (1, 2, 4, 20))])


def test_an_image_is_resized_to_the_size_of_another():
    b = Builder()
    x, like = b.input(X, "x", ["n", 2, "h", "w"]), b.input(X, "like", ["n", 2, "rows", "columns"])
    model = b.model(b.node("Add", b.node("Resize", x, "", "", b.node("Shape", like), mode="linear"), like))
    check_at_sizes(model, [{"x": randn(2, 2, 3, n), "like": randn(2, 2, 7, 6)} for n in (1, 6, 9)])


def test_doubling_needs_no_table_at_any_size():
    model = resizer("", np.float32([1, 1, 2, 2]), dims=["n", 2, "h", "w"])
    assert [node.op for node in import_model(model).nodes] == [ops.repeat]
