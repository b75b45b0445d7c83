"""What `docs/security.md` says of native code."""

import shutil
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.cli import main
from tilewright.codegen.objects import cached

COMPILED = Path(__file__).parent / "stored" / "version3.tw"


@pytest.fixture(autouse=True)
def nothing_is_linked(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.link.Library.__init__", lambda *_, **__: pytest.fail("linked"))


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX"])
def test_native_code_that_is_named_as_onnx_is_never_loaded(tmp_path, capsys, name):
    path = shutil.copy(COMPILED, tmp_path / name)
    assert main(["run", str(path)]) == 1 and "holds native code" in capsys.readouterr().err
    with pytest.raises(tw.ModelError, match="holds native code"):
        tw.export(path, tmp_path / "dist")
    with pytest.raises(tw.ModelError, match="a compiled Tilewright model"):
        tw.compile(path)


def test_inspecting_a_compiled_model_does_not_load_its_code(capsys):
    assert main(["inspect", str(COMPILED)]) == 0 and "Compiled model for x86_64" in capsys.readouterr().out


def test_the_cache_is_made_for_its_owner_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    cached("entry", lambda: b"code")
    assert (tmp_path / "kernels").stat().st_mode & 0o777 == 0o700
