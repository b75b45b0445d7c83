import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from dynamic_shapes import check_at_sizes
from onnx_builder import Builder, check_model, check_node, interpret_model, poisoned, randn, run_model

from tilewright import ops
from tilewright.frontend.onnx import import_model

X = randn(1, 2, 5, 11)
HALF = Fraction(1, 2)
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


ROUNDINGS = {
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def exact_pixels(transform, rounding, old, new, scale):
    def position(i):
        centred = (i + HALF) / scale - HALF
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + Fraction(old, 2) * (1 - new / (old * scale)),
            "pytorch_half_pixel": centred if new > 1 else 0,
            "align_corners": Fraction(i * (old - 1), max(new - 1, 1)),
            "asymmetric": i / scale,
            "tf_half_pixel_for_nn": i if scale == 1 else centred + HALF,
        }[transform]

    return [min(max(ROUNDINGS[rounding](position(i)), 0), old - 1) for i in range(new)]


def nearest_in_every_way(b, *inputs):
    """The model, and the transform and rounding of each of its outputs."""
    ways = list(itertools.product([*TRANSFORMS, "tf_half_pixel_for_nn"], ROUNDINGS))
    outputs = [b.node("Resize", *inputs, coordinate_transformation_mode=t, nearest_mode=r) for t, r in ways]
    return b.model(*outputs), ways


@pytest.mark.parametrize(("old", "new"), [(14, 19), (26, 22), (2, 82), (7, 1)])
def test_nearest_settles_ties_exactly_at_fixed_sizes(old, new):
    b = Builder()
    model, ways = nearest_in_every_way(b, b.input(np.arange(old, dtype="f")), "", "", [new])
    for way, y in zip(ways, interpret_model(model, b.feeds), strict=True):
        assert y.tolist() == exact_pixels(*way, old, new, Fraction(new, old)), way


@pytest.mark.parametrize("by_sizes", [True, False])
def test_nearest_settles_ties_exactly_at_dynamic_sizes(by_sizes):
    b, rng = Builder(), np.random.default_rng(0)
    x, given = b.input(randn(1), "x", ["n"]), b.input(np.int64([1]) if by_sizes else randn(1), "given")
    model, ways = nearest_in_every_way(b, x, "", *(["", given] if by_sizes else [given]))
    compiled = poisoned(model)
    for old, top in [(14, 19), (8, 8), (5, 1), *rng.integers(1, 30, (25, 2)).tolist()]:
        scale = Fraction(top, old if by_sizes else 8)
        feeds = {
            "x": np.arange(old, dtype="f"),
            "given": np.int64([top]) if by_sizes else np.float32([scale]),
        }
        for way, y in zip(ways, compiled.run(feeds).values(), strict=True):
            assert y.tolist() == exact_pixels(*way, old, int(old * scale), scale), (way, old, top)


def test_a_scale_of_a_third_takes_every_third_pixel():
    x, attrs = (
        np.arange(30, dtype="f"),
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    )
    b = Builder()
    check_model(b.model(b.node("Resize", b.input(x), "", np.float32([1 / 3]), **attrs)), b.feeds, [x[::3]])


def test_a_kept_aspect_ratio_rounds_half_a_pixel_up():
    b = Builder()
    y = b.node("Resize", b.input(X, "x", ["h", "w"]), "", "", [13, 99], keep_aspect_ratio_policy="not_larger")
    compiled = poisoned(b.model(y))
    for h, w in [(22, 11), (26, 1), (46, 23), (50, 75), (14, 21), (2, 400)]:
        scale, x = min(Fraction(13, h), Fraction(99, w)), randn(h, w)
        picks = [
            exact_pixels("half_pixel", "round_prefer_floor", n, int(n * scale + HALF), scale) for n in (h, w)
        ]
        assert compiled.run({"x": x})[y].tolist() == x[np.ix_(*picks)].tolist()


def test_a_crop_that_ends_with_the_image_takes_its_last_pixel():
    b, attrs = Builder(), {"coordinate_transformation_mode": "tf_crop_and_resize", "nearest_mode": "floor"}
    y = b.node("Resize", b.input(X, "x", ["n"]), b.input(randn(2), "roi"), "", [7], **attrs)
    compiled = poisoned(b.model(y))
    for n, start in itertools.product(range(8, 30), (0.1, 0.3, 0.7)):
        assert compiled.run({"x": np.arange(n, dtype="f"), "roi": np.float32([start, 1])})[y][-1] == n - 1


@pytest.mark.parametrize("attrs", [{"mode": "linear"}, {"mode": "cubic", "cubic_coeff_a": -0.6}])
def test_a_position_on_a_pixel_reads_only_that_pixel(attrs):
    x = np.float32([np.inf, 1, np.nan, 2, -np.inf, 3, np.nan])
    b = Builder()
    y = b.node("Resize", b.input(x), "", "", [49], **attrs)
    for run in (interpret_model, run_model):
        np.testing.assert_array_equal(run(b.model(y), b.feeds)[0][3::7], x)


@pytest.mark.parametrize("odd", [np.nan, -np.inf])
def test_antialiasing_reads_nothing_at_the_very_end_of_its_filter(odd):
    x = np.where(np.arange(49) == 24, np.float32(odd), 1)
    expected = np.float32([1, 1, 1, odd, 1, 1, 1])
    check_node("Resize", x, "", "", [7], mode="linear", antialias=1, expected=expected)


def test_wide_integers_keep_their_digits():
    x = np.int32([2**30 + 1, 2**30 + 5])
    attrs = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    check_node("Resize", x, "", "", [3], **attrs, expected=np.int32([2**30 + 1, 2**30 + 3, 2**30 + 5]))
