"""Kernels that crash, hang or lie, and processes that are killed: no finished trial is lost."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial

import pytest
from compiling import calls_of
from probe_jobs import Mistake
from small_models import assert_right, classifier, convolution

import tilewright as tw
from tilewright.codegen import compile_object
from tilewright.options import Options
from tilewright.runtime import ENTRY
from tilewright.select.records import read_records
from tilewright.target import parse_target
from tilewright.tuning import measurer
from tilewright.tuning.record_files import append_records
from tilewright.tuning.runner import LocalRunner, TrialFailure, WorkerProcess
from tilewright.tuning.timing import TimeKernels

pytestmark = pytest.mark.slow

MODEL, FEEDS = convolution(16, 6)
SABOTAGE = {
    "crash": "call void @llvm.trap()\nunreachable",
    "hang": "br label %again\nagain:\nbr label %again",
    "wrong answer": "ret i32 0",  # which is also quicker than any right kernel
}
# Hundreds of points, which are all the same kernel. A shell may have had us ignore SIGINT.
ENDLESS = """
import signal, sys, tilewright as tw
signal.signal(signal.SIGINT, signal.default_int_handler)
x = tw.te.placeholder((64,), name="x")
def space(s, target, choose):
    choose("n", range(1, 500))
y = tw.te.compute((64,), lambda i: x[i] + 1, "y")
tw.tune([x, y], space=space, records=sys.argv[1], trials=int(sys.argv[2]), threads=1, quiet=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def trials_in(path):
    return [record for record in read_records(path) if record.kind == "trial"]


def tune(path, trials, model=MODEL, quiet=True):
    tw.tune(model, records=path, trials=trials, threads=1, quiet=quiet, winograd=False)
    return trials_in(path)


def spoilt(program, kind):
    text = f"declare void @llvm.trap()\ndefine i32 @{ENTRY}() {{\n{SABOTAGE[kind]}\n}}"
    return dataclasses.replace(program, objects=(compile_object(text, parse_target()),))


def sabotage(monkeypatch, kind, numbers, title=""):
    """Give the candidates built in these turns, for tasks with this title, an entry that misbehaves."""
    real, turns = measurer.CandidateBuilder.start, iter(range(10**6))

    def start(builder, task, wanted):
        finish = real(builder, task, wanted)
        if not task.title.startswith(title):
            return finish
        return lambda: [
            x._replace(program=spoilt(x.program, kind)) if next(turns) in numbers else x for x in finish()
        ]

    monkeypatch.setattr(measurer.CandidateBuilder, "start", start)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children_of(pid):
    listed = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True).stdout
    return [int(line.split()[0]) for line in listed.splitlines() if int(line.split()[1]) == pid]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize("kind", SABOTAGE)
def test_a_bad_candidate_costs_one_trial_and_never_wins(path, monkeypatch, capsys, kind):
    sabotage(monkeypatch, kind, [2])
    monkeypatch.setattr(measurer, "_LEAST_TIMEOUT", 2.0 if kind == "hang" else 60.0)
    trials = tune(path, 4, quiet=False)
    (bad,) = (record for record in trials if record.failure)
    assert len(trials) == 4 and bad.failure.startswith(kind) and not bad.checked and not bad.seconds
    assert all(record.choices != bad.choices for record in read_records(path) if record.checked)
    said = capsys.readouterr().err
    assert f"4 trials (failed: 1 {kind})" in said and said.count(f"1 failed ({bad.failure})") == 1
    assert_right(tw.compile(MODEL, records=path, threads=1), MODEL, FEEDS)


def test_a_default_that_fails_gives_way_to_the_next(path, monkeypatch):
    sabotage(monkeypatch, "wrong answer", [0])
    bad, good = tune(path, 2)
    assert bad.failure == "wrong answer" and good.checked
    assert [record.choices for record in read_records(path) if record.checked] == [good.choices]


def test_llvm_ending_its_process_costs_one_trial(path, monkeypatch):
    real, turns = WorkerProcess.call, iter([True])

    def call(process, request, timeout):
        aborts = getattr(request, "func", None) is measurer._program_of and next(turns, False)
        return real(process, os.abort if aborts else request, timeout)

    monkeypatch.setattr(WorkerProcess, "call", call)
    bad, good = tune(path, 2)
    assert bad.failure.startswith("crash") and bad.failure.endswith("while compiling") and good.checked


def test_a_task_with_no_good_trial_keeps_its_default_and_the_others_go_on(path, monkeypatch):
    sabotage(monkeypatch, "wrong answer", range(5), "conv")
    (model, feeds), said = classifier(), []
    with pytest.warns(
        UserWarning, match=r"every trial of task \d, conv.*\(wrong answer\). It keeps its default"
    ):
        trials = tune(path, 8, model)
    assert sorted(record.checked for record in trials) == [False] * 5 + [True] * 3
    calls_of(model, parse_target("cpu", 1), Options(records=path), said.append)
    assert "1 with no good trial (wrong answer)" in said[0]
    assert_right(tw.compile(model, records=path, threads=1), model, feeds)


