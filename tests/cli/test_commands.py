"""The command line, run in a folder that holds a few models."""

import dataclasses
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from host_targets import FOREIGN
from onnx import helper
from onnx_builder import Builder, one_node, randn, run_onnxruntime
from small_models import assert_close, classifier, convolution, embedding, unsupported

import tilewright as tw
from tilewright.cli import main
from tilewright.runtime import read_program, write_program

MODEL, FEEDS = classifier("batch")
SHAPES = "--input-shapes image:[2,16,12,12]"


@pytest.fixture(scope="module")
def compiled():
    return tw.compile(MODEL, input_shapes={"image": (2, 16, 12, 12)})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, compiled):
    monkeypatch.chdir(tmp_path)
    models = {"net": MODEL, "conv": convolution(32, 24)[0], "lookup": embedding()[0], "odd": unsupported()}
    for name, model in models.items():
        onnx.save(model, f"{name}.onnx")
    np.savez("in.npz", **FEEDS)
    compiled.save("built.tw")


def saved(path):
    with np.load(path) as archive:
        assert archive.files == [f"output_{n}" for n in range(len(archive.files))]
        return list(archive.values())


def test_tune_prints_the_command_that_compiles_and_the_result_is_right(cli, recwarn):
    advice = cli(f"tune net.onnx --trials 3 --time 600 --threads 1 --no-winograd --target llvm {SHAPES}")
    records = [json.loads(line) for line in Path("net.jsonl").read_text().splitlines()]
    trials = [record for record in records if record["kind"] == "trial"]
    assert [(r["threads"], r["choices"]["algorithm"]) for r in trials] == [(1, "direct")] * 3
    assert "untuned" not in cli(advice.splitlines()[-1].strip().removeprefix("tilewright "))
    cli("run net.tw --inputs in.npz --outputs out.npz")
    assert_close(saved("out.npz"), run_onnxruntime(MODEL, FEEDS))
    assert tw.load("net.tw").threads == 1 and not recwarn.list


def test_tune_stops_at_its_time_and_writes_where_it_is_told(cli):
    cli("tune conv.onnx --time 1e-9 -o mine.jsonl")
    assert len(Path("mine.jsonl").read_text().splitlines()) == 1


def test_compile_builds_for_another_machine(cli):
    assert "untuned" in cli(f"compile lookup.onnx --target '{FOREIGN}' --threads 7 --output far.tw")
    assert "7 threads" in cli("inspect far.tw")
    assert "but this is" in cli("run far.tw", 1)


def test_run_compiles_an_onnx_file_for_the_shapes_of_its_inputs(cli):
    assert "output_0 is 'logits:0': float32[2, 10]" in cli("run net.onnx -i in.npz -o out.npz")
    assert_close(saved("out.npz"), run_onnxruntime(MODEL, FEEDS))


def test_print_top_lists_the_largest_values_first(cli):
    lines = cli("run built.tw -i in.npz --print-top 3").splitlines()[-3:]
    expected = np.argsort(-run_onnxruntime(MODEL, FEEDS)[0].ravel())[:3]
    assert [int(line.split()[0]) for line in lines] == expected.tolist()


@pytest.mark.parametrize(("flags", "runs"), [("--print-time", 10), ("--print-time --repeat 3", 3)])
def test_print_time_reports_the_runs(cli, flags, runs):
    printed = cli(f"run built.tw --threads 1 {flags}")
    assert f"{runs} runs on 1 thread:" in printed and "median (ms)" in printed


@pytest.mark.parametrize(("mode", "values"), [("zeros", {0}), ("ones", {1}), ("random", {0, 1})])
def test_fill_mode_makes_only_the_inputs_that_are_not_given(cli, mode, values):
    b = Builder()
    names = [b.input(randn(3), "given"), b.input(np.zeros(50, "int64"), "a:b"), b.input(randn(50), "c")]
    onnx.save(b.model(*names), "echo.onnx")
    np.savez("some.npz", given=randn(3))
    assert "'a:b', 'c'" in cli(
        f"run echo.onnx -i some.npz -o out.npz --fill-mode {mode} --input-shapes 'a:b:[50] c:[50]'"
    )
    given, integers, floats = saved("out.npz")
    assert (given == randn(3)).all() and set(integers) == values
    assert len(set(floats)) == 50 if mode == "random" else set(floats) == values


