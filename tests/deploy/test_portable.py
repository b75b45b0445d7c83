"""The target `c`: source that any C99 compiler builds with no warning, and that gives the model's answers."""

import os
import re
import sys
from pathlib import Path

import node_suite
import numpy as np
import onnx
import pytest
import quantised_models
from c_runner import SANITIZED, STRICT, check, run_static
from graph.test_quantised import assert_layers_are_right
from onnx_builder import Builder, randn, run_onnxruntime
from small_models import assert_close, classifier, decoder, embedding, running_sums

import tilewright as tw
from tilewright import te
from tilewright.deploy import portable_source
from tilewright.deploy.portable_source import static_program
from tilewright.options import Options

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
BUILDS = {"sanitized": ("clang-19", "-O0", *SANITIZED), "optimised": ("gcc", "-O2")}
NODE_TESTS = """if scan9_sum lstm_with_peepholes top_k scatternd_add cumsum_2d_axis_0 cast_FLOAT_to_FLOAT16
cast_FLOAT_to_FLOAT8E4M3FN bitshift_left_uint8 mod_mixed_sign_int64 qlinearconv layer_normalization_4d_axis1
maxpool_with_argmax_2d_precomputed_pads gridsample_bicubic nllloss_NCd1_ii where_example"""


def run_example(folder, arrays, like, build="sanitized", *flags):
    """The outputs, in the types and shapes of `like`."""
    compiler, *options = BUILDS[build]
    check(compiler, *STRICT, *options, *flags, *folder.glob("*.c"), "-lm", "-o", folder / "example")
    paths = [folder / f"{number}.bin" for number in range(len(arrays) + len(like))]
    for array, path in zip(arrays, paths):
        array.tofile(path)
    check(folder / "example", *paths, cwd="/")
    return [np.fromfile(path, x.dtype).reshape(x.shape) for path, x in zip(paths[len(arrays) :], like)]


def assert_exports_right(model, feeds, folder, build="sanitized", *flags, **options):
    tw.export(model, folder, **{"target": "c"} | options)
    expected = run_onnxruntime(model, feeds)
    assert_close(run_example(folder, [*feeds.values()], expected, build, *flags), expected)


def test_the_manual_exports_and_runs_a_network(tmp_path):
    page = (HERE.parent.parent / "docs" / "portable.md").read_text()
    blocks, (model, feeds) = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)), classifier()
    onnx.save(model, tmp_path / "model.onnx")
    feeds["image"].tofile(tmp_path / "input.bin")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    check("sh", "-ec", blocks["sh"], cwd=tmp_path, env=os.environ | {"PATH": path})
    assert_close([np.fromfile(tmp_path / "output.bin", "float32")[None]], run_onnxruntime(model, feeds))

    main = (
        "int main(void) { static float x[2304], y[10]; return classify(x, y) || classify(x, y) || !y[0]; }\n"
    )
    (tmp_path / "user.c").write_text(blocks["c"] + main)
    check("clang-19", *STRICT, *SANITIZED, "-Idist", "user.c", "dist/model.c", "-lm", cwd=tmp_path)
    check(tmp_path / "a.out")


def test_it_needs_no_compiler_and_calls_no_allocator_or_system(tmp_path, monkeypatch):
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(tmp_path))
        bare.setitem(sys.modules, "ziglang", None)
        tw.export(classifier()[0], tmp_path / "out", name="net", target="c")
    check("gcc", *STRICT, "-c", "net.c", cwd=tmp_path / "out")
    symbols = re.findall(r" ([A-Z]) (\w+)", check("nm", tmp_path / "out" / "net.o").decode())
    assert all(name.startswith("net_") for kind, name in symbols if kind != "U")
    allowed = r"mem\w+|str(len|cat|cpy)|v?snprintf|(fabs|sqrt)f|_GLOBAL_OFFSET_TABLE_|__stack_chk_fail"
    assert [name for kind, name in symbols if kind == "U" and not re.fullmatch(allowed, name)] == []


def test_large_weights_come_from_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(portable_source, "MOST_EMBEDDED_BYTES", 1000)
    assert_exports_right(*classifier(), tmp_path / "out", "optimised", target="c -mcpu=cortex-a72")
    assert not (tmp_path / "out" / "model_weights.h").exists()


