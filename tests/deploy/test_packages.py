"""What a user gets from the command, built as the manual says."""

import re
import shutil
import sys

import numpy as np
import pytest
from exported import PROGRAMS, Loaded, assert_same, execute, export_with, lookup, mixture, run_on_files
from onnx_builder import Builder

import tilewright as tw
from tilewright import te
from tilewright.cli import main
from tilewright.deploy import library
from tilewright.deploy.source import FUNCTIONS

pytestmark = pytest.mark.slow


def test_the_command_writes_a_library_that_needs_only_the_c_library(tmp_path, capsys):
    model, feeds = mixture()
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    assert (
        main(
            [
                "export",
                str(tmp_path / "net.onnx"),
                "--name",
                "net",
                "--output",
                str(tmp_path / "new" / "dist"),
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert "For other machines, give --platform" in printed
    advice = re.search(r"To try it: (.*) && \./a\.out", printed)[1]
    execute("sh", "-c", advice)
    folder, expected = tmp_path / "new" / "dist", list(tw.compile(model).run(feeds).values())
    assert_same(
        run_on_files(["env", "-i", folder / "a.out", "batch=2"], folder, feeds, expected, cwd="/"), expected
    )

    execute("cc", "example.c", "-L.", "-lnet", cwd=folder)
    moved = shutil.move(folder, tmp_path / "with space é")
    assert_same(
        run_on_files(["./a.out"], moved, feeds, expected, cwd=moved, env={"LD_LIBRARY_PATH": "."}), expected
    )

    dynamic = execute("readelf", "--dynamic", moved / "libnet.so")
    assert set(re.findall(r"Shared library: \[(\w+)", dynamic)) <= {"libc", "libm", "libpthread"}
    assert "INIT" not in dynamic
    symbols = re.findall(
        r"(\w) (\w+)(?:@.*)?$", execute("nm", "--dynamic", moved / "libnet.so"), re.MULTILINE
    )
    assert {name for kind, name in symbols if kind != "U"} == {f"net_{function}" for function in FUNCTIONS}
    assert not [
        name
        for _, name in symbols
        if re.search("getenv|abort|exit|assert|^f?printf|^f?put|std(out|err)|cwd", name)
    ]
    in_archive = execute(
        "nm", "--extern-only", "--defined-only", "--just-symbols", moved / "libnet.a"
    ).split()
    assert all(name.startswith("net_") for name in in_archive)


def test_several_models_link_into_one_cxx_program_through_cmake(tmp_path):
    x = te.placeholder((4,), name="x")
    export_with([x, te.compute((4,), lambda i: x[i] * 2, "y")], tmp_path / "one folder", name="doubler")
    export_with(lookup(), tmp_path / "one folder", name="lookup")
    b = Builder()
    rows = b.input(np.ones((2, 2), np.float32), dims=["rows", 2])
    export_with(b.model(b.node("MatMul", rows, np.float32([1, 1]))), tmp_path / "sums", name="sums")

    prefixes = f"-DCMAKE_PREFIX_PATH={tmp_path / 'one folder'};{tmp_path / 'sums'}"
    execute("cmake", "-S", PROGRAMS / "consumer", "-B", tmp_path / "build", prefixes)
    execute("cmake", "--build", tmp_path / "build")
    printed = execute("env", "-i", tmp_path / "build" / "consumer", cwd="/").splitlines()
    assert [line.strip() for line in printed[:7]] == [
        "2 4 6 8",
        "4 8 12 16",
        "2 4 6 8",
        "2 2",
        "4 5 0 1",
        "4 6",
        "rows float32",
    ]
    assert printed[7:-1] == [
        "1 'x' must be float32.",
        "1 'x' has 2 elements, but its shape has 4.",
        "1 'y' is an output or a state, so its elements cannot be const.",
        "1 there is no input 1: the model has 1, counted from 0.",
        "1 the tensor's elements have another type. Its port names it.",
        "1 'ids' must have 1 dimensions.",
    ]
    assert printed[-1].startswith("2 '/dev/null' is truncated")


def test_a_saved_model_exports_as_it_is(tmp_path, capsys):
    tw.compile(lookup()).save(path := tmp_path / "saved.tw")
    with Loaded(export_with(path, tmp_path / "dist", threads=1)) as loaded:
        assert_same(loaded.run({"ids": np.int64([1])}), [np.float32([[2, 3]])])
    with pytest.raises(tw.InputError, match="already compiled, so leave out target and winograd"):
        tw.export(path, tmp_path / "other", target="llvm -mcpu=haswell", winograd=False)
    assert main(["export", str(path), "-o", str(tmp_path / "other"), "--target", "cuda"]) == 1
    assert "Use --target with the ONNX file" in capsys.readouterr().err


def test_without_zig_the_system_compiler_serves_for_this_machine(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    tw.export(lookup(), tmp_path / "here")
    with Loaded(tmp_path / "here") as loaded:
        assert_same(loaded.run({"ids": np.int64([2])}), [np.float32([[4, 5]])])
    with pytest.raises(tw.TargetError, match=r"macos-aarch64 needs zig.*pip install 'ziglang"):
        tw.export(lookup(), tmp_path / "mac", platform="macos-arm64")
    monkeypatch.setattr(library.shutil, "which", lambda _: None)
    with pytest.raises(tw.TargetError, match="pip install 'ziglang"):
        tw.export(lookup(), tmp_path / "none")
    assert [path.name for path in tmp_path.iterdir()] == ["here"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({"name": name}, tw.InputError, "letters and digits")
            for name in ("", "a-b", "1a", "../a", "é", "a\n", "a__b", 3)
        ),
        *(({"name": name}, tw.InputError, "is taken") for name in ("m", "class", "stdio", "tw_x", "pthread")),
        ({"platform": "ios"}, tw.TargetError, "Choose from: linux-x86_64"),
        ({"target": []}, tw.TargetError, "one or more CPUs"),
        ({"target": ["cpu", "nvidia/nvidia-t4"]}, tw.TargetError, "one GPU target"),
        ({"target": ["llvm -mcpu=haswell", "apple/m1-cpu"]}, tw.TargetError, "and macos-aarch64"),
        ({"target": "llvm -mcpu=haswell", "platform": "linux-aarch64"}, tw.TargetError, "is x86_64"),
        ({"target": "llvm -mtriple=aarch64-linux-android"}, tw.TargetError, "target `c`"),
        ({"threads": 0}, tw.InputError, "threads"),
    ],
)
def test_a_wrong_option_is_named_and_writes_nothing(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        tw.export(lookup(), tmp_path / "dist", **options)
    assert not any(tmp_path.iterdir())


def test_a_model_compiled_for_another_platform_says_to_export_its_source(tmp_path):
    with pytest.raises(tw.TargetError, match=r"compiled for linux-.* For windows-x86_64, export its ONNX"):
        tw.export(tw.compile(lookup()), tmp_path, platform="windows-x86_64")


def test_a_model_that_is_compiled_at_first_use_says_what_to_give(tmp_path):
    b = Builder()
    model = b.model(b.node("Relu", b.input(np.ones((1, 2), np.float32), "x")))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(tw.UnsupportedError, match="To export this model, give input_shapes for 'x'"):
        tw.export(model, tmp_path)
    with pytest.raises(tw.InputError, match="Export its ONNX file"):
        tw.export(tw.compile(model), tmp_path)
