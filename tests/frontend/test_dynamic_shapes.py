"""One build serves every size: shape arithmetic, sizes from data, and what only a run can find wrong."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx_builder import Builder, poisoned, randn, run_onnxruntime
from small_models import assert_close, assert_right, classifier, decoder

import tilewright as tw
from tilewright.errors import OpenInputsError
from tilewright.frontend.onnx import import_model
from tilewright.graph.sizes import Symbol
from tilewright.runtime import engine_of

I64 = np.int64
END = 2**63 - 1


def check(model, *feeds, target="cpu"):
    """Each of `feeds` lists the inputs in order."""
    compiled = poisoned(model, target=target)
    for arrays in feeds:
        assert_right(compiled, model, {x.name: np.asarray(a) for x, a in zip(compiled.inputs, arrays)})
    return compiled


def open_node(op_type, dims, *arguments, **attrs):
    """A float input of these dimensions, and other inputs that are fed if they are arrays."""
    b = Builder()
    x = b.input(np.float32(0), dims=dims)
    results = b.node(
        op_type, x, *(b.input(a) if isinstance(a, np.ndarray) else a for a in arguments), **attrs
    )
    return b.model(*np.atleast_1d(results).tolist())


def pair(op_type, first, second, **attrs):
    b = Builder()
    return b.model(b.node(op_type, *(b.input(np.float32(0), dims=d) for d in (first, second)), **attrs))


def test_shape_arithmetic_leaves_no_kernel_and_nothing_to_test():
    b = Builder()
    x = b.input(randn(2, 5, 8), dims=["batch", "length", 8])
    narrow = b.node("Cast", b.node("Shape", x), to=TensorProto.INT32)
    wide = b.node("Cast", narrow, to=TensorProto.INT64)
    width = b.node("Div", b.node("Gather", wide, [2]), [4])
    heads = b.node("Reshape", x, b.node("Concat", b.node("Slice", wide, [0], [-1]), [-1], width, axis=0))
    asked = b.node("Concat", b.node("Shape", x, end=2), [-1, -1], axis=0)
    shape = b.node("Where", b.node("Equal", asked, [-1]), [1], asked)
    model = b.model(b.node("Add", heads, b.node("Expand", randn(1, 1, 4, 1), shape)))
    graph = import_model(model)
    assert [node.op.__name__ for node in graph.nodes] == ["reshape", "broadcast_to", "add"]
    assert all("int32" in effect.message for effect in graph.effects)
    compiled = check(model, [randn(2, 5, 8)], [randn(1, 1, 8)], [randn(3, 17, 8)])
    assert compiled.outputs[0].shape == ("batch", "length", 4, 2)


def test_a_power_of_a_size_in_int32_need_only_fit_as_a_whole():
    b = Builder()
    sizes = b.node("Cast", b.node("Shape", b.input(randn(2, 3), dims=["n", "m"])), to=TensorProto.INT32)
    check(b.model(b.node("Pow", sizes, np.int32([2, 5]))), [randn(900, 7)], [randn(3, 50)])


def test_sizes_are_also_data():
    b = Builder()
    x = b.input(randn(2, 3), dims=["rows", "columns"])
    count = b.node("Cast", b.node("Size", x), to=TensorProto.FLOAT)
    positions = b.node("Range", I64(1), b.node("Gather", b.node("Shape", x), 1), I64(2))
    ones = b.node("ConstantOfShape", b.node("Shape", x), value=numpy_helper.from_array(I64([7])))
    model = b.model(b.node("Div", x, b.node("Sqrt", count)), b.node("Shape", x), positions, ones)
    check(model, [randn(2, 3)], [randn(1, 1)], [randn(5, 20)], [randn(4, 0)])


@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_either_of_two_symbols_may_be_the_one_that_broadcasts(target):
    shapes = [((3, 5), (3, 5)), ((1, 5), (3, 1)), ((3, 1), (1, 19)), ((0, 1), (1, 2))]
    model = pair("Sub", ["a", "b"], ["c", "d"])
    compiled = check(model, *([randn(*s), randn(*t) + 1] for s, t in shapes), target=target)
    with pytest.raises(tw.InputError, match=r"'n0' \(Sub\).*do not broadcast.*a is 2, b is 5, c is 3"):
        compiled.run({"x0": randn(2, 5), "x1": randn(3, 5)})
    assert_right(compiled, model, {"x0": randn(2, 5), "x1": randn(1, 1)})


@pytest.mark.parametrize(
    ("model", "good", "bad", "message"),
    [
        (
            pair("MatMul", ["a", 2, "k"], ["b", "j", 3]),
            [(1, 2, 5), (4, 5, 3)],
            [(1, 2, 5), (4, 6, 3)],
            "must be",
        ),
        (pair("Concat", ["a", "b"], ["c", "d"], axis=1), [(2, 0), (2, 3)], [(2, 1), (1, 3)], "must be"),
        (pair("Add", ["a"], [4]), [(1,), (4,)], [(3,), (4,)], "do not broadcast"),
        (pair("Add", ["n"], ["n"]), [(3,), (3,)], [(3,), (1,)], "'n' is 3 in the input 'x0' but 1 in 'x1'"),
        (open_node("Reshape", ["a", "b"], [4, -1]), [(2, 6)], [(3, 3)], "cannot reshape"),
        (open_node("Squeeze", ["a", 2], [0]), [(1, 2)], [(2, 2)], "not all of size 1"),
        (open_node("Gather", ["a"], 3), [(4,)], [(3,)], "out of range"),
        (open_node("Split", ["a"], [2, 3], outputs=2), [(5,)], [(6,)], "cannot split"),
        (open_node("Pad", ["a"], [-3, 0]), [(4,)], [(2,)], "remove more"),
        (pair("Conv", [1, "c", "w"], [2, 3, 4]), [(1, 3, 4), (2, 3, 4)], [(1, 2, 4), (2, 3, 4)], "must be"),
        (open_node("Relu", ["a", 2]), [(3, 2)], [(3, 3)], r"compiled for \[a, 2\]"),
    ],
)
def test_sizes_that_do_not_fit_fail_one_run_and_no_more(model, good, bad, message):
    compiled = poisoned(model)
    good, bad = ({f"x{k}": randn(*shape) for k, shape in enumerate(shapes)} for shapes in (good, bad))
    with pytest.raises(tw.InputError, match=message):
        compiled.run(bad)
    assert_right(compiled, model, good)


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMax", "Softmax"])
def test_an_axis_may_turn_out_empty(op_type):
    model = open_node(op_type, ["a", "b"], *[[1]] * op_type.startswith("Reduce"))
    compiled = poisoned(model)
    for x in (randn(3, 0), randn(0, 3), randn(3, 21)):
        np.testing.assert_allclose(
            *compiled.run({"x0": x}).values(), *run_onnxruntime(model, {"x0": x}), 1e-4
        )


def test_a_product_over_nothing_is_zero():
    compiled = poisoned(pair("MatMul", ["m", "k"], ["k", "n"]))
    compiled.run({"x0": randn(7, 300), "x1": randn(300, 40)})
    np.testing.assert_array_equal(*compiled.run({"x0": randn(7, 0), "x1": randn(0, 40)}).values(), 0)


BOUNDS = [(0, END, 1), (-2, END, 1), (1, -1, 2), (-1, -END, -1), (9, 0, -3), (-9, -9, -1), (0, 2**31 - 1, 3)]


@pytest.mark.parametrize(("start", "end", "step"), BOUNDS)
def test_slices_of_a_symbolic_axis(start, end, step):
    check(open_node("Slice", ["n"], [start], [end], [0], [step]), *([randn(n)] for n in (1, 2, 5, 12)))


@pytest.mark.parametrize(
    ("op_type", "fixed", "runs"),
    [
        ("Reshape", [], [[[4, 3, 2]], [[0, -1, 2]], [[-1, 0, 0]], [[1, 1, 24]]]),
        ("Expand", [], [[[2, 1, 1, 1]], [[1, 2, 3, 4]], [[0, 1, 3, 1]]]),
        ("Tile", [], [[[1, 2, 3]], [[2, 0, 1]]]),
        ("Pad", [], [[[1, 0, 2, 0, 3, 1]], [[0, -1, 1, 0, 2, -3]]]),
        ("Trilu", [], [[1], [-1], [END]]),
        ("Slice", [[2]], [[[start], [end], [step]] for start, end, step in BOUNDS]),
    ],
)
@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_arguments_may_come_at_run_time(op_type, fixed, runs, target):
    arguments = [np.array(a) for a in runs[0]]
    model = open_node(op_type, [2, 3, 4], *arguments[:2], *fixed, *arguments[2:])
    check(model, *([randn(2, 3, 4), *run] for run in runs), target=target)


@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_size_from_data_in_the_middle_of_a_model(target):
    b = Builder()
    x = b.input(randn(9, 4), dims=["n", 4])
    count = b.node(
        "ReduceSum", b.node("Cast", b.node("Greater", b.node("Gather", x, 0, axis=1), np.float32(0)), to=7)
    )
    rows = b.node("MatMul", b.node("Slice", x, [0], count), randn(4, 6))
    steps = b.node("Range", np.float32(0), b.node("Cast", b.node("Squeeze", count), to=1), np.float32(0.5))
    model = b.model(b.node("Reshape", rows, [-1, 3]), steps)
    check(model, [randn(9, 4)], [-abs(randn(3, 4))], [abs(randn(40, 4))], [randn(9, 4)], target=target)


@pytest.mark.parametrize(
    ("op_type", "argument", "error", "message"),
    [
        ("Reshape", [5, -1], tw.InputError, "cannot reshape"),
        ("Reshape", [-1, -1], tw.InputError, "cannot reshape"),
        ("Reshape", [-2, -3], tw.InputError, "cannot reshape"),
        ("Reshape", [2**32, 2**32], tw.InputError, "cannot reshape"),
        ("Expand", [4, 3], tw.InputError, "do not broadcast"),
        ("Tile", [1, -1], tw.InputError, "repeats"),
        ("Tile", [2**31, 2**31], tw.Error, "out of memory"),
        ("Tile", [END, 1], tw.Error, "out of memory"),
    ],
)
def test_a_bad_argument_at_run_time_is_named(op_type, argument, error, message):
    compiled = poisoned(model := open_node(op_type, [2, 3], I64([2, 3])))
    with pytest.raises(error, match=message):
        compiled.run({"x0": randn(2, 3), "x1": I64(argument)})
    assert_right(compiled, model, {"x0": randn(2, 3), "x1": I64([2, 3])})


def test_what_decides_a_rank_is_asked_for_by_name():
    b = Builder()
    x, axes = b.input(randn(2, 3), dims=["n", 3]), b.input(I64([0]), "axes")
    model = b.model(b.node("Unsqueeze", x, b.node("Neg", axes)), b.node("Squeeze", x))
    with pytest.raises(OpenInputsError) as caught:
        import_model(model)
    assert (caught.value.values, caught.value.shapes) == (("axes",), ())
    graph = import_model(model, {"x0": (1, 3)}, {"axes": I64([1])})
    assert [value.shape for _, value in graph.outputs] == [(1, 3, 1), (3,)]


def test_a_convolutional_network_takes_any_batch_and_image():
    model, _ = classifier("batch")
    for axis, name in ((2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    check(model, *([randn(n, 16, h, w)] for n, h, w in ((1, 12, 12), (3, 2, 33), (2, 25, 7), (1, 12, 12))))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
def test_a_saved_decoder_fills_an_empty_cache_and_then_extends_it(target, tmp_path, monkeypatch):
    tw.compile(model := decoder(), target=target).save(tmp_path / "m.tw")
    monkeypatch.setattr("tilewright.codegen.function.Emitter", None)
    loaded, cache = tw.load(tmp_path / "m.tw"), randn(2, 0, 8)
    assert [x.shape for x in loaded.outputs] == [("batch", "length", 8), ("batch", "length + past", 8)]
    for length in (5, 1, 1, 20, 1):
        feeds = {"ids": np.arange(2 * length).reshape(2, length) % 10, "cache": cache}
        scores, cache = loaded.run(feeds).values()
        assert_close([scores, cache], run_onnxruntime(model, feeds))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shapes", [None, {"x0": (40, 32)}])
def test_records_apply_to_a_dynamic_model_however_it_was_tuned(shapes, tmp_path):
    b = Builder()
    model = b.model(b.node("MatMul", b.input(randn(3, 32), dims=["rows", 32]), randn(32, 48)))
    tw.tune(model, records=tmp_path / "r.jsonl", trials=2, input_shapes=shapes, quiet=True)
    assert_right(tw.compile(model, records=tmp_path / "r.jsonl"), model, b.feeds)


def test_memory_is_kept_between_runs_and_is_each_threads_own():
    compiled = poisoned(open_node("Softmax", ["n", 5]))
    compiled.run({"x0": randn(900, 5)})
    (workspace,) = engine_of(compiled).executable._idle
    blocks = bytes(workspace._blocks)
    compiled.run({"x0": randn(30, 5)})
    assert bytes(workspace._blocks) == blocks and any(blocks)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: compiled.run({"x0": randn(n, 5)})["n0:0"], range(0, 4000, 97)))
    for y in results:
        powers = np.exp(randn(*y.shape))
        np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), 1e-5)


@pytest.mark.slow
def test_a_gpu_multiplies_rows_whose_count_falls_as_a_size_grows():
    b = Builder()
    x = b.input(randn(3, 16), dims=["n", 16])
    rows = b.node("Slice", b.input(randn(17, 16)), b.node("Shape", x, end=1), [17])
    model = b.model(b.node("MatMul", rows, b.node("Transpose", x)))
    assert_right(tw.compile(model, target="opencl"), model, b.feeds)


def test_what_a_run_has_tested_simplifies_later_sizes():
    b = Builder()
    x = b.node("Conv", b.input(randn(1, 2, 3), dims=[1, 2, "n"]), randn(2, 2, 1))  # so n is at least 1
    n = b.node("Shape", x, start=2)
    spare = b.node("Sub", n, [1])
    wide = b.node("Pad", x, b.node("Concat", [0, 0], spare, [0, 0, 0], axis=0))
    y = b.node("Add", x, b.node("Slice", wide, spare, [END], [2]))
    squares = b.node("Mul", n, b.node("Shape", wide, start=2))
    outer = b.node("MatMul", b.node("Transpose", y, perm=[0, 2, 1]), wide)
    model = b.model(b.node("Reshape", outer, b.node("Concat", [1], squares, axis=0)))
    assert not [effect for effect in import_model(model).effects if isinstance(effect, Symbol)]
    check(model, [randn(1, 2, 1)], [randn(1, 2, 2)], [randn(1, 2, 19)])


def test_repeated_nodes_share_their_work_and_their_sizes():
    b = Builder()
    x = b.input(randn(9), dims=["n"])
    masks = [b.node("Greater", x, np.float32(limit)) for limit in (0, 0, 1)]
    first, again, other = (b.node("Compress", x, mask) for mask in masks)
    model = b.model(b.node("Add", first, again), first, again, other)
    assert sum(isinstance(effect, Symbol) for effect in import_model(model).effects) == 2
    check(model, [randn(9)], [randn(40)])


def test_repeated_random_nodes_draw_their_own_numbers():
    b = Builder()
    x = b.input(randn(9), dims=["n"])
    first, second = tw.compile(b.model(*(b.node("RandomNormalLike", x) for _ in "ab"))).run(b.feeds).values()
    assert (first != second).all()


def test_a_size_from_data_goes_by_a_plain_name():
    b = Builder()
    model = b.model(b.node("ConstantOfShape", b.input(I64([3]), "the/shape")))
    assert tw.compile(model).outputs[0].shape == ("the/shape[0]",)
