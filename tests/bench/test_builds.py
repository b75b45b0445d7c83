"""Tuning is credited only with builds that it changed."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from compiling import tasks_of
from small_models import convolution

import tilewright as tw
from tilewright.bench.rounds import is_same_build
from tilewright.options import Options
from tilewright.select.records import Record
from tilewright.target import parse_target
from tilewright.tuning.record_files import append_records

pytestmark = pytest.mark.slow

MODEL, FEEDS = convolution(16, 6)


def records_of(candidate, path, device):
    (task,) = tasks_of(MODEL, device, Options())
    choices = task.candidates[candidate].choices
    append_records(path, [Record(task.key, device.device, device.threads, choices, 1e-3, checked=True)])
    return path


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_records_of_the_default_give_the_same_build_and_others_do_not(tmp_path, target):
    device = parse_target(target, 1)
    files = [None, *(records_of(n, tmp_path / f"{n}.jsonl", device) for n in (0, -1))]
    untuned, default, other = (tw.compile(MODEL, target=device, records=file) for file in files)
    assert is_same_build(untuned, default) and not is_same_build(untuned, other)


def test_the_benchmark_races_one_build_once_and_reports_no_gain(tmp_path, monkeypatch):
    def each_quicker(runs, *_, **__):
        steady = {"ratio": 1, "clean_rounds": 1, "settled": True}
        return {name: {"median_ms": 9 - n, "rounds_ms": [9 - n], **steady} for n, name in enumerate(runs)}

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    race = importlib.import_module("race")
    monkeypatch.setattr(race.peers, "race", each_quicker)
    onnx.save(MODEL, tmp_path / "net.onnx")
    records = records_of(0, tmp_path / "net.jsonl", parse_target("cpu", 1))
    args = SimpleNamespace(threads=1, tune=0, busy=0, rounds=1, seconds=1, dynamic=False, precision="float32")
    args.target = "cpu"
    results = {"net": race.race_model(tmp_path / "net.onnx", FEEDS, records, args)}
    assert race.means(results)["tuned"] == race.means(results)["untuned"] == pytest.approx(9 / 6)
    assert "| 1.50 | same |" in race.table(results, race.describe_machine(1))
