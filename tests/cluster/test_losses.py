"""Workers and schedulers that are absent, or that go in mid-run."""

import signal
import socket
import time
from contextlib import closing
from pathlib import Path

import onnx
import psutil
import pytest
from probe_jobs import Nap, StopTheFirstWorker
from small_models import assert_right, convolution

import tilewright as tw
from tilewright.cluster import client, remote_runner
from tilewright.cluster.remote_runner import connect
from tilewright.select.records import read_records

pytestmark = pytest.mark.slow

MODEL, FEEDS = convolution(32, 24)


def started(servers, count):
    scheduler = servers.start("scheduler --port 0")
    address = servers.address(scheduler)
    workers = [servers.start(f"worker --scheduler {address} --threads 1") for _ in range(count)]
    for worker in workers:
        servers.address(worker)
    return scheduler, address, workers


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_job_moves_on_from_a_worker_that_is_killed_or_stopped(servers, tmp_path):
    _, address, workers = started(servers, 3)
    with closing(connect(address)) as runner:
        for number in (signal.SIGKILL, signal.SIGTERM):
            with pytest.warns(UserWarning, match="lost the worker"):
                last = runner.measure(StopTheFirstWorker(marker := tmp_path / number.name, number))
            job = int(marker.read_text())
            until(lambda job=job: not psutil.pid_exists(job) or psutil.Process(job).status() == "zombie")
    assert sorted(worker.wait() for worker in workers if worker.pid != last) == [-signal.SIGKILL, 0]


def test_tuning_outlives_one_worker_and_resumes_after_losing_them_all(servers):
    _, address, workers = started(servers, 2)
    onnx.save(MODEL, "model.onnx")
    (records := Path("model.jsonl")).touch()
    tuner, seen = servers.start(f"tune model.onnx --scheduler {address} --trials 9999"), []
    for worker in workers:
        until(lambda seen=seen: len(read_records(records)) > len(seen) + 2 or tuner.poll() is not None)
        worker.kill()
        worker.wait()
        seen = read_records(records)
    said = tuner.stdout.read()
    assert tuner.wait() == 1, said
    assert "lost the worker" in said and "every worker with" in said and "Traceback" not in said

    servers.address(servers.start(f"worker --scheduler {address} --threads 1"))
    before = read_records(records)
    tw.tune(MODEL, records=records, trials=2, quiet=True, scheduler=address)
    after = read_records(records)
    assert after[: len(seen)] == seen and len(after) > len(before)
    assert [record.failure for record in after if record.failure] == []
    assert_right(tw.compile(MODEL, records=records, threads=1), MODEL, FEEDS)


def test_a_new_worker_takes_over_and_a_lost_scheduler_ends_all(servers):
    scheduler, address, (first,) = started(servers, 1)
    with closing(connect(address)) as runner:
        servers.address(second := servers.start(f"worker --scheduler {address} --threads 1"))
        first.kill()
        with pytest.warns(UserWarning, match="lost the worker"):
            assert runner.measure(Nap())[2] == second.pid
        scheduler.kill()
        with pytest.raises(tw.TuningError, match=r"the scheduler at .* has gone"):
            runner.measure(Nap())
    said = second.stdout.read()
    assert (second.wait(), "has gone" in said) == (1, True)
    assert said.endswith("imported:\n")  # a worker needs no compiler


def test_no_worker_a_busy_port_and_other_versions_are_named(servers, monkeypatch):
    _, address, _ = started(servers, 0)
    with pytest.raises(tw.TargetError, match="has no workers"):
        connect(address)
    clash = servers.start(f"scheduler --port {address.rpartition(':')[2]}")
    old = servers.start(f"worker --scheduler {address}", PRETENDED_VERSION="0.0.1")
    assert "--port that is free" in clash.stdout.read()
    servers.address(old)
    with pytest.raises(tw.TargetError, match=f"it has Tilewright 0.0.1, and this is {tw.__version__}"):
        connect(address)
    servers.address(servers.start(f"worker --scheduler {address}"))
    monkeypatch.setattr(remote_runner, "version", lambda name: "1999.1")
    with pytest.warns(UserWarning) as caught, closing(connect(address)) as runner:
        assert runner.slots == 1
    said = " ".join(str(warning.message) for warning in caught)
    assert "it has Tilewright 0.0.1" in said and "this machine has 1999.1" in said


@pytest.mark.parametrize("listening", [False, True], ids=["closed", "mute"])
def test_an_address_with_no_scheduler_is_an_error(monkeypatch, listening):
    monkeypatch.setattr(client, "_CONNECTING", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listening:
            ours.listen()
        with pytest.raises(tw.TuningError, match=r"no scheduler answers at tcp://127\.0\.0\.1"):
            connect(f"localhost:{ours.getsockname()[1]}")
