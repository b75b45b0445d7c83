import numpy as np
import pytest
from compiling import partitioned
from dynamic_shapes import check_at_sizes
from onnx_builder import Builder, check_model, randn, run_model, run_onnxruntime


def softmax(b, x):
    return b.node("Softmax", x, axis=-1)


def written_out(b, x):
    exp = b.node("Exp", b.node("Sub", x, b.node("ReduceMax", x, [-1])))
    return b.node("Div", exp, b.node("ReduceSum", exp, [-1]))


def scaled_and_masked(b, x):
    mask = b.input(np.where(randn(2, 1, 1, 21) > 1, -np.inf, 0).astype("float32"))
    return softmax(b, b.node("Add", b.node("Div", x, np.float32(3)), mask))


def causal(b, x):
    return softmax(b, b.node("Where", np.tri(13, 21, 8, dtype=bool), x, np.float32(-1e9)))


def capped(b, x):
    return softmax(b, b.node("Mul", b.node("Tanh", b.node("Div", x, np.float32(5))), np.float32(5)))


def with_rows_masked_whole(b, x):
    weights = softmax(b, b.node("Where", np.tri(13, 21, -3, dtype=bool), x, np.float32(-np.inf)))
    return b.node("Where", b.node("IsNaN", weights), np.float32(0), weights)


def with_heads_flattened(b, x):
    flat = b.node("Add", b.node("Reshape", x, [6, 13, 21]), randn(6, 13, 21))
    return b.node("Reshape", softmax(b, flat), [2, 3, 13, 21])


def gated(b, x):
    return b.node("Sigmoid", x)


def attention(b, between, queries=13, keys=21, dims=(None, None)):
    def heads(length, width, perm, dim):
        x = b.input(randn(2, length, 3 * width), dims=dim and [2, dim, 3 * width])
        return b.node("Transpose", b.node("Reshape", x, [0, 0, 3, width]), perm=perm)

    q = b.node("Mul", heads(queries, 10, [0, 2, 1, 3], dims[0]), np.float32(0.5))
    weights = between(b, b.node("MatMul", q, heads(keys, 10, [0, 2, 3, 1], dims[1])))
    return weights, b.node("MatMul", weights, heads(keys, 19, [0, 2, 1, 3], dims[1]))


def kernels(model):
    return len(partitioned(model).groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    "between",
    [
        softmax,
        written_out,
        scaled_and_masked,
        causal,
        capped,
        with_rows_masked_whole,
        with_heads_flattened,
        gated,
        lambda b, x: x,
    ],
)
def test_attention_is_one_kernel_however_it_is_spelt(between):
    b = Builder()
    model = b.model(attention(b, between)[1])
    assert kernels(model) == 1
    check_model(model, b.feeds)


def test_a_softmax_down_the_columns_is_left_apart():
    b = Builder()
    model = b.model(attention(b, lambda b, x: b.node("Softmax", x, axis=-2), keys=13)[1])
    assert kernels(model) > 2
    check_model(model, b.feeds)


def test_weights_that_are_also_an_output_are_stored():
    b = Builder()
    check_model(b.model(*attention(b, softmax)), b.feeds)


def test_a_nan_stays_in_its_own_query():
    b = Builder()
    model = b.model(attention(b, softmax)[1])
    b.feeds["x0"][1, 5, 12] = np.nan
    (result,) = run_model(model, b.feeds)
    assert np.argwhere(np.isnan(result).all(-1)).tolist() == [[1, 1, 5]] and np.isnan(result).sum() == 19


def test_heads_that_share_keys_and_values_are_fused():
    b = Builder(23)
    q, k, v = (b.input(randn(1, heads, 9, 16)) for heads in (6, 2, 2))
    model = b.model(b.node("Attention", q, k, v, is_causal=1))
    assert any(group.chained for group in partitioned(model).groups)
    np.testing.assert_allclose(run_model(model, b.feeds)[0], run_onnxruntime(model, b.feeds)[0], atol=1e-5)


def test_symbolic_lengths_are_fused_and_right_down_to_one_query():
    b = Builder()
    model = b.model(attention(b, softmax, dims=("queries", "keys"))[1])
    assert kernels(model) == 1
    lengths = (1, 1), (1, 70), (2, 5), (37, 1), (100, 131)
    check_at_sizes(
        model, [{"x0": randn(2, n, 30), "x1": randn(2, m, 30), "x2": randn(2, m, 57)} for n, m in lengths]
    )