def test_a_warning_is_one_plain_line(capsys):
    Path("empty.jsonl").touch()
    assert main(shlex.split(f"run net.onnx --tuning-records empty.jsonl {SHAPES}")) == 0
    assert re.fullmatch(r"warning: no record in 'empty.jsonl'.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("net.onnx", r"'image': float32\[batch, 16, 12, 12\].* 1  Conv"),
        ("odd.onnx", r"Frobnicate: 'first'.*Twiddle: 'second'"),
        ("built.tw", r"'image': float32\[2, 16, 12, 12\].*arena"),
        (f"net.onnx {SHAPES} --show graph", r"= conv\('image'"),
        (f"net.onnx {SHAPES} --show kernels", r"= sum\("),
        (f"net.onnx {SHAPES} --show schedules", r"s\.vectorize\("),
        ("lookup.onnx --show loops", "vector for"),
        ("lookup.onnx --show llvm", "define void"),
        ("lookup.onnx --show asm --target 'llvm -mcpu=haswell'", "retq"),
        ("conv.onnx --show kernels", "= winograd_conv"),
        ("conv.onnx --show kernels --no-winograd", r"= conv \+ relu"),
    ],
)
def test_inspect_shows_each_form(cli, command, shown):
    assert re.search(shown, cli(f"inspect {command}"), re.DOTALL)


def test_a_saved_model_with_dynamic_shapes_runs_at_any(cli):
    cli("compile net.onnx --input-shapes image:[?,16,12,12]")
    assert "float32[batch, 16, 12, 12]" in cli("inspect net.tw")
    for flags, batch in (("-i in.npz", 2), ("--input-shapes image:[5,16,12,12]", 5), ("", 1)):
        assert f"float32[{batch}, 10]" in cli(f"run net.tw {flags}")
    assert '--input-shapes "image:[1, 16, 12, 12]"' in cli("run net.tw")
    assert "more as its dynamic shapes need" in cli("inspect net.tw")


def test_values_that_decide_a_rank_come_from_a_flag_or_the_inputs(cli):
    b = Builder()
    onnx.save(b.model(b.node("Unsqueeze", b.input(randn(3), "x"), b.input([0], "axes:0"))), "rank.onnx")
    assert "compiled at first use, for 'axes:0'" in cli("inspect rank.onnx")
    assert '--input-values "axes:0:..."' in cli("compile rank.onnx", 1)
    cli("compile rank.onnx --input-values axes:0:[1]")
    assert "float32[3, 1]" in cli("run rank.tw")
    np.savez("in.npz", **b.feeds)
    assert "float32[1, 3]" in cli("run rank.onnx -i in.npz")


def test_inspect_finds_what_is_unsupported_however_deep(cli):
    def inspected(model):
        onnx.save(model, "deep.onnx")
        return cli("inspect deep.onnx").partition("Unsupported:")[2]

    odd = helper.make_node("Frobnicate", ["x0"], ["y"], "inner")
    arm = helper.make_graph([odd], "arm", [], [onnx.ValueInfoProto(name="y")])
    assert "Frobnicate: 'inner'" in inspected(
        one_node("If", np.array(True), then_branch=arm, else_branch=arm)[0]
    )
    caller, _ = one_node("Mine", randn(2))
    caller.functions.append(helper.make_function("", "Mine", ["x0"], ["y"], [odd], caller.opset_import))
    assert inspected(caller).strip() == "Frobnicate: 'inner'"
    assert "the type complex64, of 'x0'" in inspected(one_node("Identity", np.ones(2, "complex64"))[0])
    assert "the attribute 'slope'" in inspected(one_node("Relu", randn(2), slope=1)[0])


