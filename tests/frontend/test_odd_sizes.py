"""Sizes that turn out to be 1, or to lie at the ends of int64, only when a model runs."""

import numpy as np
import pytest
from compiling import calls_of
from dynamic_shapes import check_at_sizes, check_dynamic_node
from onnx_builder import Builder, one_node, poisoned, randn

import tilewright as tw
from tilewright.ir.index import index, resolve, symbols
from tilewright.target import parse_target

LEAST, MOST = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    ("op_type", "dims", "attrs"),
    [
        ("Gemm", [[2, 4], [4, 3], ["a", "b"]], {}),
        ("PRelu", [[2, 3], ["a", "b"]], {}),
        ("LayerNormalization", [[4, 2, 3], ["a", "b"], ["a", "b"]], {"axis": 1}),
        ("Einsum", [["a", "b", 2, 4], [2, 3, 4, 5]], {"equation": "...ij,...jk->...ik"}),
    ],
)
def test_a_symbolic_size_of_one_broadcasts_one_way(op_type, dims, attrs):
    check_dynamic_node(op_type, dims, {"a": [2, 1, 2, 1], "b": [3, 3, 1, 1]}, **attrs)


def test_zero_points_of_a_symbolic_count_may_be_one_for_all():
    b, rng = Builder(), np.random.default_rng(0)
    left, right = (rng.integers(0, 256, shape, np.uint8) for shape in ((2, 5), (5, 3)))
    inputs = b.input(left), b.input(right), np.uint8(9), b.input(np.uint8(0), dims=["n"])
    model = b.model(b.node("MatMulInteger", *inputs))
    check_at_sizes(model, [{**b.feeds, "x2": np.uint8(zeros)} for zeros in ([7], [1, 200, 30])])
    with pytest.raises(tw.InputError, match=r"'n0'.*does not broadcast.*n is 2"):
        poisoned(model).run({**b.feeds, "x2": np.uint8([1, 2])})


@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_range_may_span_more_than_an_int64(target):
    model, feeds = one_node("Range", *(np.array(1),) * 3)
    compiled = poisoned(model, target=target)
    for bounds in [(LEAST, MOST, 2**62), (MOST, LEAST, LEAST), (1, LEAST, 3), (1, 10, LEAST), (7, -2, -3)]:
        (found,) = compiled.run(dict(zip(feeds, bounds))).values()
        assert found.tolist() == [*range(*bounds)]
    with pytest.raises(tw.Error, match=r"memory|grid"):
        compiled.run(dict(zip(feeds, (LEAST, MOST, 1))))


def test_sizes_whose_product_wraps_do_not_make_a_reshape():
    b = Builder()
    relaid = b.node("Reshape", b.input(np.float32(0), dims=["n"]), b.input(np.int64([1, 1, 1])))
    compiled = poisoned(b.model(b.node("Shape", relaid)))
    with pytest.raises(tw.InputError, match="cannot reshape"):
        compiled.run({"x0": randn(0), "x1": [2**32, 2**32, 1]})
    assert compiled.run({"x0": randn(6), "x1": [2, -1, 1]})["n1:0"].tolist() == [2, 3, 1]


@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_sum_over_a_symbolic_axis_and_an_empty_one_is_zero(target):
    b = Builder()
    model = b.model(b.node("ReduceSum", b.input(np.float32(0), dims=[4, 3, "n", 0]), [1, 2, 3], keepdims=0))
    assert poisoned(model, target=target).run({"x0": randn(4, 3, 5, 0)})["n0:0"].tolist() == [0] * 4


@pytest.mark.parametrize("shape", [(7, 7), (3000, 2), (2, 3000)])
def test_a_kernel_of_several_stages_takes_memory_in_proportion_to_its_sizes(shape):
    b = Builder()
    model = b.model(b.node("Softmax", b.input(np.float32(0), dims=["a", "b"]), axis=0))
    (step,) = calls_of(model, parse_target("cpu", 2))
    nbytes = index(step.kernel.code.code.workspace_bytes)
    sizes = {var: shape["ab".index(var.name)] for var in symbols(nbytes)}
    assert resolve(nbytes, sizes) <= 16 * shape[0] * (shape[1] + 16)
    check_at_sizes(model, [{"x0": randn(*shape)}])
