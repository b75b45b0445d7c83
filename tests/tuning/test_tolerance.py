"""Tuning to a tolerance. Times are made up here: each arithmetic is quicker than the one before it."""

import json

import numpy as np
import onnx
import pytest
from onnx_builder import parsed, randn

import tilewright as tw
from tilewright.cli import main
from tilewright.driver import compilation_of, compile_program
from tilewright.frontend import open_model
from tilewright.graph.layers import ARITHMETICS
from tilewright.options import Options
from tilewright.runtime import engine_of
from tilewright.select.records import read_records
from tilewright.target import parse_target
from tilewright.tuning import arithmetic
from tilewright.tuning.record_files import prune_file

pytestmark = pytest.mark.slow
SAMPLES = [{"x": x} for x in randn(12, 40, 256)]


def model(change=0):
    """The branch through `faint` hardly reaches the output, so only it can be in bytes."""
    first, second, faint = randn(3, 256, 256) / 16
    return parsed(
        """g (float[40, 256] x) => (y) {
            a = MatMul(x, first)  b = Add(a, bias)  c = Relu(b)  d = MatMul(c, second)
            e = MatMul(c, faint)  f = Mul(e, little)  y = Add(d, f)
        }""",
        first=first,
        second=second,
        faint=faint,
        bias=randn(256) + change,
        little=0.01,
    )


def arithmetics_of(compiled):
    kinds = [
        kernel.arithmetic
        for kernel in engine_of(compiled).program.kernels
        if "matmul" in str(kernel.operators)
    ]
    return sorted(
        "float32" if kind == "float32" else "int16" if "wd" in kind or "wss" in kind else "int8"
        for kind in kinds
    )


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    def savings(tuner):
        return [], {key: {"int16": 1, "int8": 2} for key in tuner._plain}

    def time(engine, feeds, runs):
        return [1 / (1 + sum("integer" in str(kernel.operators) for kernel in engine.program.kernels))]

    path = tmp_path_factory.mktemp("tolerance") / "r.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arithmetic.ArithmeticTuner, "_savings", savings)
        patch.setattr(arithmetic.LocalEngine, "time", time)
        patch.setattr("tilewright.driver._FOR_SCHEDULES", 1000)
        for tolerance in (1e-6, 2e-3, 0.2):
            tw.tune(model(), records=path, samples=SAMPLES[:6], tolerance=tolerance, threads=2, quiet=True)
    return path


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [(1e-6, ["float32"] * 3), (5e-3, ["int16", "int16", "int8"]), (0.2, ["int8"] * 3)],
)
def test_each_layer_gets_what_the_outputs_can_bear(records, tolerance, expected):
    compiled, exact = (
        tw.compile(model(), records=records, tolerance=tolerance, threads=1),
        tw.compile(model()),
    )
    assert arithmetics_of(compiled) == expected
    for feeds in SAMPLES[6:]:
        wanted = exact.run(feeds)["y"]
        assert np.abs(compiled.run(feeds)["y"] - wanted).max() <= tolerance * np.abs(wanted).max()


def test_without_a_tolerance_no_record_makes_a_model_less_exact(records):
    with pytest.warns(UserWarning, match="only arithmetic for a tolerance"):
        assert arithmetics_of(tw.compile(model(), records=records)) == ["float32"] * 3


@pytest.mark.filterwarnings("ignore:no record")
@pytest.mark.parametrize(
    ("change", "tolerance", "target", "message"),
    [
        (1e-3, 0.2, "cpu", "these weights"),
        (0, 1e-7, "cpu", "a tolerance of 1e-07 or less"),
        (0, 0.2, "llvm -mcpu=neoverse-n2", "aarch64"),
    ],
)
def test_a_mixture_is_for_its_own_weights_tolerance_and_device(records, change, tolerance, target, message):
    with pytest.warns(UserWarning, match=f"no arithmetic that was tuned for {message}"):
        options = Options(records=records, tolerance=tolerance)
        groups = compilation_of(model(change), parse_target(target, 2), options).partition.groups
    assert {group.anchor.op.__name__ for group in groups if group.anchor} == {"matmul"}


