"""Names, shapes and files as people type and save them."""

import io
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, one_node, randn
from small_models import decoder

import tilewright as tw
from tilewright import activity
from tilewright.cli import main
from tilewright.cli.flags import SHAPES

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123456\n"
HOSTILE = "a\"b'\nforged \x1b[2J[bold]<i>*/ %s {0}\\\u202e"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    onnx.save(b.model(b.node("Sub", b.input(randn(2), "in/a:0", ["n"]), b.input(randn(2), "b"))), "two.onnx")
    onnx.save(one_node("Neg", randn(2))[0], "one.onnx")


@pytest.mark.parametrize(
    "text",
    [
        "input:0:[1,-1,8] a/b c:[2]",
        " input:0: [ 1, ?, 8 ] , a/b c: [2,] ",
        "input:0:1x-1x8,a/b c:2",
        "input:0:1,-1,8,a/b c:2",
        "input:0:1, ?, 8; a/b c:2",
        "input:0: 1 -1 8 a/b c: 2",
        "input:0=(1 X ? x 8) a/b c=(2,)",
    ],
)
def test_shapes_may_be_spelt_in_many_ways(text):
    assert SHAPES.read(text, {}) == {"input:0": (1, None, 8), "a/b c": (2,)}


def test_names_may_look_like_sizes():
    assert SHAPES.read("0:1,3 1:2 x:4 x2:5x6 s:[]", {}) == {
        "0": (1, 3),
        "1": (2,),
        "x": (4,),
        "x2": (5, 6),
        "s": (),
    }


def test_minus_one_leaves_a_size_symbolic_in_python_too():
    ids, cache = tw.compile(decoder(), input_shapes={"ids": (1, -1), "cache": (-1, -1, -1)}).inputs
    assert (ids.shape, cache.shape) == ((1, "length"), (1, "past", 8))


def test_a_target_and_a_device_take_any_letter_case(cli):
    assert "/haswell/" in cli("compile one.onnx --target 'LLVM -MCPU=Haswell -mattr=+AVX2' -o other.tw")
    cli("compile one.onnx")
    cli("run one.tw --target CPU --device CPU")


def test_npy_files_go_by_name_or_to_the_only_input(cli):
    np.save("a=1.npy", np.float32([5, 7]))
    np.save("b.npy", np.float32([1, 2]))
    cli("run two.onnx -i in/a:0=a=1.npy -i b.npy -o out.npy")
    assert np.load("out.npy").tolist() == [4, 5]
    cli("compile one.onnx")
    cli("run one.tw -i a=1.npy -o out.npy")
    assert np.load("out.npy").tolist() == [-5, -7]
    assert "say which input" in cli("run two.onnx -i a=1.npy", 1)
    assert "given twice" in cli("run two.onnx -i b.npy -i b=out.npy", 1)
    assert "destroy an input" in cli("run one.tw -i x0=b.npy -o b.npy", 1)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(("save", "path"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_inputs_are_never_unpickled(cli, save, path):
    save(path, np.array([Trap()]))
    assert "plain arrays" in cli(f"run one.onnx -i {path}", 1)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("one.onnx", "compile one.onnx"),
        ("one.tw", "run one.tw"),
        ("one.tw", "inspect one.tw"),
        ("weights.bin", "compile apart.onnx"),
        ("in.npz", "run one.onnx -i in.npz"),
        ("one.jsonl", "compile one.onnx --tuning-records one.jsonl"),
        ("one.jsonl", "records show one.jsonl"),
    ],
)
def test_a_git_lfs_pointer_is_named_as_such(cli, path, command):
    model, _ = one_node("Add", randn(4), np.float32(1))
    onnx.save(model, "apart.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    Path(path).write_text(POINTER)
    assert re.search(f"'{path}'.* is a Git LFS pointer.*git lfs pull", cli(command, 1))


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"{subcommand} two.onnx --input-shapes IN/A:2"
            for subcommand in ("tune", "compile", "inspect", "report", "bench")
        ),
        "run two.onnx --input-values in/a0:[1,2]",
        "run two.tw --input-shapes in/a:2",
        "run two.tw -i in_a:0=x.npy",
    ],
)
def test_a_misspelt_input_gets_near_matches(cli, command):
    cli("compile two.onnx")
    np.save("x.npy", randn(2))
    assert "Did you mean 'in/a:0'?" in cli(command, 1)


