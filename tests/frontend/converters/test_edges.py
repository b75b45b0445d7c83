"""Infinities, zeros, ties and the ends of each type's range, judged element by element."""

import numpy as np
import pytest
from compiling import tasks_of
from onnx_builder import Builder, check_model, check_node, one_node, poisoned, randn, run_model

import tilewright as tw
from tilewright.options import Options
from tilewright.target import parse_target

INF, NAN, MOST = np.inf, np.nan, np.finfo("float32").max


def check_nodes(b, wanted, rtol=2e-6):
    """`wanted` maps outputs to their values. A subnormal float32 may be off by its last bit."""
    check_model(b.model(*wanted), b.feeds, list(wanted.values()), rtol=rtol, atol=2e-45)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_hold_at_the_ends_of_the_range(dtype):
    b, most = Builder(24), np.finfo(dtype).max
    x = b.input(np.array([-most, most, NAN], dtype))
    gated = [b.node(op, x) for op in ("Gelu", "HardSwish", "Mish", "Swish")]
    wanted = dict.fromkeys([*gated, b.node("Gelu", x, approximate="tanh")], (0, most, NAN))
    wanted[b.node("Swish", x, alpha=-2.0)] = [-most, 0, NAN]
    wanted[b.node("Softsign", x)] = [-1, 1, NAN]
    wanted[b.node("Sigmoid", b.input(np.array([-INF, -most, most, INF, NAN], dtype)))] = [0, 0, 1, 1, NAN]
    check_nodes(b, {name: np.array(values, dtype) for name, values in wanted.items()}, rtol=0)


def test_sigmoid_is_accurate_down_to_the_least_float():
    x = np.arange(-104, 45, 0.25)
    check_node("Sigmoid", x.astype("f"), expected=np.float32(1 / (1 + np.exp(-x))), rtol=5e-7, atol=2e-45)


def test_zeros_have_the_right_sign():
    b = Builder()
    x = b.input(np.float32([-0.0, 0.0]))
    wanted = {b.node(op, x): [-INF, INF] for op in ("Asin", "Asinh", "Atan", "Atanh")}
    wanted |= {b.node("Sign", x): [INF, INF], b.node("Pow", x, np.float32(0.5)): [INF, INF]}
    check_nodes(b, {b.node("Reciprocal", y): np.float32(values) for y, values in wanted.items()})


def test_a_power_is_the_same_whether_its_exponent_is_constant_or_not():
    b = Builder()
    x, n = b.input(np.float32([-INF, -1, 4, INF])), b.input(np.int64([2**53 + 1, -3, 4]))
    wanted = {}
    for given in (b.constant, b.input):
        wanted[b.node("Pow", x, given(np.float32(0.5)))] = np.float32([INF, NAN, 2, INF])
        wanted[b.node("Pow", n, given(np.float32(1)))] = np.int64([2**53 + 1, -3, 4])
    wanted[b.node("Pow", n, np.float32([0, 39, 1.5]))] = np.int64([1, -(3**39), 8])
    check_nodes(b, wanted, rtol=0)


def test_the_first_clip_has_finite_default_bounds():
    check_node("Clip", np.float32([-INF, 1, INF]), min=0.0, opset=10, expected=np.float32([0, 1, MOST]))


def test_norms_overflow_and_underflow_only_with_their_result():
    sizes = 2.0 ** np.arange(-149, 125, 3)[:, None]
    rows = np.float32(
        [*(sizes * [3, -4, 0]), [MOST, 1, 1e-45], [MOST, MOST, 0], [1, -INF, INF], [NAN, INF, 1]]
    )
    rows = np.concatenate([rows, np.float32([[0, 0, 0], [2e-12, 5e-13, 1e-30], [2e19, 1e12, 1e19]])])
    b = Builder()
    x = b.input(rows[None])
    with np.errstate(over="ignore"):
        two, five = (
            np.float32((abs(np.float64(rows)) ** p).sum(1) ** (1 / p))[None, :, None] for p in (2, 5)
        )
    wanted = {b.node("ReduceL2", x, [2]): two, b.node("GlobalLpPool", x): two}
    wanted |= {b.node("LpPool", x, kernel_shape=[3], p=p): y for p, y in ((2, two), (5, five))}
    check_nodes(b, wanted)


def test_a_norm_of_whole_numbers_stays_whole():
    x = np.float64([[5, 12], [5 * 2.0**900, 12 * 2.0**900], [5 * 2.0**-1070, 12 * 2.0**-1070]])
    check_node("ReduceL2", x, [1], expected=x[:, :1] / 5 * 13, rtol=0, atol=0)


def test_long_sums_down_columns_keep_their_small_terms():
    x = np.full((1, 2**19, 16), 0.1, "float32")
    (y,) = run_model(*one_node("ReduceL2", x, [1]))
    np.testing.assert_allclose(y, 0.1 * 2**9.5, rtol=5e-5)