def test_a_quantised_network_is_right_layer_by_layer():
    n = quantised_models.network(np.uint8)
    names = [layer.name for layer in n.answers]
    program = static_program(n.model(*names), "c", Options())
    (outputs,) = run_static([(program, [*n.feeds.values()])])
    assert_layers_are_right(n, dict(zip(names, outputs)) | n.feeds)


def test_dynamic_shapes_are_fixed_by_input_shapes(tmp_path):
    feeds = {"ids": np.int64([[3, 1, 4]]), "cache": randn(1, 0, 8)}
    shapes = {name: array.shape for name, array in feeds.items()}
    assert_exports_right(decoder(), feeds, tmp_path / "out", input_shapes=shapes)


def test_weights_of_every_type_are_built_in_exactly(tmp_path):
    b, tables = Builder(), [np.float32([np.inf, -np.inf, np.nan, -0.0, 1e-45, 3.4028235e38, 0.1])]
    tables += [np.float64([5e-324, 0.1, 1e308]), np.float16([0.1, np.inf]), np.array([True, False])]
    tables += [np.array([np.iinfo(t).min, np.iinfo(t).max], t) for t in ("int8", "int32", "int64", "uint64")]
    tables, ids = [np.resize(table, 7) for table in tables], b.input(np.arange(7), 'ids */ "??/ tw_')
    tw.export(b.model(*(b.node("Gather", table, ids) for table in tables)), tmp_path / "out", target="c")
    results = run_example(tmp_path / "out", [np.arange(7)], tables)
    assert [x.tobytes() for x in results] == [x.tobytes() for x in tables]


def test_a_kernel_exports_at_the_sizes_given(tmp_path):
    n, k = te.symbol("n"), te.reduce_axis(19, "k")
    a, b = te.placeholder((n, 19), "float32", "a"), te.placeholder((19, 23), "float32", "b")
    c = te.compute((n, 23), lambda i, j: te.sum(a[i, k] * b[k, j], over=k), "c")
    x, y = randn(5, 19), randn(19, 23)
    tw.export([a, b, c], tmp_path / "out", target="c", input_shapes={"a": x.shape})
    assert_close(run_example(tmp_path / "out", [x, y], [x @ y]), [x @ y])


def test_bad_calls_and_runs_at_once_give_statuses(tmp_path):
    (model, _), folder = embedding(), tmp_path / "out"
    tw.export(model, folder, target="c")
    check(
        "gcc",
        *STRICT,
        *SANITIZED,
        "-I.",
        HERE / "programs/portable_user.c",
        "model.c",
        "-lm",
        "-pthread",
        cwd=folder,
    )
    table = np.frombuffer(check(folder / "a.out", folder / "model.weights", timeout=120), "float32")
    assert (table[:12].reshape(3, 4) == run_onnxruntime(model, {"ids": np.arange(3)})[0]).all()


def test_a_spread_of_node_tests_is_right():
    cases, jobs, wanted = [node_suite.all_cases()[f"test_{name}"] for name in NODE_TESTS.split()], [], []
    for case in cases:
        inputs, expected = (
            [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
                for x in side
            ]
            for side in case.data_sets[0]
        )
        feeds = dict(zip((port.name for port in case.model.graph.input), inputs))
        values = {name: feeds[name] for name in ("k", "axis") if name in feeds}
        program = static_program(case.model, "c", Options(input_values=values))
        jobs.append((program, [feeds[spec.name] for spec in program.inputs]))
        wanted.append(expected)
    for case, outputs, expected in zip(cases, run_static(jobs), wanted):
        node_suite._compare(outputs, expected, case)


def counted():
    b = Builder()
    return b.model(b.node("NonZero", b.input(randn(5000)), name="hits"))


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (running_sums, {}, tw.UnsupportedError, "'rows' depends on 'steps'.*\n.*input_shapes for 'rows'"),
        (counted, {}, tw.UnsupportedError, "only static memory, but the size of 'hits:0'"),
        (counted, {"records": "records.jsonl"}, tw.InputError, "Leave them out"),
        (counted, {"target": "c -mattr=+avx2"}, tw.TargetError, "only -mcpu"),
        (counted, {"target": "c -mcpu=haswel"}, tw.TargetError, "Did you mean 'haswell'"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(tmp_path, make, options, error, message):
    with pytest.raises(error, match=message):
        tw.export(make(), tmp_path / "out", **{"target": "c"} | options)
    assert not list(tmp_path.iterdir())


def test_only_export_takes_the_target():
    with pytest.raises(tw.TargetError, match="tilewright export"):
        tw.compile(counted(), target="c")
