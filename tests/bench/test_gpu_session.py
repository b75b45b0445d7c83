"""benchmarks/gpu.py gets one chance on a lent machine, so nothing that fails may stop it."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_crash_a_failure_and_a_hang_are_noted_and_the_rest_goes_on(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu

    session = gpu.Session(SimpleNamespace(output=(path := tmp_path / "out.jsonl"), seconds=60), tmp_path)
    for script, limit in (
        ("kill -9 $$", 60),
        ("echo why; false", 60),
        ("sleep 99", 1.1),
        ("", 0),
        ("echo 1 passed", 60),
    ):
        session.run("test", script, ["sh", "-c", script], limit)
    assert [x["outcome"] for x in results(path)] == [
        "crashed",
        "failed",
        "timed out",
        "no time left",
        "passed",
    ]
    assert results(path)[1]["printed"] == "why\n" and not gpu.summarise(path)


def test_it_is_rehearsed_against_the_fake_driver(tmp_path):
    options = [
        "--fake",
        "--small",
        "--workloads",
        "matmul-1024",
        "--precisions",
        "float16",
        "--tests",
        "memory_is_cleared",
    ]
    command = [sys.executable, BENCHMARKS / "gpu.py", *options, "--output", (path := tmp_path / "out.jsonl")]
    subprocess.run(command, check=True, capture_output=True)
    (test,), (race,) = ([x for x in results(path) if kind in x] for kind in ("test", "race"))
    assert test["outcome"] == "passed" and race["error"] < 1e-3
    kept = path.read_bytes()
    assert subprocess.run(command, capture_output=True).returncode == 2 and path.read_bytes() == kept
