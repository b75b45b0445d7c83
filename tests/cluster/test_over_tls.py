"""One scheduler with mutual TLS, two workers for this machine's CPU and one for its OpenCL device."""

import pickle
import re
import shlex
import socket
import ssl
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from host_targets import FOREIGN
from onnx_builder import Builder, randn, run_onnxruntime
from probe_jobs import Crash, Mistake, Nap
from small_models import (
    assert_close,
    assert_right,
    bfloat16_weights,
    classifier,
    convolution,
    embedding,
    running_sums,
)

import tilewright as tw
from tilewright.cli import main
from tilewright.cluster import make_certificates, remote_model, remote_runner
from tilewright.cluster.remote_runner import connect
from tilewright.select.records import read_records
from tilewright.target import parse_target
from tilewright.tuning.runner import TrialFailure

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
COMMANDS = re.findall(r"^tilewright (.*)$", re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1], re.MULTILINE)
MODEL, FEEDS = classifier()


@pytest.fixture(scope="module")
def cluster(shared_servers):
    """Started by the manual's commands, on a free port."""
    servers, (certificates, scheduler, *workers) = shared_servers, COMMANDS[:4]
    assert servers.start(certificates).wait() == 0
    processes = [servers.start(scheduler.removesuffix("&").replace("8786", "0"))]
    address = servers.address(processes[0])
    for command in (*workers, workers[0].replace("&", "--target opencl")):
        processes.append(servers.start(command.removesuffix("&").replace("tls://127.0.0.1:8786", address)))
    return SimpleNamespace(
        address=address,
        processes=processes,
        addresses=[address, *map(servers.address, processes[1:])],
        where={"scheduler": address, "certificates": servers.folder / "keys"},
        flags=["--scheduler", address, "--certificates", str(servers.folder / "keys")],
    )


@pytest.fixture(autouse=True)
def folder(shared_servers, monkeypatch):
    monkeypatch.chdir(shared_servers.folder)
    onnx.save(MODEL, "model.onnx")


def test_the_manuals_commands_tune_compile_and_run(cluster, shared_servers):
    Path("model.jsonl").unlink(missing_ok=True)
    np.savez("in.npz", **FEEDS)
    for command in (*COMMANDS[4:-1], f"{COMMANDS[-1]} --inputs in.npz"):
        process = shared_servers.start(command.replace("tls://127.0.0.1:8786", cluster.address))
        said = process.stdout.read()
        assert process.wait() == 0, said
        assert "warning" not in said.lower()
    assert "Time of 10 runs on a worker" in said
    assert said.endswith("imported:\n")
    with np.load("out.npz") as outputs:
        assert_close(outputs.values(), run_onnxruntime(MODEL, FEEDS))
    records = read_records("model.jsonl")
    assert {(r.device, r.failure) for r in records} == {(parse_target("cpu").device, None)}
    assert len({r.task for r in records if r.checked}) == 4


def test_the_manuals_python_runs(cluster):
    code = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    exec(code.replace("tls://127.0.0.1:8786", cluster.address), names := {})
    assert_close(names["outputs"].values(), run_onnxruntime(MODEL, names["feeds"]))


def test_a_gpu_is_tuned_for_and_run_on_by_its_own_worker(cluster, tmp_path):
    (model, feeds), records = convolution(), tmp_path / "gpu.jsonl"
    tw.tune(model, target="opencl", records=records, trials=1, quiet=True, **cluster.where)
    assert {(r.device, r.failure) for r in read_records(records)} == {(parse_target("opencl").device, None)}
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_right(tw.compile(model, target="opencl", records=records, **cluster.where), model, feeds)


def test_each_server_listens_on_one_loopback_port_and_no_other(cluster):
    for process, address in zip(cluster.processes, cluster.addresses):
        open_ = [c.laddr for c in psutil.Process(process.pid).net_connections() if not c.raddr]
        assert [f"tls://{ip}:{port}" for ip, port in open_] == [address]


def test_a_client_with_no_certificate_is_refused_by_the_scheduler_and_by_each_worker(cluster):
    def greeting(address, *certificate):
        context = ssl.create_default_context(cafile="keys/ca.pem")
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
        if certificate:
            context.load_cert_chain(*certificate)
        port = int(address.rpartition(":")[2])
        try:
            with context.wrap_socket(socket.create_connection(("127.0.0.1", port), timeout=60)) as stream:
                return stream.recv(8)
        except (ssl.SSLError, ConnectionError):
            return b""

    for address in cluster.addresses:
        assert greeting(address, "keys/client.pem")
        assert not greeting(address)


def test_a_tuner_without_the_clusters_certificates_is_told_so(cluster, tmp_path, capsys):
    make_certificates(tmp_path)
    tune = ["tune", "model.onnx", "-o", "refused.jsonl", "--scheduler"]
    assert main([*tune, cluster.address.replace("tls", "tcp")]) == 1
    assert "give them with --certificates" in capsys.readouterr().err
    assert main([*tune, cluster.address, "--certificates", str(tmp_path)]) == 1
    assert "files from the same run of `tilewright certificates`" in capsys.readouterr().err
    (tmp_path / "ca.pem").write_bytes(Path("keys/ca.pem").read_bytes())  # it is no secret
    assert main([*tune, cluster.address, "--certificates", str(tmp_path)]) == 1
    assert "refused the connection" in capsys.readouterr().err
    assert not Path("refused.jsonl").exists()


