"""`tilewright bench` races the peers that there are, and fails if the answers differ."""

import json
import os
import statistics
import sys

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, parsed, randn
from small_models import classifier, decoder

from tilewright.bench import job, peers, rounds
from tilewright.cli import main
from tilewright.options import Options
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

BENCH = ["bench", "net.onnx", "--threads", "1", "--rounds", "2"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier("batch")[0], "net.onnx")


@pytest.fixture
def one_peer(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)


def test_both_peers_agree_and_the_json_follows_from_its_rounds(capsys):
    np.savez("in.npz", image=randn(3, 16, 12, 12))
    assert main([*BENCH, "--json", "-i", "in.npz"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["inputs"] == {"image": {"dtype": "float32", "shape": [3, 16, 12, 12], "made_up": False}}
    assert (result["agrees"], result["tolerance"], result["failures"]) == (True, 2e-4, {})
    assert list(result["peers"]) == ["onnxruntime", "openvino"]
    for peer in result["peers"].values():
        ratios = np.divide(peer["rounds_ms"], result["tilewright"]["rounds_ms"])
        assert peer["speedup"] == pytest.approx(statistics.median(ratios)) and peer["difference"] < 2e-5
    assert sys.modules["openvino_telemetry"] is None


def test_one_peer_is_enough_and_dynamic_inputs_are_made_up(one_peer, capsys):
    onnx.save(decoder(), "net.onnx")
    assert main([*BENCH, "--input-shapes", "cache:[2,5,8]"]) == 0
    printed = capsys.readouterr().out
    assert "'ids': int64[2, 128], made up" in printed and "OpenVINO is not installed" in printed
    assert "The answers agree with ONNX Runtime's" in printed


def test_no_peer_is_an_error_that_says_what_to_install(one_peer, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(BENCH) == 1
    assert "pip install 'onnxruntime" in capsys.readouterr().err


def test_a_different_answer_fails_and_a_peer_that_cannot_run_is_named(monkeypatch, capsys):
    def slightly_off(*arguments):
        run = peers.onnxruntime(*arguments)
        return lambda: [x * 1.001 for x in run()]

    def refusing(*_):
        raise RuntimeError("no such\noperator")

    monkeypatch.setitem(peers.PEERS, "onnxruntime", slightly_off)
    monkeypatch.setitem(peers.PEERS, "openvino", refusing)
    assert main(BENCH) == 1
    printed = capsys.readouterr()
    assert "the answers differ" in printed.err and "1.0e-03" in printed.out and "agree" not in printed.out
    assert "OpenVINO could not run the model: 'no such operator'" in printed.out
    assert main([*BENCH, "--tolerance", "2e-3"]) == 0
    monkeypatch.setitem(peers.PEERS, "onnxruntime", refusing)
    assert main(BENCH) == 1
    assert "no peer could run the model" in capsys.readouterr().err


def quantised():
    b, scale = Builder(), np.float32(0.01)
    return b.model(b.node("DequantizeLinear", b.node("QuantizeLinear", b.input(randn(64)), scale), scale))


def test_peers_that_are_far_apart_widen_no_tolerance(monkeypatch, capsys):
    def scaled(factor):
        return lambda *a: lambda: [x * factor for x in peers.onnxruntime(*a)()]

    onnx.save(quantised(), "net.onnx")
    monkeypatch.setitem(peers.PEERS, "onnxruntime", scaled(1.2))
    monkeypatch.setitem(peers.PEERS, "openvino", scaled(0.8))
    assert main([*BENCH, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["agrees"], result["tolerance"]) == (None, 5e-2)
    assert result["verdict"].startswith("Cannot tell")


@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN", "INT4"])
def test_types_that_peers_give_as_bits_are_compared_as_numbers(name, monkeypatch):
    b, numbers = Builder(), np.float32([[1, -2, 3], [4, 0, -6]])
    onnx.save(b.model(b.node("Cast", b.input(numbers), to=getattr(onnx.TensorProto, name))), "net.onnx")
    flags = {"threads": 1, "rounds": 1, "seconds": 0, "tolerance": None, "say": print}
    monkeypatch.setattr(job, "race", lambda runs, *_, **__: {x: {"rounds_ms": [1]} for x in runs})
    outcome = job.bench("net.onnx", parse_target("cpu", 1), Options(), b.feeds, **flags)
    assert outcome.judgement.verdict == "agree" and set(outcome.errors.values()) == {0}


def test_a_random_model_cannot_be_judged(one_peer, capsys):
    b = Builder()
    onnx.save(b.model(b.node("RandomNormalLike", b.input(randn(500)))), "net.onnx")
    assert main(BENCH) == 0
    printed = capsys.readouterr().out
    assert "Cannot tell whether the answers are right" in printed and "agree" not in printed


def test_paired_rounds_cancel_a_drifting_machine(monkeypatch):
    now = [0.0]

    def taking(seconds):
        def run():
            now[0] += seconds * (1 + now[0])  # the machine slows as it goes

        return run

    monkeypatch.setattr(rounds.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(rounds, "settle", lambda: True)
    monkeypatch.setattr(rounds, "foreign_cpu", lambda: 0)
    times = rounds.race({"slow": taking(3e-3), "quick": taking(1e-3)})
    assert times["slow"]["rounds_ms"][-1] > 2 * times["slow"]["rounds_ms"][0]
    assert rounds.paired(times["slow"], times["quick"]) == pytest.approx(3, rel=0.02)


def test_a_compiled_file_races_against_the_onnx_file_beside_it_or_runs_alone(one_peer, capsys):
    assert main(["compile", "net.onnx", "--threads", "1", "--input-shapes", "image:[2,16,12,12]"]) == 0
    command = ["bench", "net.tw", "--rounds", "2", "--json"]
    capsys.readouterr()
    assert main(command) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["agrees"], result["threads"], result["inputs"]["image"]["shape"][0]) == (True, 1, 2)
    onnx.save(decoder(), "other.onnx")
    assert main([*command, "--onnx", "other.onnx"]) == 1
    assert "the file that it was compiled from" in capsys.readouterr().err
    os.remove("net.onnx")
    assert main(command) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["peers"] == {} and "--onnx" in printed.err


def test_cheaper_arithmetic_is_raced_against_the_peers_own(one_peer, capsys):
    onnx.save(parsed("g (float[32, 256] x) => (y) { y = MatMul(x, w) }", w=randn(256, 256)), "net.onnx")
    assert main([*BENCH, "--precision", "float16", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    ((mode,), ours) = result["reduced"], result["peers"]["onnxruntime"]["difference"]
    assert (mode["peer"], mode["arithmetic"]) == ("onnxruntime", "int8")
    assert result["tilewright"]["arithmetic"] == "float16" and 1e-5 < ours < 1e-3 < mode["error"]
    assert main([*BENCH, "--precision", "float16"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert ("float16", f"{ours:.1e}") == (rows[1][-3], rows[1][-1]) and "int8" in rows[3]
    assert os.listdir() == ["net.onnx"]
