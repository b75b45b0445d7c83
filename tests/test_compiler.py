"""The way from a graph to a program."""

import dataclasses
import gc
import inspect
import itertools
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiling import calls_of
from onnx_builder import Builder, randn
from small_models import classifier

import tilewright as tw
from tilewright import ops
from tilewright.compiler import compile_graph
from tilewright.driver import compile_program
from tilewright.frontend import open_model
from tilewright.graph.graph import Graph, Value
from tilewright.link import pack_constants
from tilewright.options import OptionKeywords, Options
from tilewright.spaces import Spaces
from tilewright.target import PortableC, parse_target

CPU = parse_target("cpu", threads=2)
STEPS = ["frontend", "graph", "select", "lower", "codegen", "link"]


def test_a_graph_that_no_file_held_compiles():
    x, weights = Value("x", (3, 20), "float32"), randn(20, 7)
    graph = Graph([x])
    graph.outputs.append(("y", graph.apply(ops.relu, graph.apply(ops.matmul, x, Value.of(weights)))))
    got = tw.Model(compile_graph(graph, CPU).engine()).run({"x": randn(3, 20)})["y"]
    np.testing.assert_allclose(got, np.maximum(randn(3, 20) @ weights, 0), atol=1e-5)


def package_of(frame):
    return frame.f_globals["__name__"].removeprefix("tilewright.").partition(".")[0]


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_a_convolution_is_handed_to_each_step_once(target, tmp_path):
    b = Builder()
    onnx.save(b.model(b.node("Conv", b.input(randn(1, 3, 9, 9)), randn(1, 3, 3, 3))), tmp_path / "m.onnx")
    device, entered = parse_target(target), []

    def trace(frame, event, _):
        is_written = frame.f_code.co_filename.endswith(".py")  # and not a dataclass's constructor
        is_step = event == "call" and is_written and package_of(frame) in STEPS
        if is_step and package_of(frame.f_back) in ("driver", "compiler", "backends"):
            entered.append(package_of(frame))

    kernels = len(calls_of(tmp_path / "m.onnx", device))  # its layouts are converted by kernels of their own
    sys.setprofile(trace)
    try:
        compile_program(tmp_path / "m.onnx", device)
    finally:
        sys.setprofile(None)
    steps = [package for package, _ in itertools.groupby(entered)]
    assert steps == ["frontend", "graph", "select", *["lower", "codegen"] * kernels, "link"]


def test_layers_that_are_alike_are_ranked_and_scheduled_once(monkeypatch):
    b, asked = Builder(), []
    x = b.input(randn(8, 32))
    for layer in range(6):
        x = b.node("Relu", b.node("MatMul", x, randn(32, 32) + layer))
    for name in ("candidates", "apply"):
        method = getattr(Spaces, name)
        monkeypatch.setattr(Spaces, name, lambda *a, n=name, m=method: asked.append(n) or m(*a))
    calls = calls_of(b.model(x), parse_target("llvm -mcpu=haswell", threads=2))
    # The first and the last differ from the rest in their layouts.
    assert (len(calls), len({call.kernel for call in calls})) == (6, 3)
    assert asked == ["candidates", "apply", "apply", "apply"]


def test_weights_that_a_pass_replaces_are_freed_before_packing(monkeypatch):
    b, weights, alive = Builder(), [], []
    y = b.node("Mul", b.node("Conv", b.input(randn(1, 8, 4, 4)), randn(8, 8, 1, 1)), randn(8, 1, 1))

    def imported():
        graph = open_model(b.model(y)).to_graph(None, None)
        weights.append(weakref.ref(graph.nodes[0].inputs[1]))
        return graph

    def pack(calls):
        gc.collect()
        alive.append(weights[0]() is not None)
        return pack_constants(calls)

    monkeypatch.setattr("tilewright.compiler.pack_constants", pack)
    compile_graph(imported(), CPU)
    assert alive == [False]


def test_a_warning_names_the_users_line_from_any_job(tmp_path):
    (records := tmp_path / "r.jsonl").touch()
    with pytest.warns(UserWarning, match="the model is untuned") as warned:
        tw.compile(classifier()[0], records=records)
        calls_of(classifier()[0], CPU, Options(records=records))
    assert [Path(x.filename).name for x in warned] == ["test_compiler.py", "compiling.py"]


def test_the_target_c_makes_no_llvm():
    calls = calls_of(classifier()[0], PortableC())
    assert {call.kernel.code.forms for call in calls} == {("loops", "source")}


@pytest.mark.parametrize("job", [tw.compile, tw.tune, tw.export])
def test_each_job_shows_every_option_and_refuses_others(job, tmp_path):
    shown = inspect.signature(job).parameters
    fields = {field.name: field.default for field in dataclasses.fields(Options) if field.name != "records"}
    assert {name: shown[name].default for name in OptionKeywords.__annotations__} == fields
    output = [tmp_path] if job is tw.export else []
    with pytest.raises(TypeError, match=rf"^{job.__name__}\(\) got .*winogard"):
        job(classifier()[0], *output, records=tmp_path / "r.jsonl", winogard=False)


def test_compiling_imports_no_tuner(tmp_path):
    onnx.save(classifier()[0], tmp_path / "m.onnx")
    (tmp_path / "r.jsonl").touch()
    script = """
import sys, warnings, tilewright as tw
warnings.simplefilter("ignore")
tw.compile("m.onnx", records="r.jsonl")
x = tw.te.placeholder((4,))
tw.build([x, tw.ops.relu(x)])
print([name for name in sys.modules if name.startswith(("tilewright.tuning", "tilewright.cluster"))])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
