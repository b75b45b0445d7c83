"""Checks whose tools are too large for CI: python tests/deploy/swift_and_wine.py swift|wine

`swift` tests an app that depends on an exported package. `wine` runs a Windows library under Wine.
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from exported import PROGRAMS, execute, link_example, lookup, mixture, run_on_files
from onnx_builder import run_onnxruntime
from small_models import assert_close

import tilewright as tw


def swift(folder):
    tw.export(lookup(), folder / "lookup", name="lookup")
    print(execute("swift", "test", cwd=shutil.copytree(PROGRAMS / "swift_app", folder / "app")))


def wine(folder):
    (model, feeds), folder = mixture(), folder / "with space é"
    tw.export(model, folder, platform="windows-x86_64", threads=2)
    expected, env = (
        run_onnxruntime(model, feeds),
        {"WINEPREFIX": str(folder.parent / "wine"), "LC_ALL": "C.UTF-8"},
    )
    try:
        for library in ("model.lib", "libmodel.a"):
            program = link_example(folder, "windows-x86_64", library, "example.exe")
            assert_close(
                run_on_files(["wine", program], folder.parent, feeds, expected, env=env, cwd="/"), expected
            )
            print(f"linked with {library}: right")
    finally:
        execute("wineserver", "--wait", env=env)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"swift": swift, "wine": wine}[sys.argv[1]](Path(scratch))
