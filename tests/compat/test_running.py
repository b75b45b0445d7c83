"""Building, calling, timing and saving, and what the face lacks."""

import importlib
import re
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from small_models import classifier

import tilewright as tw
from tilewright.compat import tvm
from tilewright.compat.tvm import te

A, B = te.placeholder((16,), name="A"), te.placeholder((16,), name="B")
C = te.compute((16,), lambda i: A[i] - B[i], name="C")


def test_a_kernel_is_called_timed_and_read(whole):
    target = tvm.target.Target(target="llvm", host="llvm")
    with tvm.transform.PassContext(opt_level=3):
        function = tvm.build(te.create_schedule(C.op), [A, B, C], target, name="subtract")
    device = tvm.device(target.kind.name, 0)
    a, b, c = (tvm.nd.array(whole(16), device) for _ in range(3))
    function(a, b, c)
    tvm.testing.assert_allclose(c.numpy(), a.numpy() - b.asnumpy())
    timing = function.time_evaluator(function.entry_name, device, number=2, repeat=3, min_repeat_ms=1)(
        a, b, c
    )
    assert len(timing.results) == 3 and 0 < timing.min <= timing.mean <= timing.max
    assert function.entry_name == "subtract" and not function.imported_modules
    assert "fsub" in function.get_source() and "sub" in function.get_source("asm")
    with pytest.raises(tw.InputError, match=r"3 arguments \(A, B, C\), not 2"):
        function(a, b)
    with pytest.raises(tw.InputError, match="'C'"):
        function(a, b, tvm.nd.empty((8,)))


def test_a_kernel_for_another_cpu_gives_its_source():
    target = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]})
    assert ".4s" in tvm.build(te.create_prim_func([A, B, C]), target).get_source("asm")


def test_arguments_keep_their_order_in_a_file(whole):
    folder = tvm.contrib.utils.tempdir()
    tvm.build(te.create_schedule(C.op), [B, C, A]).export_library(folder.relpath("kernel.so"))
    loaded = tvm.runtime.load_module(folder.relpath("kernel.so"))
    a, b, c = (tvm.nd.array(whole(16)) for _ in range(3))
    loaded(b, c, a)
    assert_array_equal(c.numpy(), a.numpy() - b.numpy())
    assert loaded.time_evaluator(loaded.entry_name, tvm.cpu())(b, c, a).mean > 0
    with pytest.raises(tw.InputError, match="cannot go into"):
        loaded(b, tvm.nd.empty((16,), "int32"), a)


def test_variables_can_be_arguments(whole):
    n, alpha = te.var("n"), te.var("alpha", "float32")
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: alpha * x[i])
    function = tvm.build(te.create_schedule(y.op), [n, alpha, x, y])
    function(5, 1.5, data := whole(5), found := np.empty_like(data))
    assert_array_equal(found, 1.5 * data)
    with pytest.raises(tw.InputError, match="n is 4"):
        function(4, 1.5, data, found)


def test_a_module_holds_several_functions(whole):
    functions = {"less": te.create_prim_func([A, B, C]), "more": te.create_prim_func([A, B, A + B])}
    module = tvm.compile(tvm.IRModule(functions))
    module["more"](a := whole(16), b := whole(16), c := np.empty_like(a))
    assert_array_equal(c, a + b)


def test_arrays_are_copied_but_dlpack_shares():
    source = np.arange(4.0)
    copied, shared = tvm.nd.array(source), tvm.nd.from_dlpack(source)
    source[0] = 9
    assert (copied.numpy()[0], np.from_dlpack(shared)[0], copied.dtype) == (0, 9, "float64")


@pytest.mark.parametrize(
    "name",
    [
        *("te.schedule", "te.tensor", "tir.schedule", "ir.module", "runtime.ndarray", "contrib.utils"),
        *("topi.nn", "topi.utils", "topi.x86", "autotvm.task.space", "meta_schedule.tir_integration"),
        *("relay", "relay.testing", "script.tir", "auto_scheduler", "contrib.graph_executor"),
    ],
)
def test_dotted_names_import(name):
    found = tvm
    for part in name.split("."):
        found = getattr(found, part)
    assert importlib.import_module(f"tilewright.compat.tvm.{name}") is found


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: tvm.relay.nn, "tw.compile"),
        (lambda: tvm.relay.frontend.from_keras, "ONNX"),
        (lambda: tvm.relax.BlockBuilder, "tw.compile"),
        (lambda: tvm.script.tir.prim_func, "te.compute"),
        (lambda: tvm.auto_scheduler.RPCRunner, "tw.tune"),
        (lambda: tvm.meta_schedule.schedule_rule, "tw.tune"),
        (lambda: te.scan, "te.compute"),
        (lambda: te.decl_tensor_intrin, "tw.Schedule.tensorize"),
        (lambda: tvm.target.mali, "docs/targets.md"),
        (lambda: tvm.build(te.create_schedule(C.op), [A, B, C], binds={A: None}), "row-major"),
    ],
)
def test_what_is_lacking_points_to_the_native_way(use, advice):
    with pytest.raises(tw.UnsupportedError, match=advice):
        use()


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("contrib", "cblas", "no other library"),
        ("contrib.cudnn", "conv_forward", "no other library"),
        ("te", "extern", "te.compute"),
        ("runtime", "profiler_vm", "tvm.build"),
        ("relax.frontend", "nn", "tw.compile"),
        ("micro.testing.utils", "get_target", "docs/tvm.md"),
        ("script.parser", "ir_module", "te.compute"),
    ],
)
def test_what_is_lacking_is_imported_and_refused_at_its_use(module, name, advice):
    exec(f"from tilewright.compat.tvm.{module} import {name} as lacking", names := {})
    for use in (lambda: names["lacking"](), lambda: names["lacking"].anything):
        with pytest.raises(tw.UnsupportedError, match=advice):
            use()


def test_lowering_finds_the_arguments_that_are_left_out():
    s = te.create_schedule(C.op)
    s[C].split(C.op.axis[0], 4)
    assert str(tvm.lower(s, [A], simple_mode=True)) == str(tvm.lower(s, [A, B, C]))


def test_a_download_is_kept_where_tvm_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_DATA_ROOT_PATH", str(tmp_path))
    (source := tmp_path / "source").write_text("first")
    fetch = partial(tvm.contrib.download.download_testdata, source.as_uri(), "labels.txt", module="data")
    assert fetch() == str(tmp_path / "data/labels.txt")
    source.write_text("second")
    assert [Path(fetch(overwrite=again)).read_text() for again in (False, True)] == ["first", "second"]


def test_cuda_with_no_device_is_the_oldest_architecture(monkeypatch):
    monkeypatch.setattr(tvm.target, "find_devices", Mock(side_effect=tw.TargetError("no driver")))
    with pytest.warns(UserWarning, match="no CUDA device"):
        assert tvm.target.cuda().arch == "sm_75"


def test_a_script_can_probe_for_features():
    assert not hasattr(te, "hybrid") and not tvm.device("vulkan").exist and tvm.testing.device_enabled("llvm")


def test_settings_that_do_nothing_are_named():
    with pytest.warns(UserWarning, match="does not use config"):
        tvm.transform.PassContext(config={"tir.disable_vectorize": True})
    with pytest.warns(UserWarning, match="'layout_free_buffers' has no effect"):
        te.create_prim_func([A, B, C]).with_attr("layout_free_buffers", [1])


@pytest.mark.slow
def test_the_page_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tvm.md").read_text()
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier()[0], "model.onnx")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