def test_bfloat16_is_read_from_its_bits_and_written_as_float32(cli):
    model, feeds = one_node("Neg", np.array([1.5, -2], "bfloat16"))
    onnx.save(model, "half.onnx")
    np.savez("in.npz", **feeds)
    cli("run half.onnx -i in.npz -o out.npz")
    assert saved("out.npz")[0].tolist() == [-1.5, 2]


@pytest.mark.slow
def test_the_demo_tunes_and_checks_its_answer(cli):
    assert re.search(
        r"Before tuning: +[\d.]+ ms.*\nAfter tuning: +([\d.]+ ms|the same code).*\nThe answers are right",
        cli("demo --time 1 --threads 1"),
    )


@pytest.mark.parametrize("subcommand", ["tune", "compile", "run", "inspect"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.onnx", "does not exist"),
        ("cut.onnx", "truncated"),
        ("in.npz", "not an ONNX"),
        (".", "directory"),
    ],
)
def test_a_bad_model_file_is_one_message_and_leaves_nothing_behind(cli, subcommand, name, cause):
    Path("cut.onnx").write_bytes(MODEL.SerializeToString()[:999])
    before = set(Path().iterdir())
    assert re.fullmatch(rf"error: .*'{name}'.*{cause}.*\n", cli(f"{subcommand} {name}", 1))
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compile odd.onnx", r"Frobnicate.*'first'.*Twiddle.*'second'"),
        ("compile net.onnx --input-shapes imag:[1]", "Did you mean 'image'"),
        ("compile net.onnx --input-shapes image:[1,3,12,12]", "contradicts"),
        ("compile lookup.onnx --target 'llvm -mcpu=haswel'", "haswell"),
        ("compile lookup.onnx --tuning-records gone.jsonl", "gone.jsonl"),
        ("compile lookup.onnx -o gone/lookup.tw", "cannot write"),
        ("compile lookup.onnx -o ./lookup.onnx", "destroy an input"),
        ("compile built.tw -o again.tw", "a compiled Tilewright model"),
        ("tune conv.onnx -o net.onnx", "is not a .jsonl file"),
        ("run built.tw -i in.npz -o in.npz", "destroy an input"),
        ("run built.tw --no-winograd", "already compiled"),
        ("run gone.tw", "gone.tw"),
        ("run cut.tw", "truncated"),
        ("inspect cut.tw", "truncated"),
        ("run future.tw", "lacks: avx2048"),
        ("run built.tw -i gone.npz", "gone.npz"),
        ("run built.tw -i net.onnx", "not an .npz"),
        ("run built.tw -i objects.npz", "plain arrays"),
        ("run built.tw -i name.npz", "Did you mean 'image'"),
        ("run net.onnx -i name.npz", "Did you mean 'image'"),
        ("run built.tw -i shape.npz", r"shape \[3\]"),
        ("run built.tw -i type.npz", "type float64"),
        ("run lookup.onnx -i ids.npz", "lookup"),
    ],
)
def test_bad_input_is_explained(cli, command, cause):
    Path("cut.tw").write_bytes(Path("built.tw").read_bytes()[:-1])
    write_program(dataclasses.replace(read_program("built.tw"), features=("avx2048",)), "future.tw")
    np.savez("objects.npz", image=np.array([None]))
    np.savez("name.npz", imag=FEEDS["image"])
    np.savez("shape.npz", image=randn(3))
    np.savez("type.npz", image=FEEDS["image"].astype("float64"))
    np.savez("ids.npz", ids=[0, 10, 1])
    assert re.match(rf"error: .*{cause}", cli(command, 1), re.DOTALL)


@pytest.mark.parametrize(
    "flag",
    ["--threads 0", "--trials 1.5", "--time nan", "--input-shapes a:[1,x]", "--input-shapes 'a:[1] a:[2]'"],
)
def test_a_flag_that_cannot_be_read_is_named(cli, flag):
    assert f"argument {flag.split()[0]}" in cli(f"tune net.onnx {flag}", 2)


def test_the_version_is_the_packages(cli):
    assert cli("--version") == f"tilewright {tw.__version__}\n"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_process_fails_with_no_traceback():
    done = python("-m", "tilewright", "run", "gone.onnx")
    assert (done.returncode, done.stderr) == (1, "error: the model 'gone.onnx' does not exist.\n")


