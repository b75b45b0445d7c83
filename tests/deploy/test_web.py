"""An export for the web, and the target `wasm`, in Node.js and in Chromium."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx_builder import assert_same, parsed, randn, run_onnxruntime
from small_models import assert_right, classifier, convolution
from web import in_chromium, in_node, run_exported

import tilewright as tw
from tilewright.cli import main
from tilewright.driver import compile_program
from tilewright.runtime import Model, available_threads
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

ODD = '</script><img src=x onerror=alert(1)>"`${1}\\*/\u2028'
THREADS = min(available_threads(), 2)


def mixed():
    """With dynamic shapes, a check, a loop, a size from data, and names that must stay text."""
    model = parsed(
        """g (float[n, 64] x, int64[n] ids, int64 trips) => (y, kept) {
            e = Gather(table, ids)  s = Add(x, e)
            y = Loop(trips, , s) <body = step (int64 i, bool c, float[n, 64] h) => (bool d, float[n, 64] r) {
                d = Identity(c)  p = MatMul(h, w)  r = Tanh(p) }>
            positive = Greater(x, zero)  kept = NonZero(positive) }""",
        table=randn(9, 64),
        w=randn(64, 64) / 8,
        zero=np.zeros((), np.float32),
    )
    model.graph.input[0].name = model.graph.node[1].input[0] = model.graph.node[3].input[0] = ODD
    model.graph.output[1].name = model.graph.node[4].output[0] = "__proto__"
    return model, {ODD: randn(700, 64), "ids": np.arange(700) % 9, "trips": np.array(3)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    tw.export(mixed()[0], folder := tmp_path_factory.mktemp("web"), platform="web", threads=2)
    return folder


@pytest.mark.parametrize(
    ("host", "keywords", "threads"),
    [(in_node, {}, THREADS), (in_chromium, {}, THREADS), (in_chromium, {"isolated": False}, 1)],
    ids=["node", "isolated page", "page"],
)
def test_a_model_gives_its_answers_with_the_threads_on_offer(exported, host, keywords, threads):
    model, feeds = mixed()
    got, device, used = run_exported(host, exported, feeds, f"{{threads: {THREADS}}}", **keywords)
    assert list(got) == ["y", "__proto__"] and used == threads and (host is in_node or "relaxed" in device)
    for ours, theirs in zip(got.values(), run_onnxruntime(model, feeds)):
        assert_same(ours, theirs)


def test_it_runs_in_a_worker(exported):
    (exported / "own.js").write_text(
        'import { load } from "./model.js"; const model = await load(); postMessage(model.outputs[0].name);'
    )
    body = """const worker = new Worker("own.js", { type: "module" });
        return new Promise((done) => worker.onmessage = (e) => done(e.data));"""
    assert in_chromium(exported, body) == "y"


def test_each_mistake_is_named_and_the_model_stays_usable(exported):
    said = in_node(
        exported,
        f"""const name = {json.dumps(ODD)}, model = await load(), weights = await read("model.weights");
        const longs = (...numbers) => BigInt64Array.from(numbers, BigInt), seen = [];
        const good = {{ [name]: {{ data: new Float32Array(128), dims: [2, 64] }},
            ids: {{ data: longs(1, 2), dims: [2] }}, trips: {{ data: longs(1), dims: [] }} }};
        const run = (changes) => () => model.run({{ ...good, ...changes }});
        const attempts = [
            run({{ idz: good.ids }}),
            run({{ ids: longs(1, 2) }}),
            run({{ ids: {{ data: Int32Array.of(1, 2), dims: [2] }} }}),
            run({{ ids: {{ data: longs(1, 2), dims: [1, 2] }} }}),
            run({{ ids: {{ data: longs(1), dims: [2] }} }}),
            run({{ ids: {{ data: longs(1), dims: [1] }} }}),
            run({{ ids: {{ data: longs(1, 9), dims: [2] }} }}),
            () => load({{ weights: weights.subarray(0, 1000) }}),
            () => load({{ weights: weights.map((x, k) => x ^ (k === 999)) }}),
            () => load({{ weights: "package.json" }}),
            () => load({{ weights: "absent" }}),
            () => load({{ thread: 1 }}),
            async () => (await run({{}})()).y.dims.join(),
            () => load({{ progress: (...told) => seen.push(told) }}).then(() => `${{seen.at(-1)}}`),
            async () => (await model.release(), run({{}})()),
        ];
        const said = [];
        for (const attempt of attempts) said.push(await attempt().catch((error) => error.message));
        return said;""",
    )
    size = (exported / "model.weights").stat().st_size
    expected = [
        *('unknown input "idz"', "must be { data, dims }", "takes int64 in a BigInt64Array", "takes [n]"),
        *("need 2", 'the size "n" is 1', "out of range", "cut short, at 1000", "are damaged"),
        *("not this model's", "cannot read absent", "unknown option", "2,64", f"{size},{size}", "released"),
    ]
    assert [part for part, text in zip(expected, said, strict=True) if part not in text] == []


def test_another_models_code_is_refused(exported, tmp_path):
    tw.export(classifier()[0], tmp_path, platform="web", target="wasm -mattr=-relaxed-simd")
    (tmp_path / "model.wasm").write_bytes((exported / "model.wasm").read_bytes())
    assert "another model's" in in_node(tmp_path, "return load().catch((error) => error.message);")


def test_running_out_of_32_bits_is_an_error_and_not_the_end(tmp_path):
    model = parsed("g (int64[1] n) => (y) { z = ConstantOfShape(n)  y = CumSum(z, axis) }", axis=np.array(0))
    tw.export(model, tmp_path, platform="web", target="wasm -mattr=-relaxed-simd")
    body = """const model = await load();
        const run = (n) => model.run({ n: { data: BigInt64Array.of(n), dims: [1] } });
        return [await run(1n << 31n).catch((error) => error.message), (await run(3n)).y.dims];"""
    message, dims = in_node(tmp_path, body)
    assert "at most 4 GiB" in message and dims == [3]
    huge = replace(compile_program(model, parse_target("wasm")), arena_bytes=2**32)
    with pytest.raises(tw.UnsupportedError, match="32-bit memory holds at most 4"):
        tw.export(Model(huge.engine()), tmp_path, platform="web")


PAGE = """const frame = Object.assign(document.createElement("iframe"), { src: "index.html", width: 360 });
    document.body.append(frame);
    const $ = (selector) => frame.contentDocument.querySelector(selector);
    const until = async (test) => { while (!test()) await new Promise((done) => setTimeout(done, 20)); };
    await until(() => $("progress")?.hidden);
    ACT
    await until(() => $("li") || $(".failed"));
    const { scrollWidth, clientWidth } = frame.contentDocument.documentElement;
    const rows = [...$("ol").children].map((x) => x.textContent);
    return [rows, $("#time").textContent, scrollWidth <= clientWidth];"""


def test_the_page_names_the_classes_of_a_dropped_picture_and_fits_a_phone(tmp_path, capsys):
    model = parsed("g (float[1, 3, 8, 8] x) => (y) { p = GlobalAveragePool(x)  y = Flatten(p) }")
    onnx.save(model, tmp_path / "colours.onnx")
    assert main(["export", str(tmp_path / "colours.onnx"), "--platform", "web", "-o", str(tmp_path)]) == 0
    assert "http.server" in capsys.readouterr().out
    (tmp_path / "labels.txt").write_text("red\r\n<b>green</b>\r\nblue\r\n")
    act = """const canvas = new OffscreenCanvas(40, 30), dataTransfer = new DataTransfer();
        Object.assign(canvas.getContext("2d"), { fillStyle: "lime" }).fillRect(0, 0, 40, 30);
        dataTransfer.items.add(new File([await canvas.convertToBlob()], "photo.png"));
        frame.contentWindow.dispatchEvent(new DragEvent("drop", { dataTransfer }));"""
    rows, took, fits = in_chromium(tmp_path, PAGE.replace("ACT", act))
    assert rows[0] == "<b>green</b>97.6%" and took.endswith(" ms") and fits


def test_the_page_runs_any_other_model_on_made_up_inputs(exported):
    rows, _, fits = in_chromium(exported, PAGE.replace("ACT", '$("button").click();'))
    assert rows == ["yfloat32[1, 64]", "__proto__int64[2, 64]"] and fits


def functions():
    names = ("Sin", "Cos", "Erf", "Exp", "Log", "Tanh", "Atan")
    body = (
        " ".join(f"{name.lower()} = {name}(x)" for name in names) + " p = Pow(x, x)  m = Mod<fmod = 1>(x, p)"
    )
    return f"=> ({', '.join(name.lower() for name in names)}, p, m) {{ {body} }}"


@pytest.mark.parametrize("kind", ["float", "double"])
def test_the_c_librarys_functions_are_there(kind):
    model = parsed(f"g ({kind}[37] x) {functions()}")
    feeds = {"x": np.geomspace(1e-3, 9, 37, dtype="float32" if kind == "float" else "float64")}
    ours, native = (tw.compile(model, target=target).run(feeds) for target in ("wasm", "cpu"))
    for name in native:
        np.testing.assert_allclose(ours[name], native[name], rtol=1e-5 if kind == "float" else 1e-13)


@pytest.mark.parametrize("target", ["wasm", "wasm -mattr=-relaxed-simd"])
def test_convolutions_run_from_python_and_from_a_file(target, tmp_path):
    for model, feeds in (classifier(), convolution(32, 24)):
        tw.compile(model, target=target, threads=2).save(tmp_path / "m.tw")
        assert_right(tw.load(tmp_path / "m.tw"), model, feeds)


@pytest.mark.parametrize("kind", ["float16", "float", "double"])
def test_choices_keep_nan_and_the_sign_of_zero(kind):
    model = parsed(
        f"""g ({kind}[n] x, {kind}[n] y) => (a, b, c, d) {{ a = Max(x, y)  b = Min(y, x)
            less = Less(x, y)  c = Where(less, x, y)  d = Where(less, y, x) }}"""
    )
    x, y = np.meshgrid(*2 * [np.array([np.nan, -0.0, 0, 1], "float32" if kind == "float" else kind)])
    feeds = {"x": x.ravel(), "y": y.ravel()}
    ours, native = (tw.compile(model, target=target).run(feeds) for target in ("wasm", "cpu"))
    assert [x.tobytes() for x in ours.values()] == [x.tobytes() for x in native.values()]


def test_integer_products_are_exact_and_take_the_dot_product():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (13, 71)).astype(np.uint8), rng.integers(-128, 128, (71, 37)).astype(np.int8)
    model = tw.compile(parsed("g (uint8[t, 71] x) => (y) { y = MatMulInteger(x, w) }", w=w), target="wasm")
    np.testing.assert_array_equal(model.run({"x": x})["y"], x.astype(np.int32) @ w)
    assert "i32x4.dot_i16x8_s" in {kernel.arithmetic for kernel in model._engine.program.kernels}


def test_tuning_measures_in_node_and_the_export_takes_its_records(tmp_path, recwarn):
    model, feeds = convolution(16, 6)
    tw.tune(model, target="wasm", records=(path := tmp_path / "r.jsonl"), trials=3, quiet=True)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert records[0]["checked"] and {(x["device"], x["failure"]) for x in records} == {
        ("wasm32/mvp/simd128", None)
    }
    tw.export(model, tmp_path, platform="web", records=path)
    assert_same(*run_exported(in_node, tmp_path, feeds)[0].values(), *run_onnxruntime(model, feeds))
    assert not recwarn.list


def test_what_the_web_cannot_take_is_refused(tmp_path, monkeypatch):
    model = classifier()[0]
    for source, options, message in (
        (model, {"platform": "web", "target": "llvm -mcpu=haswell"}, "a browser cannot run code for x86_64"),
        (tw.compile(model), {"platform": "web"}, "a browser cannot run"),
        (model, {"target": "wasm"}, "for the platform 'web'"),
        (model, {"platform": "web", "target": "wasm -mcpu=znver4"}, "takes only"),
    ):
        with pytest.raises(tw.TargetError, match=message):
            tw.export(source, tmp_path, **options)
    with pytest.raises(tw.UnsupportedError, match="only tensors"):
        tw.export(parsed("g (float[2] x) => (y) { y = SequenceConstruct(x, x) }"), tmp_path, platform="web")
