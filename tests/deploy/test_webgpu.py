"""Whole models on the target `webgpu`: through wgpu, and exported, in Chromium. Software adapters will do."""

import json
import sys

import numpy as np
import pytest
from deploy.test_web import mixed
from graph.test_quantised import assert_layers_are_right
from onnx_builder import parsed, randn, run_onnxruntime
from quantised_models import network
from small_models import assert_close, assert_right, classifier, decoder
from web import in_chromium, in_node, run_exported

import tilewright as tw
from tilewright.cli import main
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

FLAGS = ["--enable-unsafe-webgpu"]  # which allows SwiftShader


def attention():
    return decoder(), {"ids": np.arange(10).reshape(2, 5), "cache": randn(2, 3, 8)}


def sizes_from_data():
    """The host reads floats and a flag, and works out a length from them."""
    model = parsed(
        """g (float start, float stop, bool flag, int8[n] bytes) => (y, sorted) {
            other = Not(flag)  steps = Range(start, stop, step)
            y = If(other) <then_branch = a () => (float[?] r) { r = Sin(steps) },
                           else_branch = b () => (float[?] s) { s = Neg(steps) }>
            sorted = Unique(bytes) }""",
        step=np.array(-0.25, "float32"),
    )
    feeds = {"start": np.array(2, "float32"), "stop": np.array(-1.1, "float32")}
    return model, feeds | {"flag": np.array(False), "bytes": np.int8([9, -50, 3, 9, 77])}


@pytest.mark.parametrize("make", [classifier, attention, mixed, sizes_from_data])
def test_a_model_is_right_through_wgpu_and_in_chromium(make, tmp_path):
    model, feeds = make()
    tw.compile(model, target="webgpu").save(saved := tmp_path / "model.tw")
    assert_right(tw.load(saved), model, feeds)
    assert main(["export", str(saved), "--platform", "web", "--output", str(tmp_path / "dist")]) == 0
    got, device, _ = run_exported(in_chromium, tmp_path / "dist", feeds, flags=FLAGS)
    assert device.startswith("WebGPU")
    assert_close(got.values(), run_onnxruntime(model, feeds))


def test_each_layer_of_a_quantised_network_is_right():
    n = network(np.int8)
    found = tw.compile(n.model(*(layer.name for layer in n.answers)), target="webgpu").run(n.feeds)
    assert_layers_are_right(n, dict(zip([layer.name for layer in n.answers], found.values())) | n.feeds)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = parsed(
        "g (int64[n] ids, int64[1] count) => (y, z) { y = Gather(table, ids)  z = ConstantOfShape(count) }",
        table=np.float32([5, 6, 7]),
    )
    tw.export(model, folder := tmp_path_factory.mktemp("webgpu"), platform="web", target="webgpu")
    return folder


def test_a_run_that_fails_says_why_and_leaves_the_model_usable(exported):
    runs = [([2, 0], 1), ([2**32], 1), ([0], 2**31), ([0], -1), ([], 0), ([1, 1, 0, 2, -1], 20_000_000)]
    said = in_chromium(
        exported,
        f"""const model = await load(), said = [];
        const longs = (numbers) => ({{ data: BigInt64Array.from(numbers, BigInt), dims: [numbers.length] }});
        for (const [ids, count] of {json.dumps(runs)}) {{
            const running = model.run({{ ids: longs(ids), count: longs([count]) }});
            said.push(await running.then(({{ y, z }}) => `${{y.data}}/${{z.dims}}`, (x) => x.message));
        }}
        return said;""",
        flags=FLAGS,
    )
    expected = ["7,5/1", "out of range", "this WebGPU device allows", "negative", "/0", "6,6,5,7,7/20000000"]
    assert [text for part, text in zip(expected, said, strict=True) if part not in text] == []


def test_a_loop_that_the_adapter_cuts_short_is_an_error():
    model = tw.compile(parsed("g (int32[n] x) => (y) { y = CumSum(x, a) }", a=np.array(0)), target="webgpu")
    if "llvmpipe" in parse_target("webgpu").name:
        with pytest.raises(tw.TargetError, match="65,535 steps"):
            model.run({"x": np.ones(70_000, "int32")})
    np.testing.assert_array_equal(model.run({"x": np.ones(60_000, "int32")})["y"], np.arange(60_000) + 1)


def test_a_missing_webgpu_is_named(exported, monkeypatch):
    attempt = "return load().catch((error) => error.message);"
    assert "there is no navigator.gpu" in in_node(exported, attempt)
    assert "finds no adapter" in in_chromium(
        exported, f"navigator.gpu.requestAdapter = async () => null; {attempt}"
    )
    monkeypatch.setitem(sys.modules, "wgpu", None)
    monkeypatch.delitem(sys.modules, "tilewright.runtime.gpu.webgpu", raising=False)
    model, feeds = classifier()
    with pytest.raises(tw.TargetError, match=r"lacks a Python package.*wgpu"):
        tw.compile(model, target="webgpu").run(feeds)


def test_it_is_exported_only_for_the_web(tmp_path):
    model = parsed("g (float[2] x) => (y) { y = Neg(x) }")
    for options, message in (({}, "only for the platform 'web'"), ({"frozen": True}, "can be frozen")):
        with pytest.raises(tw.TargetError, match=message):
            tw.export(model, tmp_path, target="webgpu", **options)
