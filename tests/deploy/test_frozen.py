"""Frozen kernels run from nothing but their folder, as its description says."""

import json
import re
import shutil
from pathlib import Path

import gpu_shim
import numpy as np
import pytest
from c_runner import check
from onnx_builder import Builder, randn, run_onnxruntime
from small_models import assert_close, classifier, embedding, running_sums

import tilewright as tw
from tilewright import te
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TARGETS = {
    "cuda": "nvidia/nvidia-t4",
    "rocm": "rocm -mcpu=gfx906",
    "metal": "apple/m1-gpu",
    "opencl": "opencl",
}
A, B = randn(37, 48), randn(48, 29)


def two_products(rows=37):
    a, b = te.placeholder((rows, 48), "float32", "a"), te.placeholder((48, 29), "float32", "b")
    k, m = te.reduce_axis(48, "k"), te.reduce_axis(29, "m")
    c = te.compute((rows, 29), lambda i, j: te.sum(a[i, k] * b[k, j], over=k), "c")
    return [a, b, te.compute((rows, 48), lambda i, j: te.sum(c[i, m] * b[j, m], over=m), "d")]


def freeze(what, folder, kind, name="mine", **options):
    tw.export(what, folder, name=name, target=TARGETS[kind], frozen=True, **options)
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    binary = tmp_path_factory.mktemp("host") / "host"
    check("cc", "-std=c99", HERE / "programs/opencl_host.c", "-o", binary, "-lOpenCL")
    return binary


def run(description, folder, feeds, host=None):
    """The outputs, and the messages of the checks that failed. It reads only what the manual describes."""
    buffers = [np.full(buffer["bytes"], 255, "uint8") for buffer in description["buffers"]]
    for memory, buffer in zip(buffers, description["buffers"]):
        if buffer["role"] == "input":
            given = np.asarray(feeds[buffer["name"]])
            assert (given.dtype, [*given.shape]) == (buffer["type"], buffer["shape"])
            memory[:] = given.ravel().view("uint8")
        elif buffer["role"] == "weights":
            memory[:] = np.fromfile(folder / buffer["file"], "uint8", memory.size, offset=buffer["offset"])
    if description["target"] == "opencl":
        buffers = run_in_c(description["launches"], folder, buffers, host)
    else:
        for launch in description["launches"]:
            kernel = gpu_shim.load(
                description["target"], (folder / launch["source"]).read_text(), launch["symbol"], 64
            )
            arguments = [buffers[n] for n in launch["buffers"]]
            kernel.launch(
                tuple(launch["grid"]),
                tuple(launch["block"]),
                launch["dynamic_shared_bytes"],
                arguments,
                launch["sizes"],
            )
    outputs = [
        memory.view(buffer["type"]).reshape(buffer["shape"])
        for memory, buffer in zip(buffers, description["buffers"])
        if buffer["role"] == "output"
    ]
    return outputs, [x["message"] for x in description["checks"] if buffers[x["buffer"]][0]]


def run_in_c(launches, folder, buffers, host):
    words = [len(buffers)]
    for x in launches:
        words += [x["source"], x["symbol"], *x["grid"], *x["block"]]
        words += [len(x["buffers"]), *x["buffers"], len(x["sizes"]), *x["sizes"]]
    for number, memory in enumerate(buffers):
        memory.tofile(folder / f"{number}.bin")
    check(host, cwd=folder, input=" ".join(map(str, words)).encode())
    return [np.fromfile(folder / f"{number}.bin", "uint8") for number in range(len(buffers))]