def test_the_digest_sees_into_functions_and_given_values(records):
    def digest(number):
        proto = model()
        body = f"y = Constant<value = float {{{number}}}>()"
        text = f'<domain: "local", opset_import: ["": 17]> f () => (y) {{ {body} }}'
        proto.functions.append(onnx.parser.parse_function(text))
        return open_model(proto).weights_digest()

    assert digest(1) == digest(1) != digest(2)
    with pytest.warns(UserWarning, match="tuned for these weights"):
        tw.compile(model(), records=records, tolerance=0.2, input_values=SAMPLES[0])


def test_it_follows_the_weights_into_a_file_and_survives_pruning(records, tmp_path):
    onnx.save(model(), tmp_path / "m.onnx", save_as_external_data=True)
    (pruned := tmp_path / "r.jsonl").write_bytes(records.read_bytes())
    assert prune_file(pruned) == (3, 3)
    assert arithmetics_of(tw.compile(tmp_path / "m.onnx", records=pruned, tolerance=0.2)) == ["int8"] * 3


def test_the_command_measures_and_says_what_it_reached(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(), "m.onnx")
    for number, feeds in enumerate(SAMPLES[:3]):
        np.savez(f"{number}.npz", **feeds)
    assert (
        main(["tune", "m.onnx", "--tolerance", "1e-2", "--time", "1", "--samples", "0.npz", "1.npz", "2.npz"])
        == 0
    )
    out, err = capsys.readouterr()
    assert "--tuning-records m.jsonl --tolerance 0.01" in out
    assert "1 sample held out" in err or "stays in float32" in err
    (record,) = read_records("m.jsonl")
    assert record.error <= 0.8 * record.tolerance and set(record.choices) <= set(ARITHMETICS)
    assert main(["records", "show", "m.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tasks"][0]["mixtures"][0]["tolerance"] == 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 1e-2}, "needs samples"),
        ({"tolerance": 1e-2, "samples": SAMPLES[:1]}, "at least two real inputs"),
        ({"tolerance": 1e-2, "samples": SAMPLES[0]}, "a list of at least two"),
        ({"samples": SAMPLES}, "samples are for tuning to a tolerance"),
        ({"tolerance": 2, "samples": SAMPLES}, "between 0 and 1"),
        ({"tolerance": 1e-2, "precision": "int16"}, "not both"),
        ({"tolerance": 1e-2, "samples": [{"z": 1}] * 2}, "sample 1 of 2: .*'z'"),
        ({"tolerance": 1e-2, "samples": [{"x": np.zeros((40, 256), "f4")} for _ in range(3)]}, "all alike"),
        ({"tolerance": 1e-2, "samples": SAMPLES, "tasks": [0]}, "changes which tasks"),
    ],
)
def test_what_is_missing_is_named(tmp_path, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.tune(model(), records=tmp_path / "r.jsonl", **options)


def test_compiling_to_a_tolerance_needs_records_and_a_cpu(records):
    with pytest.raises(tw.InputError, match="needs the records"):
        tw.compile(model(), tolerance=1e-2)
    with pytest.raises(tw.UnsupportedError, match="is for CPUs"):
        compile_program(model(), parse_target("nvidia/nvidia-t4"), Options(records=records, tolerance=1e-2))


def test_an_output_that_changes_its_shape_or_stops_being_finite_is_beyond_any_tolerance():
    exact = [np.float32([1, -np.inf, 4])]
    assert arithmetic._errors([np.float32([2, -np.inf, 4])], exact) == (0.25, 0.25**2 / 2)
    for wrong in ([1, 4], [1, 0, 4], [np.nan, -np.inf, 4]):
        assert arithmetic._errors([np.float32(wrong)], exact)[0] == np.inf