def test_a_mean_of_large_integers_is_exact():
    top = 2**63 - 1
    b = Builder()
    x = b.input(
        np.int64([[top, top, top - 3], [-top - 1, -top, -top], [-7, 2, 1], [-6, 2, 1], [top, -top, 5]])
    )
    u = b.input(np.uint64([2**64 - 1, 2**64 - 4]))
    wanted = {b.node("ReduceMean", x, [1], keepdims=0): np.int64([top - 1, -top, -1, -1, 1])}
    check_nodes(b, wanted | {b.node("ReduceMean", u): np.uint64([2**64 - 3])})


@pytest.mark.parametrize("length", [77, 20000])
def test_a_flat_row_is_normalised_to_zeros_whatever_its_mean(length):
    x = np.float32([1e6 + 0.1, 255.3, -12345.678, 1e30]).repeat(length).reshape(1, 4, length)
    b, ones, zeros = Builder(), np.ones(4, "f"), np.zeros(4, "f")
    name = b.input(x)
    outputs = [
        b.node("LayerNormalization", name, np.ones(length, "f")),
        b.node("InstanceNormalization", name, ones, zeros),
        b.node("GroupNormalization", name, ones, zeros, num_groups=4),
        b.node("MeanVarianceNormalization", name, axes=[2]),
    ]
    check_nodes(b, dict.fromkeys(outputs, np.zeros_like(x)))


def test_batch_norm_subtracts_a_large_mean_before_it_scales():
    x = np.float32([[1e6 + 0.125], [1e6]])
    scale, bias, mean, variance = np.float32([[1.3], [0.1], [1e6], [0.01]])
    b = Builder()
    y = b.node("BatchNormalization", b.input(x), scale, bias, mean, variance, epsilon=0.0)
    check_nodes(b, {y: np.float32([[1.725], [0.1]])})


def test_models_keep_the_keys_of_their_records():
    b = Builder()
    x, ones = b.input(randn(1, 4, 6, 6)), np.ones(4, "f")
    outputs = [b.node(op, x, [1]) for op in ("ReduceL2", "ReduceMean")]
    model = b.model(*outputs, b.node("InstanceNormalization", x, ones, ones, epsilon=0.5))
    assert sorted(task.key for task in tasks_of(model, parse_target("cpu", 2), Options())) == [
        "layer_norm(float32[1,4,6,6], axes=[2,3], epsilon=0.5)",
        "reduce_l2(float32[1,4,6,6], axes=[1], keepdims=True)",
        "reduce_mean(float32[1,4,6,6], axes=[1], keepdims=True)",
    ]


def test_a_determinant_overflows_only_with_its_result():
    huge, tiny = 2.0**100, 2.0**-100
    diagonals = [[huge, huge, tiny, 3 * tiny], [tiny, tiny, -huge, huge], [2.0**-149, 2.0**127, 5, 1]]
    diagonals += [[huge] * 4, [tiny] * 4, [huge, huge, huge, 0], [tiny, 2.0**-45, 1, 1], [INF, tiny, tiny, 1]]
    expected = np.float32([3, -1, 5 * 2.0**-22, INF, 0, 0, 2.0**-145, INF])
    check_node("Det", np.float32([np.diag(d) for d in diagonals]), expected=expected, rtol=0, atol=0)


def test_a_range_may_span_its_whole_type():
    b, step = Builder(), 2.0**126
    wanted = {
        b.node("Range", *np.int64([-(2**63), 2**63 - 1, 2**62])): np.arange(-2, 2) * 2**62,
        b.node("Range", *np.int64([5, -5, -(2**63)])): np.int64([5]),
        b.node("Range", *np.float32([-3 * step, 3 * step, step])): np.float32(np.arange(-3, 3) * step),
    }
    check_nodes(b, wanted, rtol=0)


def test_a_dilated_pool_keeps_minus_infinity_at_any_size():
    b = Builder()
    y = b.node("MaxPool", b.input(randn(1), "x", [1, 1, "w"]), kernel_shape=[2], dilations=[3], pads=[1, 1])
    model = b.model(y)
    dynamic = poisoned(model)
    for width, expected in ((6, [-INF] * 5), (2, [-MOST])):  # the second window holds only padding
        feeds = {"x": np.full((1, 1, width), -INF, "f")}
        assert dynamic.run(feeds)[y].tolist() == run_model(model, feeds)[0].tolist() == [[expected]]


@pytest.mark.parametrize(("op", "sizes"), [("Expand", [0, 1]), ("Tile", [1, 1]), ("Pad", [0, 0, 0, 1])])
def test_a_size_that_no_memory_holds_is_an_error_even_for_an_empty_tensor(op, sizes):
    model, feeds = one_node(op, randn(0, 1), np.int64(sizes))
    compiled = tw.compile(model)
    with pytest.raises(tw.InputError, match="Check the input that gives it"):
        compiled.run(feeds | {"x1": np.int64([*sizes[:-1], 2**50])})
    assert compiled.run(feeds)["n0:0"].size == 0