def test_it_is_an_error_if_every_trial_fails(path, monkeypatch):
    sabotage(monkeypatch, "wrong answer", [0, 1])
    with pytest.raises(tw.TuningError, match=r"every trial failed \(wrong answer\)"):
        tune(path, 2)


def test_an_error_while_measuring_is_told_once_and_its_trials_are_tried_again(path, monkeypatch, capfd):
    real, model = LocalRunner.measure, classifier()[0]
    with monkeypatch.context() as patch, pytest.raises(tw.TuningError) as caught:
        patch.setattr(LocalRunner, "measure", lambda runner, job: real(runner, Mistake()))
        tune(path, 2, model, quiet=False)
    said = "".join([*capfd.readouterr(), str(caught.value)])
    assert said.count("TypeError at probe_jobs.py") == said.count("'posit8' not understood") == 1
    assert "2 trials (failed: 2 error)" in said and "signal" not in said and "Traceback" not in said
    first, _, again = tune(path, 1, model)
    assert (again.task, again.choices, again.checked) == (first.task, first.choices, True)


def test_a_default_that_was_killed_in_an_earlier_run_is_tried_again(path):
    (good,) = tune(path, 1)
    path.unlink()
    killed = "crash: the process ended with signal 9 (Killed)"
    append_records(path, [dataclasses.replace(good, seconds=None, checked=False, failure=killed)])
    assert tune(path, 1)[-1].choices == good.choices


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("os.write(2, b'LLVM ERROR: one\\ntwo'); os.abort()", r"signal 6 .* printing 'LLVM ERROR: one'$"),
        ("os.closerange(3, 99); time.sleep(0.2); os._exit(7)", "ended with status 7$"),
    ],
    ids=["last words", "slow to end"],
)
def test_a_crash_is_told_as_the_process_itself_ended(capfd, code, said):
    with closing(WorkerProcess("os")) as process:
        process.call(partial(os.write, 2, b"of an earlier trial"), 60)
        with pytest.raises(TrialFailure, match=f"^crash: .*{said}"):
            process.call(partial(exec, f"import os, time; {code}"), 60)
    assert not capfd.readouterr().err


def test_a_process_that_cannot_start_gives_its_error():
    with (
        closing(WorkerProcess("not_there")) as process,
        pytest.raises(tw.TuningError, match="named 'not_there'"),
    ):
        process.wait_until_ready()


def test_killing_the_measuring_process_in_a_batch_loses_no_trial(path, monkeypatch):
    real, timings, killed = LocalRunner.measure, iter(range(10**6)), []

    def measure(runner, job):
        if isinstance(job, TimeKernels) and next(timings) == 1:
            killed.append(runner._process._process)
            threading.Timer(0.2, killed[0].kill).start()
            job = dataclasses.replace(job, programs=job.programs[:1], seconds=60)
        return real(runner, job)

    monkeypatch.setattr(LocalRunner, "measure", measure)
    trials = tune(path, 3)
    assert killed[0].returncode == -signal.SIGKILL
    assert len(trials) == 3 and all(record.seconds for record in trials)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_tuner_leaves_its_trials_and_no_process_and_resumes(path, how):
    command = [sys.executable, "-c", ENDLESS, str(path)]
    with subprocess.Popen([*command, "1000000"], stderr=subprocess.DEVNULL) as tuner:
        try:
            wait_for(lambda: path.exists() and path.read_text().count("\n") >= 5)
            children, seen = children_of(tuner.pid), path.read_text()
            tuner.send_signal(how)
            assert tuner.wait(60) == -how
        finally:
            tuner.kill()
    assert len(children) >= 2
    wait_for(lambda: not any(map(is_running, children)))
    before = trials_in(path)
    subprocess.run([*command, "3"], check=True)
    after = trials_in(path)
    assert path.read_text().startswith(seen) and after[: len(before)] == before
    assert len({json.dumps(record.choices) for record in after}) == len(after) == len(before) + 3


def test_kernels_with_unlike_operands_are_timed_together():
    x, w, more = (tw.te.placeholder((n,)) for n in (64, 64, 4096))
    one = [x, w, tw.te.compute((64,), lambda i: x[i] * w[i])]
    other = [x, more, w, tw.te.compute((64,), lambda i: x[i] * w[i] + more[64 * i])]
    programs = [tw.build(tensors, threads=1)._native.program({}) for tensors in (one, other)]
    with closing(LocalRunner(parse_target("cpu", 1))) as runner:
        first, second = runner.measure(TimeKernels(programs, [[False, True], [False, True, True]], 0, 0))
    assert first.ratio == 1 and second.seconds > 0


def test_closing_a_runner_ends_a_hung_kernel_at_once():
    x = tw.te.placeholder((4,))
    program = tw.build([x, tw.ops.relu(x)], threads=1)._native.program({})
    with closing(LocalRunner(parse_target("cpu", 1))) as runner:
        runner.measure(TimeKernels([program], [[False]], 0, 0))
        threading.Timer(0.2, runner.close).start()
        with pytest.raises(tw.TuningError, match="stopped"):  # and not a crash, since the signal was ours
            runner.measure(TimeKernels([spoilt(program, "hang")], [[False]], 0, 0))
        with pytest.raises(tw.TuningError, match="stopped"):
            runner.measure(TimeKernels([program], [[False]], 0, 0))
