"""Paths that are not UTF-8, and arrays that have no name."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, one_node, randn

import tilewright as tw

LATIN = os.fsdecode(b"caf\xe9")
X, W = randn(2, 128), randn(128, 128)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def product():
    b = Builder()
    return b.model(b.node("MatMul", b.input(X, "x"), W))


def test_every_file_may_have_a_name_that_is_not_utf8(cli, tmp_path, monkeypatch):
    (tmp_path / LATIN).mkdir()
    monkeypatch.chdir(LATIN)
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / LATIN / "cache"))
    onnx.save(product(), f"{LATIN}.onnx")
    np.save(f"{LATIN}.npy", X)
    assert r"compile $'caf\xe9.onnx'" in cli(f"tune {LATIN}.onnx --trials 1")
    flags = f"{LATIN}.onnx --tuning-records {LATIN}.jsonl"
    assert json.loads(cli(f"compile {flags} --json"))["output"] == f"{LATIN}.tw"
    cli(f"run {LATIN}.tw -i {LATIN}.npy -o {LATIN}.npz")
    np.testing.assert_allclose(np.load(f"{LATIN}.npz")["output_0"], X @ W, atol=1e-4)
    assert os.listdir("cache/kernels")
    assert "caf\\udce9" in cli(f"export {LATIN}.onnx --target c -o {LATIN}")


def test_external_data_may_have_such_a_name_and_a_path_may_be_bytes():
    onnx.save(product(), "m.onnx", save_as_external_data=True, location="caf_")
    os.rename("caf_", LATIN)
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes().replace(b"caf_", b"caf\xe9"))
    entry = next(x for x in os.scandir(b".") if x.name == b"m.onnx")
    np.testing.assert_allclose(*tw.compile(entry).run({"x": X}).values(), X @ W, atol=1e-4)


def test_a_message_about_such_a_path_can_be_printed():
    for call in (tw.load, tw.compile, lambda path: tw.export(product(), f"/dev/null/{path}")):
        with pytest.raises(tw.Error) as raised:
            call(LATIN)
        assert b"caf\\udce9" in str(raised.value).encode()


def test_one_unnamed_array_in_an_npz_is_like_an_npy(cli):
    np.savez("bare.npz", X)
    onnx.save(product(), "m.onnx")
    cli("compile m.onnx")
    for model in ("m.onnx", "m.tw"):
        cli(f"run {model} -i bare.npz -o out.npy")
        np.testing.assert_allclose(np.load("out.npy"), X @ W, atol=1e-4)

    onnx.save(one_node("Sub", X, X)[0], "two.onnx")
    assert "say which input 'bare.npz' is" in cli("run two.onnx -i bare.npz", 1)
    cli("run two.onnx -i x1=bare.npz --fill-mode zeros -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), -X)