def test_help_imports_no_llvm_and_no_onnx():
    done = python("-X", "importtime", "-m", "tilewright", "tune", "--help")
    assert done.returncode == 0 and "--trials" in done.stdout and "tilewright.cli" in done.stderr
    assert not re.search(r"\| +(llvmlite|onnx|numpy)\b", done.stderr)


def imported_by(*words):
    done = python("-X", "importtime", "-m", "tilewright", *words)
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"\| +([\w.]+)$", done.stderr, re.MULTILINE))


@pytest.mark.parametrize("subcommand", ["run", "inspect"])
def test_a_compiled_model_needs_no_compiler_and_no_onnx(subcommand):
    imported = imported_by(subcommand, "built.tw")
    assert "tilewright.runtime" in imported and not imported & {"onnx", "rich", "tilewright.ir"}


def test_an_untuned_compile_imports_neither_the_tuner_nor_the_cluster():
    imported = imported_by("compile", "conv.onnx")
    assert "tilewright.compiler" in imported and not imported & {"tilewright.tuning", "tilewright.cluster"}


def test_input_shapes_can_be_repeated_but_not_contradicted(cli):
    b = Builder()
    onnx.save(
        b.model(b.node("Add", b.input(randn(2), "p", ["m"]), b.input(randn(2), "q", ["n"]))), "two.onnx"
    )
    cli("compile two.onnx --input-shapes p:[1] --input-shapes q:[5]")
    assert [spec.shape for spec in tw.load("two.tw").inputs] == [(1,), (5,)]
    assert "each input once" in cli("compile two.onnx --input-shapes p:[1] --input-shapes p:[5]", status=2)


def test_a_result_never_replaces_a_file_of_another_kind(cli):
    Path("kept.jsonl").write_text("hours of tuning")
    assert "is not a .tw file" in cli("compile conv.onnx -o kept.jsonl", status=1)
    assert Path("kept.jsonl").read_text() == "hours of tuning"


@pytest.mark.slow
def test_devices_lists_limits_and_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tilewright.runtime.gpu.metal", None)
    printed = " ".join(cli("devices").split())
    assert re.search(r"cpu --target 'cpu'.* opencl --target 'opencl'.* KiB shared in a block", printed)
    assert "pip install 'pyobjc" in printed and "Compiles for: gfx803" in printed


def test_devices_prints_a_problem_of_several_lines_as_one_paragraph(cli, monkeypatch):
    def refuse(*_):
        raise tw.TargetError("no compiler.\n  Install one.")

    monkeypatch.setattr("tilewright.codegen.gpu.toolchain.compile_source", refuse)
    assert "\n  Cannot compile: no compiler. Install one.\n" in cli("devices")


@pytest.mark.slow
def test_a_model_is_tuned_compiled_and_run_on_a_gpu(cli):
    following = cli("tune conv.onnx --target opencl --trials 1").splitlines()[-1]
    assert "for opencl/" in cli(following.replace("tilewright", ""))
    assert re.search(r"(?s)Compiled model for opencl.*Launches: \d", cli("inspect conv.tw"))
    assert "on opencl device 0" in cli("run conv.tw --device cl:0 --repeat 1 -o gpu.npz")
    cli("run conv.onnx -o cpu.npz")
    assert_close(*saved("gpu.npz"), *saved("cpu.npz"))
    assert "no opencl device 99" in cli("run conv.tw --device 99", 1)
    assert "compiled for opencl" in cli("run conv.tw --device cuda", 1)
    assert "compiled for cpu" in cli("run built.tw --device 1", 1)


def test_a_gpus_forms_are_shown_with_no_device(cli):
    command = "inspect conv.onnx --target nvidia/nvidia-t4 --show"
    assert "__global__" in cli(f"{command} source")
    assert "mma.sync" in cli(f"{command} ptx --precision float16")
    assert "ptx" in cli("inspect conv.onnx --show ptx", 1)
