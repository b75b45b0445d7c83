"""What scripts rely on: the shapes that `--json` prints, and the flags that the manual lists."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builder import one_node, randn
from small_models import unsupported

from tilewright.cli import build_parser

PAGE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
INPUTS = [
    {"name": "x0", "dtype": "float32", "shape": [1, 2]},
    {"name": "x1", "dtype": "float32", "shape": [2, 2]},
]
OUTPUTS = [{"name": "n0:0", "dtype": "float32", "shape": [1, 2]}]


@pytest.fixture
def printed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(one_node("MatMul", randn(1, 2), randn(2, 2))[0], "m.onnx")

    def printed(command):
        fields = json.loads(cli(f"{command} --json"), parse_constant=pytest.fail)
        assert fields.pop("version") == 1 and all(f"`{key}`" in PAGE for key in fields)
        return fields

    return printed


def test_inspect_describes_an_onnx_file(printed):
    assert printed("inspect m.onnx") == {
        "format": "onnx",
        "opset": 21,
        "inputs": INPUTS,
        "outputs": [{"name": "n0:0", "dtype": "undefined", "shape": None}],
        "operators": {"MatMul": 1},
        "unsupported": [],
        "needs": {"values": [], "shapes": []},
    }
    onnx.save(unsupported(), "odd.onnx")
    assert printed("inspect odd.onnx")["unsupported"] == ["Frobnicate: 'first'", "Twiddle: 'second'"]


def test_tune_gives_its_tasks_and_the_command_that_compiles(printed):
    tuned = printed("tune m.onnx --trials 1 --threads 1")
    (task,) = tuned["tasks"]
    assert [*task] == ["task", "device", "threads", "sizes", "records", "best", "failures"]
    assert task["best"]["ms"] > 0 and task["best"]["choices"]["algorithm"] == "direct"
    assert printed(f"records show {tuned['records']}") == {"tasks": [task]}
    assert printed(shlex.join(tuned["next"][1:])) == {
        "output": "m.tw",
        "bytes": Path("m.tw").stat().st_size,
        "device": task["device"],
        "threads": 1,
        "inputs": INPUTS,
        "outputs": OUTPUTS,
        "coverage": "1 of 1 kernels found a record.",
    }
    saved = printed("inspect m.tw")
    assert [*saved] == ["format", "kind", "arch", "features", "threads", "inputs", "outputs", "bytes"]
    assert (saved["kind"], saved["outputs"], [*saved["bytes"]]) == (
        "cpu",
        OUTPUTS,
        ["code", "weights", "arena"],
    )


def test_run_gives_what_its_flags_ask_for(printed):
    assert printed("run m.onnx") == {"outputs": OUTPUTS, "made_up": ["x0", "x1"]}
    np.save("x1.npy", np.float32([[np.nan, 1], [0, 2]]))
    ran = printed("run m.onnx -i x1.npy --fill-mode ones --print-top 2 --repeat 3 --profile --threads 1")
    assert ran["top"] == [{"index": 1, "value": 3}, {"index": 0, "value": None}]
    assert [*ran["time"]] == ["mean_ms", "median_ms", "max_ms", "min_ms", "std_ms", "runs_ms"]
    assert sorted(ran["time"]["runs_ms"]) == [ran["time"][f"{name}_ms"] for name in ("min", "median", "max")]
    (kernel,) = ran["profile"]
    assert kernel.pop("ms") > 0 and kernel.pop("roofline_ms") > 0
    work = {"operations": 8, "weight_bytes": 0, "other_bytes": 32}
    assert kernel == {"number": 0, "name": "n0:0", "operators": ["matmul"], "calls": 1, **work}


def test_devices_lists_each_back_end(printed):
    cpu, *gpus = printed("devices")["back_ends"]
    assert [*cpu] == ["kind", "devices", "compiles_for", "problems"]
    assert [*cpu["devices"][0]] == ["target", "name", "units"]
    assert [gpu["kind"] for gpu in gpus] == ["cuda", "rocm", "metal", "opencl", "webgpu"]


def parsers(parser):
    yield parser
    for action in parser._actions:
        for inner in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from parsers(inner)


def test_the_manual_names_every_subcommand_and_flag_and_no_other():
    every = list(parsers(build_parser()))
    flags = {flag for x in every for action in x._actions for flag in action.option_strings if flag[1] == "-"}
    assert set(re.findall(r"(?<=[` ])--[a-z][a-z-]*", PAGE)) == flags
    assert [x.prog for x in every[1:] if not re.search(rf"[` ]{x.prog.split()[-1]}\b", PAGE)] == []


def test_the_help_of_every_subcommand_has_an_example_that_parses():
    root, *subcommands = parsers(build_parser())
    for subcommand in subcommands:
        assert subcommand.epilog.startswith(f"example: {subcommand.prog}")
        root.parse_args(shlex.split(subcommand.epilog)[2:])
