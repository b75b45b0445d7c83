"""Attention in ordinary graphs, which a GPU fuses with an online softmax."""

import numpy as np
import pytest
from compiling import partitioned
from fake_drivers import fake_driver
from graph import test_attention as spellings
from graph.test_attention import attention, softmax
from onnx_builder import Builder, assert_same, randn, run_onnxruntime

import tilewright as tw
from tilewright import ops
from tilewright.compiler import compile_graph, run_passes
from tilewright.driver import compile_program
from tilewright.graph.graph import Graph, Value
from tilewright.ops.normalisation import softmax_or_zeros
from tilewright.options import Options
from tilewright.runtime import Model
from tilewright.target import parse_target


@pytest.fixture
def cuda():
    with fake_driver("cuda"):
        yield "cuda"


def on_opencl(model, feeds, **options):
    return list(tw.compile(model, target="opencl", **options).run(feeds).values())


def with_rows_zeroed(b, x):
    return b.node("Where", b.input(randn(13, 1) > 0), np.float32(0), softmax(b, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "between",
    [
        spellings.scaled_and_masked,
        spellings.causal,
        spellings.capped,
        spellings.with_rows_masked_whole,
        spellings.with_heads_flattened,
        with_rows_zeroed,
    ],
)
def test_attention_is_one_kernel_however_it_is_masked(between):
    b = Builder()
    model = b.model(attention(b, between)[1])
    assert len(partitioned(model, "opencl").groups) == 1
    assert_same(on_opencl(model, b.feeds), run_onnxruntime(model, b.feeds))


@pytest.mark.parametrize(
    "between",
    [
        spellings.gated,
        spellings.written_out,
        lambda b, x: b.node("Softmax", x, axis=-2),
        lambda b, x: b.node("Sqrt", softmax(b, x)),
        lambda b, x: softmax(b, softmax(b, x)),
        lambda b, x: b.node("Where", b.input(randn(13, 21) > 0), np.float32(0), softmax(b, x)),
    ],
)
def test_other_work_on_the_rows_is_left_apart(between):
    b = Builder()
    assert not any(x.chained for x in partitioned(b.model(attention(b, between)[1]), "opencl").groups)


@pytest.mark.slow
def test_symbolic_lengths_are_right_and_what_is_not_finite_stays_in_its_row(cuda):
    b = Builder()
    q, k, v = (b.input(randn(2, 3, n), dims=[2, name, n]) for name, n in (("q", 10), ("k", 10), ("k", 19)))
    scores = b.node("MatMul", q, b.node("Transpose", k, perm=[0, 2, 1]))
    masked = b.node("Add", scores, b.input(randn(3, 3), dims=["q", "k"]))
    model = b.model(b.node("MatMul", softmax(b, masked), v))
    compiled = tw.compile(model, target=cuda)
    for n, m in ((1, 1), (1, 300), (37, 1), (100, 131)):
        mask = 30 * randn(n, m)
        mask[:, : m * 2 // 3] = -np.inf  # whole chunks
        mask[1:2], mask[2:3], mask[3:4, -1], mask[4:5, 0] = -np.inf, np.finfo("f").min, np.inf, np.nan
        feeds = dict(zip(b.feeds, (randn(2, n, 10), randn(2, m, 10), randn(2, m, 19), mask)))
        (found,) = compiled.run(feeds).values()
        with np.errstate(invalid="ignore"):
            logits = feeds["x0"] @ feeds["x1"].transpose(0, 2, 1) + mask
            weights = np.exp(logits - logits.max(-1, keepdims=True))
        np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ feeds["x2"], atol=1e-4)
    no_keys = dict(zip(b.feeds, (randn(2, 3, 10), randn(2, 0, 10), randn(2, 0, 19), randn(3, 0))))
    np.testing.assert_array_equal(*compiled.run(no_keys).values(), np.zeros((2, 3, 19)))


@pytest.mark.slow
def test_a_softmax_that_gives_zeros_for_a_masked_row_does_so_when_fused(cuda):
    feeds = {"q": randn(5, 8), "k": randn(8, 70), "v": randn(70, 4), "mask": randn(5, 70)}
    feeds["mask"][1], feeds["mask"][2, 3] = -np.inf, np.nan

    def graph():
        q, k, v, mask = inputs = [Value(name, x.shape, "float32") for name, x in feeds.items()]
        g = Graph(inputs)
        weights = g.apply(softmax_or_zeros, g.apply(ops.add, g.apply(ops.matmul, q, k), mask), axes=-1)
        g.outputs.append(("y", g.apply(ops.matmul, weights, v)))
        return g

    assert len(run_passes(graph(), parse_target(cuda)).groups) == 1
    found, expected = (
        Model(compile_graph(graph(), parse_target(x)).engine()).run(feeds) for x in (cuda, "cpu")
    )
    assert not found["y"][1].any() and np.isnan(found["y"][2]).all()
    np.testing.assert_allclose(found["y"], expected["y"], atol=1e-5)


def onnx_attention(queries, keys, is_causal, dims=(None, None)):
    b = Builder(23)
    shapes = (4, queries, dims[0]), (2, keys, dims[1]), (2, keys, dims[1])
    q, k, v = (b.input(randn(1, heads, n, 32), dims=dim and [1, heads, dim, 32]) for heads, n, dim in shapes)
    return b.model(b.node("Attention", q, k, v, is_causal=is_causal)), b.feeds


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(None, None), ("n", "n")])
def test_a_causal_mask_is_computed_where_it_is_read(dims):
    model, feeds = onnx_attention(70, 70, 1, dims)
    groups = partitioned(model, "opencl").groups
    assert not any(x.shape[-2:] in ((70, 70), (x.shape[-1],) * 2) for group in groups for x in group.inputs)
    assert_same(on_opencl(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.slow
@pytest.mark.parametrize(("is_square", "is_causal"), [(False, 0), (True, 0), (True, 1)])
def test_attention_over_8192_keys_takes_memory_linear_in_their_number(is_square, is_causal):
    def device_bytes(keys):
        model, feeds = onnx_attention(keys if is_square else 1, keys, is_causal)
        program = compile_program(model, parse_target("apple/m1-gpu"), Options())
        return sum(program.temporaries) + program.constants.nbytes, sum(x.nbytes for x in feeds.values())

    (few, _), (many, inputs) = device_bytes(1024), device_bytes(8192)
    assert many <= 8 * few and many < inputs / 8


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "step"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_both_products_run_on_tensor_cores_in_half_precision(precision, step, cuda):
    model, feeds = onnx_attention(40, 75, 0)
    (found,) = tw.compile(model, target=cuda, precision=precision).run(feeds).values()
    (expected,) = run_onnxruntime(model, feeds)
    (group,) = partitioned(model, "nvidia/nvidia-a100", precision=precision).groups
    assert group.anchor.attrs["tile"].dtype == group.chained[0].attrs["tile"].dtype == precision
    assert step / 100 < np.abs(found - expected).max() / np.abs(expected).max() < 4 * step
