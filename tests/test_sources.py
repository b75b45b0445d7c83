"""Nothing overwrites what it has read, however the file is named."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, randn

import tilewright as tw
from tilewright.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:no record", "ignore:.*has no record")


def save_model(path, data):
    b = Builder()
    model = b.model(b.node("MatMul", b.input(randn(2, 32), "x"), randn(32, 32)))
    onnx.save(model, path, save_as_external_data=True, location=data)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """None has a suffix that would protect it."""
    monkeypatch.chdir(tmp_path)
    save_model("model", "data")
    Path("records").touch()
    with open("inputs", "wb") as file:
        np.savez(file, x=randn(2, 32))
    os.mkdir("keys")
    Path("keys/client.pem").write_text("secret")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def spellings(name):
    os.symlink(name, soft := f"soft{len(os.listdir())}")
    os.link(name, hard := f"hard{len(os.listdir())}")
    return name, os.path.abspath(name), f"keys/../{name}", f"absent/../{name}", f"{name}/", soft, hard


@pytest.mark.parametrize(
    ("command", "read"),
    [
        ("compile model --tuning-records records", "model data records"),
        ("compile model --scheduler tls://127.0.0.1:1 --certificates keys", "keys/client.pem"),
        ("tune model", "model data"),
        ("run model -i inputs --tuning-records records", "model data records inputs"),
        ("report model -i x=inputs --tuning-records records", "model data records inputs"),
        ("run compiled -i inputs", "compiled inputs"),
    ],
)
def test_a_command_refuses_an_output_that_it_reads(capsys, command, read):
    shutil.copy(Path(__file__).parent / "stored/version3.tw", "compiled")
    outputs = [spelling for name in read.split() for spelling in spellings(name)]
    before = contents()
    for output in outputs:
        assert main([*command.split(), "-o", output]) == 1
        assert any(map(capsys.readouterr().err.__contains__, ("destroy an input", "folder does not exist")))
    assert contents() == before


def test_saving_and_tuning_refuse_the_files_of_the_model():
    model = tw.compile("model", records="records")
    outputs = {name: spellings(name) for name in ("model", "data", "records")}
    before = contents()
    for name, spelt in outputs.items():
        for output in spelt:
            with pytest.raises(tw.InputError, match="destroy an input"):
                model.save(output)
            if name != "records":
                with pytest.raises(tw.InputError, match="destroy an input"):
                    tw.tune("model", records=output)
    assert contents() == before


def test_a_source_is_known_after_it_has_moved_or_been_saved_again_but_not_once_it_is_gone(monkeypatch):
    model = tw.compile("model")
    os.rename("data", "moved")
    os.remove("model")
    save_model("model", "data")
    monkeypatch.chdir("keys")
    for name in ("moved", "model", "data"):
        with pytest.raises(tw.InputError, match="destroy an input"):
            model.save(f"../{name}")
    os.remove("../model")
    for _ in range(2):
        model.save("../model")
    tw.load("../model").save("../model")
    assert tw.load("../model").inputs == model.inputs


def test_an_onnx_file_is_spared_even_if_the_caller_did_the_reading():
    onnx.save(proto := onnx.load("model"), "m.onnx")
    with pytest.raises(tw.InputError, match="destroy an ONNX model"):
        tw.compile(proto).save("m.onnx")
    assert onnx.load("m.onnx") == proto


def test_a_kernel_is_not_saved_over_its_records():
    x = tw.te.placeholder((4,))
    with pytest.warns(UserWarning, match="no record"):
        f = tw.build([x, tw.te.compute((4,), lambda i: x[i] + 1)], records="records")
    with pytest.raises(tw.InputError, match="destroy an input"):
        f.save("records")


@pytest.mark.parametrize("name", ["model.weights", "model.c", ".tilewright-export.json"])
def test_an_export_spares_the_models_data_under_a_name_of_its_own(name):
    """Even an earlier export's file, which it would otherwise replace."""
    tw.export("model", "dist", target="c")
    proto = onnx.load("model", load_external_data=False)
    weights = proto.graph.initializer[0]
    with open(f"dist/{name}", "ab") as file:
        external = {"location": name, "offset": file.tell(), "length": file.write(Path("data").read_bytes())}
    for entry in weights.external_data:
        entry.value = str(external[entry.key])
    Path("dist/m.onnx").write_bytes(proto.SerializeToString())
    before = contents()
    with pytest.raises(tw.InputError, match=r"destroy an input|would overwrite"):
        tw.export("dist/m.onnx", "dist", target="c")
    assert contents() == before
