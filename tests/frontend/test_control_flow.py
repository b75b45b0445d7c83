"""If, Loop and Scan, on a CPU and on a GPU."""

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, poisoned, randn
from small_models import assert_right

import tilewright as tw
from tilewright.frontend.onnx import import_model

F32, I64 = np.float32, np.int64


@pytest.fixture(params=["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def target(request):
    return request.param


class Inner(Builder):
    """A subgraph, whose names start with a prefix of their own."""

    def __init__(self, prefix, *examples):
        super().__init__()
        self.prefix = prefix
        self.parameters = [self.input(x, f"{prefix}.in{k}") for k, x in enumerate(examples)]
        for entry in self.graph.input:
            if entry.type.tensor_type.shape.dim:
                entry.type.tensor_type.ClearField("shape")

    def constant(self, value, name=None):
        return super().constant(value, f"{self.prefix}.c{len(self.graph.initializer)}")

    def node(self, op_type, *inputs, **attrs):
        return super().node(op_type, *inputs, name=f"{self.prefix}.n{len(self.graph.node)}", **attrs)

    def giving(self, *names):
        self.graph.output.extend(onnx.ValueInfoProto(name=self.node("Identity", name)) for name in names)
        return self.graph


def arm(prefix, op_type, *inputs, **attrs):
    inner = Inner(prefix)
    return inner.giving(inner.node(op_type, *inputs, **attrs))


def check(model, target, *feeds):
    compiled = poisoned(model, target=target)
    for arrays in feeds:
        assert_right(compiled, model, {x.name: np.asarray(a) for x, a in zip(compiled.inputs, arrays)})
    return compiled


def test_branches_may_differ_in_shape(target):
    b = Builder()
    x = b.input(randn(3, 4), dims=["n", 4])
    positive = b.node("Greater", b.node("ReduceSum", x, keepdims=0), F32(0))
    y = b.node(
        "If",
        positive,
        then_branch=arm("a", "Concat", x, x, axis=0),
        else_branch=arm("b", "MatMul", x, randn(4, 2)),
    )
    check(b.model(b.node("Softmax", y)), target, [abs(randn(3, 4))], [-abs(randn(5, 4))], [abs(randn(9, 4))])


def test_a_constant_condition_folds():
    b = Builder()
    x = b.input(randn(3))
    graph = import_model(
        b.model(b.node("If", False, then_branch=arm("a", "Neg", x), else_branch=arm("b", "Exp", x)))
    )
    assert ([node.op.__name__ for node in graph.nodes], graph.effects) == (["exp"], [])


def test_a_branch_that_cannot_work_fails_only_when_it_is_taken():
    b = Builder()
    x, which = b.input(randn(3)), b.input(True)
    compiled = poisoned(
        b.model(b.node("If", which, then_branch=arm("a", "Reshape", x, [2]), else_branch=arm("b", "Neg", x)))
    )
    np.testing.assert_array_equal(*compiled.run({"x0": randn(3), "x1": False}).values(), -randn(3))
    with pytest.raises(tw.InputError, match="cannot reshape"):
        compiled.run({"x0": randn(3), "x1": True})


def test_branches_of_different_ranks_are_compiled_for_the_shape_that_decides():
    b = Builder()
    x = b.input(randn(1, 3), dims=["n", 3])
    single = b.node("Equal", b.node("Gather", b.node("Shape", x), 0), 1)
    model = b.model(
        b.node("If", single, then_branch=arm("a", "Squeeze", x, [0]), else_branch=arm("b", "Neg", x))
    )
    compiled = tw.compile(model)
    for n in (1, 2):
        assert_right(compiled, model, {"x0": randn(n, 3)})


@pytest.mark.slow
def test_carried_values_grow_and_swap_until_the_data_says_stop(target):
    b = Builder()
    x, trips, going = b.input(randn(2), dims=["n"]), b.input(I64(0)), b.input(True)
    body = Inner("body", I64(0), True, *[randn(2)] * 3)
    step, _, grown, first, second = body.parameters
    longer = body.node("Concat", grown, body.node("Mul", x, body.node("Cast", step, to=1)), axis=0)
    total = body.node("ReduceSum", body.node("Abs", longer), keepdims=0)
    again = body.node("Less", total, F32(300))
    results = b.node(
        "Loop",
        trips,
        going,
        x,
        x,
        randn(3),
        outputs=5,
        body=body.giving(again, longer, second, first, total, x),
    )
    runs = [(randn(2), 5, True), (randn(7), 100, True), (randn(2), 1, True), (randn(3), 2**63 - 1, True)]
    compiled = check(b.model(*results), target, *runs)
    for trips, going in ((0, True), (-3, True), (4, False)):
        outputs = compiled.run({"x0": randn(2), "x1": trips, "x2": going}).values()
        assert [y.shape for y in outputs] == [(2,), (2,), (3,), (0,), (0, 2)]


@pytest.mark.slow
def test_nested_regions_read_values_of_every_graph_around_them(target):
    b = Builder()
    x = b.input(randn(1, 16, 5, 5), dims=[1, 16, "h", 5])
    outer_result = b.node("Conv", x, randn(16, 16, 3, 3) / 12, pads=[1] * 4)
    outer, inner = Inner("outer", I64(0), True, randn(1)), Inner("inner", I64(0), True, randn(1))
    even = inner.node(
        "Equal", inner.node("Mod", inner.node("Add", inner.parameters[0], outer.parameters[0]), 2), 0
    )
    convolved = arm("b", "Conv", inner.parameters[2], randn(16, 16, 1, 1) / 4)
    state = inner.node(
        "If", even, then_branch=arm("a", "Add", inner.parameters[2], outer_result), else_branch=convolved
    )
    state = outer.node(
        "Loop", outer.parameters[0], True, outer.parameters[2], body=inner.giving(inner.parameters[1], state)
    )
    y = b.node("Loop", 4, True, x, body=outer.giving(outer.parameters[1], outer.node("Tanh", state)))
    check(b.model(y), target, [randn(1, 16, 5, 5)], [randn(1, 16, 2, 5)])


def test_rows_that_change_shape_cannot_be_stacked(target):
    b = Builder()
    body = Inner("body", I64(0), True)
    row = body.node("Range", 0, body.node("Max", body.parameters[0], 2), 1)
    model = b.model(b.node("Loop", b.input(I64(3)), True, body=body.giving(body.parameters[1], row)))
    compiled = check(model, target, [3])
    with pytest.raises(tw.InputError, match="changes between trips"):
        compiled.run({"x0": 4})


def test_a_bad_index_in_any_trip_is_named(target):
    b = Builder()
    x, body = b.input(randn(4)), Inner("body", I64(0), True)
    picked = body.node("Gather", x, body.node("Gather", b.input(I64([0, 1, 2])), body.parameters[0]))
    model = b.model(b.node("Loop", 3, True, body=body.giving(body.parameters[1], picked)))
    compiled = check(model, target, [randn(4), [3, -4, 1]])
    with pytest.raises(tw.InputError, match=r"\(Loop\).*\(Gather\).*out of range"):
        compiled.run({"x0": randn(4), "x1": [0, 4, 1]})


def test_scan_follows_its_axes_and_directions(target):
    b = Builder()
    xs, ys = b.input(randn(3, 5), dims=[3, "steps"]), b.input(randn(5, 3), dims=["steps", 3])
    body = Inner("body", *[randn(3)] * 3)
    state = body.node("Add", body.node("Mul", *body.parameters[:2]), body.parameters[2])
    attrs = {"scan_input_axes": [1, 0], "scan_input_directions": [1, 0]}
    attrs |= {"scan_output_axes": [0, -1], "scan_output_directions": [0, 1]}
    graph = body.giving(state, state, body.node("Neg", state))
    model = b.model(*b.node("Scan", randn(3), xs, ys, outputs=3, body=graph, num_scan_inputs=2, **attrs))
    check(model, target, *([randn(3, n), randn(n, 3)] for n in (5, 1, 40)))


def test_a_long_chain_of_regions_needs_no_recursion():
    b = Builder()
    x, which = b.input(randn(2)), b.input(True)
    for k in range(400):
        x = b.node("If", which, then_branch=arm(f"a{k}", "Neg", x), else_branch=arm(f"b{k}", "Abs", x))
    compiled = tw.compile(b.model(x))
    np.testing.assert_array_equal(*compiled.run({"x0": randn(2), "x1": True}).values(), randn(2))
