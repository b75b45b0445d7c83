"""Each runtime runs what the compiler makes of an ONNX model."""

import contextlib

import numpy as np
import pytest
from fake_drivers import fake_driver
from onnx_builder import Builder, randn
from small_models import assert_right, classifier, embedding

import tilewright as tw
from tilewright.runtime import engine_of
from tilewright.runtime.gpu.program import Interpreter
from tilewright.runtime.model import profile_once

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cuda", "rocm", "metal", "opencl"])
def kind(request):
    with contextlib.nullcontext() if request.param == "opencl" else fake_driver(request.param):
        yield request.param


def test_a_classifier_is_right_after_saving_and_loading(kind, tmp_path):
    model, feeds = classifier()
    tw.compile(model, target=kind).save(tmp_path / "m.tw")
    assert_right(tw.load(tmp_path / "m.tw"), model, feeds)


def test_an_index_out_of_range_fails_one_run_and_no_more(kind):
    model, feeds = embedding()
    compiled = tw.compile(model, target=kind)
    with pytest.raises(tw.InputError, match="lookup"):
        compiled.run({"ids": np.array([0, 10, 1])})
    assert_right(compiled, model, feeds)


def test_dynamic_shapes_grow_shrink_and_return(kind):
    b = Builder()
    x = b.input(randn(1, 3), dims=["n", 3])
    model = b.model(
        b.node(
            "Concat", b.node("Relu", x), b.node("Compress", x, b.input([True], dims=["n"]), axis=0), axis=0
        )
    )
    compiled = tw.compile(model, target=kind)
    for n in (2, 300, 1, 2):
        assert_right(compiled, model, {"x0": randn(n, 3), "x1": np.arange(n) % 3 == 1})


def test_a_fixed_model_interprets_its_script_once_and_is_then_one_graph(monkeypatch):
    model, feeds = classifier()
    with fake_driver("cuda") as gpu:
        compiled = tw.compile(model, target="cuda")
        assert_right(compiled, model, feeds)
        monkeypatch.setattr(Interpreter, "run", lambda *_: pytest.fail("interpreted again"))
        held = set(gpu.live)
        assert_right(compiled, model, feeds)
        assert set(gpu.live) == held
        assert [*map(len, gpu.api.graphs)] == [len(engine_of(compiled).program.fixed_launches)]


def test_profiling_again_makes_no_new_graphs():
    model, feeds = classifier()
    with fake_driver("cuda") as gpu:
        compiled = tw.compile(model, target="cuda")
        first, graphs = profile_once(compiled, feeds), len(gpu.api.graphs)
        assert [k.operations for k in profile_once(compiled, feeds)] == [k.operations for k in first]
        assert len(gpu.api.graphs) == graphs
        assert_right(compiled, model, feeds)


def test_a_new_size_updates_the_graph_and_makes_nothing():
    b = Builder()
    model = b.model(b.node("Relu", b.input(randn(1), dims=["n"])), b.node("Neg", b.input(randn(4))))
    with fake_driver("cuda") as gpu:
        compiled = tw.compile(model, target="cuda")
        assert_right(compiled, model, {"x0": randn(99), "x1": randn(4)})
        held = set(gpu.live)
        for n in (5, 5, *range(6, 20)):
            assert_right(compiled, model, {"x0": randn(n), "x1": randn(4)})
        assert (set(gpu.live), gpu.api.graphs, gpu.api.updates) == (held, [[False, False]], 15)
        assert_right(compiled, model, {"x0": randn(500), "x1": randn(4)})
        assert [gpu.live[x].sort for x in set(gpu.live) - held] == ["buffer"] * 2  # only those that grew
        assert (len(gpu.live), len(gpu.api.graphs)) == (len(held), 1)


def test_a_grid_beyond_the_device_is_refused_in_the_run_that_needs_it():
    b = Builder()
    model = b.model(b.node("Relu", b.input(randn(1), dims=["n"])))
    with fake_driver("cuda", max_grid=(50, 50, 50)):
        compiled = tw.compile(model, target="cuda")
        with pytest.raises(tw.InputError, match="blocks along x"):
            compiled.run({"x0": randn(10**6)})
        assert_right(compiled, model, {"x0": randn(9)})


def test_the_depth_of_a_product_may_be_symbolic_and_empty():
    b = Builder()
    y = b.node("MatMul", b.input(randn(1), "a", [40, "k"]), b.input(randn(1), "b", ["k", 48]))
    compiled = tw.compile(b.model(y), target="opencl")
    for k in (5, 0, 19):
        left, right = randn(40, k), randn(k, 48)
        np.testing.assert_allclose(compiled.run({"a": left, "b": right})[y], left @ right, atol=1e-5)