def test_a_shape_that_a_compiled_model_cannot_take_is_not_ignored(cli):
    cli("compile one.onnx")
    assert "does not fit" in cli("run one.tw --input-shapes x0:5", 1)


def printed_by(capsys, *commands):
    for command in commands:
        assert main(command) == 0, capsys.readouterr().err
    return "".join(capsys.readouterr())


def test_every_subcommand_takes_odd_paths_and_prints_hostile_names_as_text(capsys):
    b = Builder()
    x = b.input(randn(2, 4), HOSTILE, [HOSTILE + "rows", 4])
    y = b.node("MatMul", x, b.constant(randn(4, 4), HOSTILE + "w"), name=HOSTILE + "y")
    Path("mes modèles").mkdir()
    model, records, saved, inputs, outputs, page, dist, merged = (
        f"mes modèles/été {n}.{suffix}"
        for n, suffix in enumerate(["onnx", "jsonl", "tw", "npy", "npy", "html", "d", "jsonl"])
    )
    onnx.save(b.model(y), model, save_as_external_data=True, location="poids lourds é", size_threshold=0)
    np.save(inputs, randn(2, 4))
    tuned, fixed = ["--tuning-records", records, "--threads", "1"], ["--input-shapes", f"{HOSTILE}:2x4"]
    text = printed_by(
        capsys,
        ["tune", model, "-o", records, "--trials", "1", "--threads", "1"],
        ["tune", model, "--tasks", "list"],
        ["records", "merge", records, "-o", merged],
        ["records", "prune", merged],
        ["records", "show", merged],
        ["compile", model, "-o", saved, *tuned],
        ["run", saved, "-i", inputs, "-o", outputs, "--profile", "--repeat", "1"],
        ["run", saved],
        ["inspect", saved],
        ["inspect", model],
        *(["inspect", model, "--show", form] for form in ("graph", "kernels", "schedules", "loops", "llvm")),
        ["inspect", model, "--show", "source", "--target", "metal"],
        ["report", model, "-o", page, "-i", inputs, *tuned],
        ["export", model, "-o", dist, "--target", "c", *fixed],
    )
    np.testing.assert_allclose(np.load(outputs), randn(2, 4) @ randn(4, 4), atol=1e-5)
    np.save(inputs, randn(3))
    for command in (["run", saved, "-i", inputs], ["compile", model, "--input-shapes", f"{HOSTILE}:1"]):
        assert main(command) == 1
    text += capsys.readouterr().err
    assert "[bold]<i>" in text and not re.search("\x1b|\u202e|^forged", text, re.MULTILINE)
    sources = [path.read_text() for path in Path(dist).iterdir() if path.suffix in (".c", ".h")]
    assert sources and not re.search("\x1b|\u202e|^forged", "".join(sources), re.MULTILINE)


def test_a_name_that_is_not_utf8_is_refused_at_the_ends_and_harmless_inside(cli):
    b = Builder()
    x = b.node("MatMul", b.input(randn(2, 2), "first"), randn(2, 2), name="inner")
    data = b.model(b.node("MatMul", x, randn(2, 2))).SerializeToString()
    for name in (b"first", b"inner"):
        Path(f"{name.decode()}.onnx").write_bytes(data.replace(name, b"\xff" + name[1:]))
    assert "not UTF-8" in cli("compile first.onnx", 1)
    cli("compile inner.onnx")
    assert "float32[2, 2]" in cli("run inner.tw")


def test_a_name_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(shlex.split("compile one.onnx -o été.tw")) == 0
    assert written.getvalue().startswith(rb"Wrote \xe9t\xe9.tw")


def test_long_work_says_what_it_is_doing_in_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(activity, "QUIET_SECONDS", 0)
    monkeypatch.setattr(activity, "monotonic", lambda: 0)
    assert main(["compile", "two.onnx"]) == 0
    assert capsys.readouterr().err.splitlines() == [
        "0 s: converting nodes: 1 of 1",
        "0 s: scheduling kernels: 1 of 1",
        "0 s: generating kernels: 1 of 1",
        "0 s: compiling kernels: 1 of 1",
        "0 s: linking",
    ]