def test_two_tuners_and_two_workers_time_one_job_at_a_time_on_one_cpu(cluster):
    with closing(connect(**cluster.where)) as a, closing(connect(**cluster.where)) as b:
        assert (a.slots, b.slots) == (2, 2)
        with ThreadPoolExecutor(4) as pool:
            naps = sorted(pool.map(lambda runner: runner.measure(Nap(0.05)), [a, b] * 6))
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(naps))
    assert {nap[2] for nap in naps} == {process.pid for process in cluster.processes[1:3]}


def test_a_crash_or_a_hang_costs_its_job_and_no_worker(cluster):
    with closing(connect(**cluster.where)) as runner:
        for job, kind in ((Crash(), "crash"), (Nap(100, timeout=0.2), "hang")):
            with pytest.raises(TrialFailure, match=kind):
                runner.measure(job)
        assert {runner.measure(Nap())[2] for _ in range(2)} == {
            process.pid for process in cluster.processes[1:3]
        }


def test_a_worker_tunes_bfloat16_weights_and_tells_a_jobs_own_error(cluster, tmp_path):
    with closing(connect(**cluster.where)) as runner:
        for _ in range(runner.slots):  # each worker then starts a process that has seen no model
            with pytest.raises(TrialFailure, match=r"^error: TypeError .*'posit8' not understood$"):
                runner.measure(Mistake())
    tw.tune(bfloat16_weights()[0], records=tmp_path / "r", trials=1, quiet=True, **cluster.where)
    (record,) = read_records(tmp_path / "r")
    assert "const bfloat16" in record.task and record.checked


def test_a_large_job_travels_in_pieces(cluster, monkeypatch):
    monkeypatch.setattr(remote_runner, "_PIECE", 1000)
    luggage = np.random.default_rng(0).bytes(10_000)
    with closing(connect(**cluster.where)) as runner:
        assert runner.measure(Nap(luggage=luggage))[3] == luggage


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--target cuda", "another kind"),
        (f"--target '{FOREIGN}'", "but this is"),
        ("--threads 999", "--threads"),
    ],
)
def test_with_no_matching_worker_the_error_lists_them_all(cluster, capsys, flags, reason):
    assert main(["tune", "model.onnx", "-o", "none.jsonl", *cluster.flags, *shlex.split(flags)]) == 1
    error = capsys.readouterr().err
    assert all(text in error for text in (reason, *cluster.addresses, parse_target("opencl").device))


def test_a_file_for_another_machine_is_refused_before_it_is_sent(cluster, capsys):
    assert main(["compile", "model.onnx", "--target", FOREIGN, "-o", "far.tw"]) == 0
    assert main(["run", "far.tw", *cluster.flags]) == 1
    assert "serves this model" in capsys.readouterr().err


def test_a_workers_address_is_not_taken_for_a_schedulers(cluster):
    with pytest.raises(tw.TuningError, match="is a Dask Worker"):
        connect(cluster.addresses[1], certificates="keys")


def test_a_model_travels_only_once(cluster, monkeypatch):
    model, sent = tw.compile(MODEL, **cluster.where), []
    measure = remote_runner.RemoteRunner.measure
    monkeypatch.setattr(
        remote_runner.RemoteRunner,
        "measure",
        lambda runner, job, stay: sent.append(job.program) or measure(runner, job, stay),
    )
    for _ in range(3):
        assert_right(model, MODEL, FEEDS)
    assert [program is not None for program in sent] == [False, True, False, False]


def test_a_pickled_model_makes_its_own_connection_and_is_not_saved_over_its_keys(cluster):
    (proto, feeds), where = convolution(), cluster.where
    tw.compile(proto, **where).save("pickled.tw")
    for model in (tw.compile(proto, **where), remote_model.load("pickled.tw", **where)):
        twin = pickle.loads(pickle.dumps(model))
        np.testing.assert_equal(twin.run(feeds), model.run(feeds))
        with pytest.raises(tw.InputError, match="destroy an input"):
            twin.save(Path(where["certificates"], "client.pem"))


def test_remote_models_keep_dynamic_shapes_errors_and_random_numbers(cluster):
    b = Builder()
    noise = b.model(b.node("RandomUniformLike", b.input(randn(5), "x"), seed=1.0))
    sums, lookup, remote = (tw.compile(m, **cluster.where) for m in (running_sums(), embedding()[0], noise))
    local = tw.compile(noise)
    for steps in (4, 0, 50):  # three models, which is more than a worker keeps
        rows = randn(steps, 3)
        assert_close(sums.run({"rows": rows}).values(), [rows.cumsum(0)])
        assert_close(remote.run(b.feeds).values(), local.run(b.feeds).values())
        with pytest.raises(tw.InputError, match="lookup"):
            lookup.run({"ids": [0, 10, 0]})
    with pytest.raises(tw.InputError, match="missing input 'ids'"):
        lookup.run({})