def test_the_manual_freezes_a_kernel_that_plain_opencl_runs(tmp_path, monkeypatch):
    page = (HERE.parent.parent / "docs" / "frozen.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], {})
    assert json.loads(Path("square/square.json").read_text()) == json.loads(blocks["json"])
    Path("host.c").write_text(blocks["c"])
    check("cc", "-std=c99", "-Wall", "-Werror", "host.c", "-o", "host", "-lOpenCL")
    assert check("./host") == b"1000000\n"


@pytest.mark.parametrize("kind", TARGETS)
def test_several_launches_run_in_order_at_the_sizes_given(tmp_path, host, kind):
    folder = tmp_path / "out"
    description = freeze(two_products(te.symbol("n")), folder, kind, input_shapes={"a": A.shape})
    assert [launch["symbol"] for launch in description["launches"]][:2] == ["mine_0", "mine_1"]
    assert "workspace" in {buffer["role"] for buffer in description["buffers"]}
    assert_close(run(description, folder, {"a": A, "b": B}, host)[0], [A @ B @ B.T])


def test_a_model_freezes_with_its_weights(tmp_path, host):
    (model, feeds), folder = classifier(), tmp_path / "out"
    assert_close(run(freeze(model, folder, "opencl"), folder, feeds, host)[0], run_onnxruntime(model, feeds))


def test_a_check_says_that_an_index_is_out_of_range(tmp_path, host):
    (model, feeds), folder = embedding(), tmp_path / "out"
    description = freeze(model, folder, "opencl")
    outputs, messages = run(description, folder, feeds, host)
    assert_close(outputs, run_onnxruntime(model, feeds))
    assert not messages
    assert "lookup" in run(description, folder, {"ids": np.int64([0, 10, 1])}, host)[1][0]


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_a_binary_exports_the_symbol_described_and_its_source_compiles_alone(tmp_path, kind):
    folder = tmp_path / "out"
    description = freeze(two_products(), folder, kind, name="Gemm2")
    assert description["arch"] == {"cuda": "sm_75", "rocm": "gfx906"}[kind]
    for launch in description["launches"]:
        symbol, binary = launch["symbol"], folder / launch["binary"]
        table = check("readelf", "--wide", "--dyn-syms" if kind == "rocm" else "--syms", binary).decode()
        assert re.search(rf"FUNC +GLOBAL .* {symbol}$", table, re.MULTILINE)
        if kind == "rocm":  # what a HIP runtime looks up
            assert re.search(rf"OBJECT +GLOBAL .* {symbol}\.kd$", table, re.MULTILINE)
        else:
            assert f".visible .entry {symbol}(" in (folder / launch["ptx"]).read_text()
        again = compile_source((folder / launch["source"]).read_text(), parse_target(TARGETS[kind]))
        assert symbol.encode() in again.image


def test_the_recorded_schedule_is_the_one_frozen(tmp_path):
    tensors, records = two_products(), tmp_path / "records.jsonl"
    tensors = [*tensors[:2], te.compute((37, 48), lambda i, j: tensors[0][i, j] * 2.0, "y")]
    tw.tune(tensors, target="opencl", records=records, trials=2, quiet=True)
    rows = [json.loads(line) for line in records.read_text().splitlines()]
    sources = set()
    for number, row in enumerate({json.dumps(row["choices"]): row for row in rows}.values()):
        records.write_text(json.dumps(row | {"checked": True}) + "\n")
        freeze(tensors, tmp_path / str(number), "opencl", records=records)
        text = (tmp_path / str(number) / "mine.cl").read_text()
        assert text == tw.build(tensors, target="opencl", records=records).source().replace(
            "tw_y_kernel", "mine"
        )
        sources.add(text)
    assert len(sources) > 1


def test_a_stored_version_1_description_still_means_the_same(tmp_path, host):
    stored = HERE.parent / "stored" / "frozen_version1"
    shutil.copytree(stored, tmp_path / stored.name)
    old = json.loads((stored / "mine.json").read_text())
    new = freeze(two_products(), tmp_path / "out", "opencl")
    assert new["version"] == 1 and old.keys() <= new.keys()
    assert old["launches"][0].keys() <= new["launches"][0].keys() and old["buffers"][:3] == new["buffers"][:3]
    assert_close(run(old, tmp_path / stored.name, {"a": A, "b": B}, host)[0], [A @ B @ B.T])


def counted():
    b = Builder()
    return b.model(b.node("NonZero", b.input(randn(5000))))


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (two_products, {"name": "dot"}, tw.InputError, "'dot' cannot name a kernel in OpenCL C"),
        (two_products, {"target": "cpu"}, tw.TargetError, "only a GPU's kernels can be frozen"),
        (two_products, {"input_shapes": {"z": (1,)}}, tw.InputError, "no tensor 'z'.* 'd', 'a', 'b'"),
        (
            lambda: two_products(te.symbol("n")),
            {},
            tw.UnsupportedError,
            "'n' is symbolic.\n.*input_shapes for 'a'",
        ),
        (lambda: classifier("batch")[0], {}, tw.UnsupportedError, "'batch'.\n.*input_shapes for 'image'"),
        (running_sums, {"input_shapes": {"rows": (2, 3)}}, tw.UnsupportedError, "'sums'.* repeats"),
        (counted, {}, tw.UnsupportedError, "only a run knows"),
    ],
)
def test_what_cannot_be_frozen_is_refused_by_name(tmp_path, make, options, error, message):
    with pytest.raises(error, match=message):
        tw.export(make(), tmp_path / "out", frozen=True, **{"target": "opencl"} | options)
    assert not list(tmp_path.iterdir())
