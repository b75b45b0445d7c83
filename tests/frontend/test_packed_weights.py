"""MatMulNBits, GatherBlockQuantized and blocked DequantizeLinear, whose weights stay packed."""

import ml_dtypes
import numpy as np
import pytest
from back_ends import BACK_ENDS, run_on
from onnx_builder import assert_same, check_runs, parsed, randn, run_onnxruntime

import tilewright as tw
from tilewright.runtime import engine_of


def codes(*shape, low=0, high=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def n_bits(depth, outputs, bits=4, block=32, zeros=None, level=0, rows="t"):
    count = -(-depth // block)
    constants = {"w": codes(outputs, count, block * bits // 8), "s": randn(outputs, count) / 2**bits}
    if zeros:
        constants["z"] = (
            codes(outputs, -(-count * bits // 8)) if zeros == "packed" else randn(outputs, count) + 7
        )
    attributes = f"K = {depth}, N = {outputs}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    node = f"y = com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(constants)})"
    return parsed(
        f"g (float[2, {rows}, {depth}] x) => (float[2, {rows}, {outputs}] y) {{ {node} }}", **constants
    )


def whole_numbers(*shape):
    """Rounding these to bytes loses nothing, since each group reaches 127."""
    x = codes(*shape, low=-127, high=128, dtype=np.float32)
    x[..., ::16] = -127
    return x


CASES = [
    (64, 32),
    (70, 19, 4, 16, "packed"),
    (16, 1, 4, 16),
    (300, 40, 8, 128, "packed"),
    (96, 33, 2, 32),
    (64, 17, 4, 32, "floats"),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_product_is_onnx_runtimes_for_any_number_of_rows(case):
    check_runs(n_bits(*case), *({"x": randn(2, rows, case[0])} for rows in (1, 3, 37)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_products_of_bytes_are_exact(case):
    model = tw.compile(n_bits(*case, level=4), threads=2)
    for feeds in ({"x": whole_numbers(2, rows, case[0])} for rows in (1, 3, 37)):
        assert_same(model.run(feeds)["y"], run_onnxruntime(n_bits(*case), feeds)[0])


@pytest.mark.slow
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("bits", [4, 8])
def test_every_back_end_unpacks_its_weights(back_end, bits, tmp_path):
    case, feeds = (96, 35, bits, 32, "packed"), {"x": whole_numbers(2, 5, 96)}
    expected = run_onnxruntime(n_bits(*case, rows=5), feeds)
    assert_same(list(run_on(back_end, n_bits(*case, level=4, rows=5), feeds, expected, tmp_path)), expected)


def test_rounding_to_bytes_keeps_each_row_to_itself():
    x = randn(2, 3, 64)
    x[0, 0, 5], x[0, 1, 40], x[0, 2], x[1, 0] = np.nan, np.inf, 0, x[1, 0] * 1e30
    y, (exact,) = (
        tw.compile(n_bits(64, 32, level=4)).run({"x": x})["y"],
        run_onnxruntime(n_bits(64, 32), {"x": x}),
    )
    assert not np.isfinite(y[0, :2]).any()
    assert not y[0, 2].any()
    for row in range(3):
        assert_same(y[1, row], exact[1, row], 2e-2)


def weight_bytes(model):
    return engine_of(tw.compile(model)).program.constants.size


def test_a_table_that_is_also_a_layer_is_stored_once_in_four_bits():
    model = parsed(
        """g (int64[t] ids) => (float[t, 512] y) {
            table = Reshape(w, flat)
            x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, s)
            y = com.microsoft.MatMulNBits<K = 128, N = 512, block_size = 32>(x, w, s)
        }""",
        w=codes(512, 4, 16),
        s=np.float32(np.float16(randn(512, 4))),
        flat=[512, 64],
    )
    check_runs(model, {"ids": np.array([0, 511, -1, 7])})
    assert weight_bytes(model) == 512 * 128 * 4.5 / 8


@pytest.mark.parametrize(
    ("table", "attributes", "scales", "zeros"),
    [
        (codes(20, 24), "bits = 4", (20, 3), codes(20, 2)),
        (codes(20, 32), "bits = 8", (20, 2), None),
        (codes(20, 40, low=-8, high=8, dtype=ml_dtypes.int4), "bits = 4", (20, 3), None),
        (
            codes(20, 32, high=16, dtype=ml_dtypes.uint4),
            "bits = 4",
            (20, 2),
            codes(20, 2, high=16, dtype=ml_dtypes.uint4),
        ),
        (codes(3, 20, 5, high=16, dtype=ml_dtypes.uint4), "gather_axis = 1", (3, 2, 5), None),
    ],
)
def test_a_lookup_is_onnx_runtimes(table, attributes, scales, zeros):
    constants = {"s": randn(*scales)} | ({} if zeros is None else {"z": zeros})
    node = (
        f"com.microsoft.GatherBlockQuantized<block_size = 16, {attributes}>(w, ids, {', '.join(constants)})"
    )
    model = parsed(f"g (int64[2, t] ids) => (y) {{ y = {node} }}", opset=21, ir=10, w=table, **constants)
    check_runs(model, {"ids": np.array([[0, 19, -20], [3, 20, -21]])})


@pytest.mark.parametrize(
    ("axis", "reader", "stays_packed"),
    [
        (0, "y = MatMul(x, w)", True),
        (1, "t = Transpose(w)  y = MatMul(x, t)", True),
        (0, "t = Identity(w)  y = MatMul(x, t)", True),
        (1, "y = Gemm<transB = 1>(x, w)", True),
        (1, "i = ArgMax<axis = 1>(x)  y = Gather(w, i)", True),
        (1, "y = MatMul(x, w)", False),
        (0, "a = MatMul(x, w)  b = ReduceMax(w)  y = Add(a, b)", False),
    ],
)
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8])
def test_a_dequantised_constant_stays_packed_where_its_blocks_lie_along_the_sums(
    axis, reader, stays_packed, dtype
):
    blocks, low = (4, 128) if axis == 0 else (128, 4), -8 if dtype is ml_dtypes.int4 else 100
    weights = f"w = DequantizeLinear<axis = {axis}, block_size = 32>(q, s, z)"
    model = parsed(
        f"g (float[n, 128] x) => (y) {{ {weights}  {reader} }}",
        opset=21,
        ir=10,
        q=codes(128, 128, low=low, high=low + 16, dtype=dtype),
        s=randn(*blocks),
        z=codes(*blocks, low=low, high=low + 16, dtype=dtype),
    )
    check_runs(model, {"x": randn(5, 128)})
    assert not stays_packed or weight_bytes(model) < 128 * 128 * 1.3


def test_weights_of_the_wrong_size_are_named():
    model = n_bits(64, 32)
    model.graph.node[0].attribute[1].i = 48
    with pytest.raises(tw.ModelError, match=r"'w' has the shape \[32, 2, 16\], and should hold \[48, 32\]"):
        tw.compile(model)
