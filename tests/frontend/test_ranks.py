"""Ranks that depend on a size. One program serves every case."""

import numpy as np
import pytest
from onnx_builder import assert_same, check_runs, parsed, poisoned, randn

import tilewright as tw
from tilewright import ops
from tilewright.errors import OpenInputsError
from tilewright.frontend.onnx import import_model

KEPT = """good = Greater(scores, half) found = NonZero(good) column = Transpose(found)"""
SQUEEZED_IF_SINGLE = """
  shape = Shape(flat) n = Gather(shape, zero) single = Equal(n, one)
  indices = If(single) <then_branch = t () => (int64 a) { a = Squeeze(flat, first) },
                        else_branch = e () => (int64[k] b) { b = Identity(flat) }>"""


def detector(nodes, **constants):
    numbers = {"half": 0.5, "zero": 0, "one": 1, "first": [0], "second": [1], "rows": [-1, 4]}
    model = parsed(
        f"g (float[n] scores, float[n, 4] boxes) => (float[] y) {{ {KEPT} {nodes} }}", **numbers, **constants
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def detections(count, n=9):
    return {"scores": (np.arange(n)[::-1] < count).astype("f"), "boxes": randn(n, 4)}


@pytest.mark.parametrize(
    "squeeze", ["indices = Squeeze(column)", f"flat = Squeeze(column, second) {SQUEEZED_IF_SINGLE}"]
)
@pytest.mark.parametrize(
    "after",
    [
        "y = Relu(picked)",
        "y = Reshape(picked, rows)",
        "size = Shape(picked) r = Relu(picked) f = Reshape(r, rows) y = Reshape(f, size)",
        """size = Shape(picked) rank = Size(size) low = Equal(rank, one)
           y = If(low) <then_branch = t2 () => (float[1, 4] c) { c = Unsqueeze(picked, first) },
                        else_branch = e2 () => (float[k, 4] d) { d = Identity(picked) }>""",
        "kept = Gather(scores, indices) top = ReduceSum<keepdims = 0>(kept) y = Mul(picked, top)",
    ],
)
def test_no_detection_one_and_many_have_onnx_runtimes_shapes(squeeze, after):
    check_runs(
        detector(f"{squeeze} picked = Gather(boxes, indices) {after}"), *map(detections, (3, 1, 0, 9, 2))
    )


def test_what_follows_cases_that_are_alike_again_is_compiled_once():
    model = detector(
        "indices = Squeeze(column) p = Gather(boxes, indices) f = Reshape(p, rows) y = MatMul(f, w)",
        w=randn(4, 5),
    )
    graph = import_model(model)
    assert [inner is graph for inner in graph.nested() for x in inner.nodes if x.op is ops.matmul] == [True]
    assert check_runs(model, *map(detections, (1, 4))).outputs[0].shape[1:] == (5,)


def test_a_case_that_the_model_cannot_run_fails_only_its_runs():
    model = detector(
        "indices = Squeeze(column) picked = Gather(boxes, indices) y = Transpose<perm = [1, 0]>(picked)"
    )
    compiled = check_runs(model, detections(3))
    with pytest.raises(tw.InputError, match="Transpose"):
        compiled.run(detections(1))
    assert compiled.run(detections(2))["y"].shape == (4, 2)


def test_the_squeezed_detections_of_many_classes_are_joined_without_trying_each_combination():
    classes = range(12)
    nodes = "".join(
        f"g{k} = Greater(scores, t{k}) f{k} = NonZero(g{k}) i{k} = Squeeze(f{k}) p{k} = Gather(boxes, i{k})"
        for k in classes
    )
    joined = f"y = Concat<axis = 0>({', '.join(f'p{k}' for k in classes)})"
    check_runs(
        detector(f"{nodes} {joined}", **{f"t{k}": k / 20 for k in classes}), detections(3), detections(0)
    )


def test_several_sizes_may_each_be_one(tmp_path):
    model = parsed("g (float[a, 1, b, a] x) => (float[] y) { s = Squeeze(x) y = Softplus(s) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    check_runs(model, *({"x": randn(a, 1, b, a)} for a in (1, 3) for b in (0, 1, 2))).save(tmp_path / "m.tw")
    assert tw.load(tmp_path / "m.tw").outputs[0].shape == ("...",)


def test_a_loop_may_carry_a_value_whose_rank_settles():
    model = parsed(
        """g (float[2] x, int64 n) => (float[] y) {
          y = Loop(n, yes, nought) <body = b (int64 i, bool go, float[] total) => (bool again, float[] more) {
            more = Add(total, x) again = Identity(go)
          }>
        }""",
        yes=True,
        nought=0.0,
    )
    compiled = poisoned(model)
    for n, expected in ((0, np.zeros((), "f")), (3, 3 * randn(2))):
        assert_same(compiled.run({"x": randn(2), "n": n})["y"], expected)


def of_any_rank(text, **constants):
    model = parsed(text, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def test_a_squeezed_half_float_keeps_its_type():
    model = of_any_rank("g (float16[n, 3] x) => (float16[] y) { y = Squeeze(x) }")
    check_runs(model, *({"x": randn(n, 3).astype("e")} for n in (2, 1)))


def test_a_size_that_only_one_arm_allows_does_not_fail_the_other():
    model = of_any_rank(
        """g (float[1, 1, n] x) => (float[] y) { count = Size(x) long = Greater(count, three)
          y = If(long) <then_branch = t () => (float[1, 1, k] a) { a = Conv(x, w) },
                        else_branch = e () => (float b) { b = ReduceSum<keepdims = 0>(x) }> }""",
        three=3,
        w=randn(1, 1, 4),
    )
    check_runs(model, *({"x": randn(1, 1, n)} for n in (6, 2)))


def test_a_rank_that_a_later_node_cannot_take_fails_only_its_own_runs():
    nodes = "indices = Squeeze(column) p = Gather(boxes, indices) r = Relu(p) y = Concat<axis = 0>(boxes, r)"
    compiled = check_runs(detector(nodes), detections(3), detections(0))
    with pytest.raises(tw.Error, match="cannot join"):
        compiled.run(detections(1))


def test_no_detections_transposed_and_joined_are_never_read():
    nodes = """flat = Squeeze(column, second) p = Gather(boxes, flat) t = Transpose(p)
      u = Reshape(t, everything) y = Concat<axis = 0>(scores, u)"""
    check_runs(detector(nodes, everything=[-1]), detections(0), detections(2))


def test_a_long_model_after_many_unsure_axes_is_compiled_for_each_shape_rather_than_for_all():
    layers = " ".join(f"m{k} = Softmax(v{k}) v{k + 1} = Add(m{k}, v{k})" for k in range(12))
    model = of_any_rank(f"g (float[a, b, c, d] x) => (float[] v12) {{ v0 = Squeeze(x) {layers} }}")
    with pytest.raises(OpenInputsError):
        import_model(model)
    assert tw.compile(model).run({"x": randn(2, 1, 4, 5)})["v12"].shape == (2, 4, 5)
