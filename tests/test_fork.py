"""A forked child compiles and runs, whatever another thread was in the middle of."""

import importlib
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
from onnx_builder import Builder, randn

import tilewright as tw
from tilewright import fork
from tilewright.activity import LOG
from tilewright.ir import node
from tilewright.ir.index import Index
from tilewright.runtime import pool
from tilewright.select.records import locked
from tilewright.tuning.record_files import append_records

X = randn(2, 3)


def summing():
    b = Builder()
    return b.model(b.node("ReduceSum", b.input(X, "x"), b.input([0], "axes"), keepdims=0))


def sums(model, axis):
    (y,) = model.run({"x": X, "axes": [axis]}).values()
    return np.allclose(y, X.sum(axis))


def forked(work):
    """Starts a child, and returns a function that says whether `work` ended there and was true."""
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return lambda: os.waitpid(pid, 0)[1] == 0


@contextmanager
def another_thread(work):
    """It runs `work(pause)`, and stays in `pause` until the block ends."""
    paused, resume = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=[lambda: (paused.set(), resume.wait())])
    thread.start()
    try:
        assert paused.wait(60)
        yield
    finally:
        resume.set()
        thread.join()


def test_while_another_thread_compiles_at_first_use(caplog, monkeypatch):
    model, parent = tw.compile(summing()), os.getpid()

    def compiling(pause):
        monkeypatch.setattr(LOG, "filters", [lambda _: os.getpid() == parent and not pause()])
        sums(model, 1)

    assert sums(model, 0)
    caplog.set_level(logging.DEBUG, LOG.name)
    with another_thread(compiling):
        assert forked(lambda: sums(model, 0) and sums(model, 1))()


def test_while_another_thread_holds_the_compilers_locks():
    def holding(pause):
        locks = [node._lock, pool._lock, *(x.lock for x in vars(Index).values() if hasattr(x, "lock"))]
        for lock in locks:
            lock.acquire()
        pause()
        for lock in locks:
            lock.release()

    model = tw.compile(summing())
    with another_thread(holding):
        assert forked(lambda: sums(model, 1))()


def test_a_child_does_not_keep_another_threads_lock_on_records(tmp_path):
    def appending(pause):
        with locked(tmp_path / "records", "a+b"):
            pause()

    with another_thread(appending):
        succeeded = forked(lambda: append_records(tmp_path / "records", []) is None)
    assert succeeded()


def test_an_import_that_another_thread_left_half_done_is_done_again(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import sys; sys.modules.pop('pause', bool)(); done = True")
    monkeypatch.syspath_prepend(tmp_path)

    def importing(pause):
        sys.modules["pause"] = pause
        importlib.import_module("slow_module")

    with another_thread(importing):
        assert forked(lambda: importlib.import_module("slow_module").done)()
    del sys.modules["slow_module"]


def test_a_fork_waits_for_a_native_call_even_if_that_makes_another():
    ended, inside = [], threading.Event()

    def calling():
        with fork.delaying_forks():
            inside.set()
            while not fork._taken:  # until the fork has begun
                pass
            with fork.delaying_forks():
                ended.append(True)

    (thread := threading.Thread(target=calling)).start()
    inside.wait()
    assert forked(lambda: ended)()
    thread.join()


def test_a_fork_waits_while_another_thread_first_imports_the_compiler():
    script = """
import os, signal, sys, threading, time
import tilewright as tw
tw.fork._IMPORT_TIMEOUT = 600
threading.Thread(target=lambda: tw.compile).start()
while "numpy._core" not in sys.modules:
    time.sleep(0.001)
if not (pid := os.fork()):
    signal.alarm(60)
    from onnx.parser import parse_model
    model = parse_model('<opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }')
    os._exit(int(-tw.compile(model).run({"x": [7.0]})["y"][0]))
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("7\n", "")


def test_a_child_leaves_its_parents_temporary_folder():
    from tilewright.compat.tvm.contrib.utils import tempdir

    folder = tempdir()
    assert forked(lambda: folder.remove() is None)() and folder.path.exists()
    folder.remove()
    assert not folder.path.exists()
