"""Where jobs run: in another process, so that a crash or a hang costs one job and never the tuner."""

import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

from tilewright.errors import Error, TuningError
from tilewright.runtime.gpu import FaultError
from tilewright.target import Device
from tilewright.tuning.timing import Job, timer_for

T = TypeVar("T")

_STARTUP = 120.0  # seconds for the interpreter and its imports, which are not a candidate's doing
_DYING = 10.0  # seconds from the end of its connection to the end of a process
_MOST_QUOTED, _MOST_READ = 400, 1 << 16  # of an error's text, and of what a process printed
# BLAS's threads would spin on the cores that are being timed.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")


class TrialFailure(Exception):
    """A candidate crashed, hung, was refused, gave a wrong answer or met an error. The text says which."""


def failure_of(error: Exception) -> TrialFailure:
    text = " ".join(line.strip() for line in str(error).splitlines()[:2])
    if isinstance(error, Error):
        return TrialFailure(f"{'fault' if isinstance(error, FaultError) else 'refused'}: {text}")
    *_, frame = traceback.extract_tb(error.__traceback__)
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return TrialFailure(f"error: {type(error).__name__} at {where}: {text[:_MOST_QUOTED]}".removesuffix(": "))


class Runner(Protocol):
    """One or more identical devices, on this machine or on others."""

    device: Device
    slots: int  # how many jobs can run at once, each on a device of its own
    remote: bool  # whether this machine may be busy while a job is timed

    def measure(self, job: Job) -> Any:
        """The job's answer. Safe from several threads. Raises TrialFailure if the job is at fault."""

    def close(self) -> None:
        """Calls of `measure` that are still waiting then raise."""


class LocalRunner:
    slots, remote = 1, False

    def __init__(self, device: Device) -> None:
        timer_for(device).check_present()
        self.device, self._process = device, WorkerProcess(Job.__module__)

    def measure(self, job: Job) -> Any:
        return self._process.call(functools.partial(_perform, job, self.device), job.timeout)

    def close(self) -> None:
        self._process.close()


def _perform(job: Job, device: Device) -> Any:
    return job.perform(timer_for(device))


class WorkerProcess:
    """Calls the functions that it is sent. It is started again if it dies, and never outlives this process.

    What it prints is not shown, since every trial may print the same. If it dies, the failure quotes that.
    """

    def __init__(self, module: str) -> None:
        """It starts at once, and imports `module` while we do other things."""
        self._module, self._closed, self._lock = module, False, threading.Lock()
        self._start()

    def wait_until_ready(self) -> None:
        with self._lock:
            self._ready()

    def call(self, function: Callable[[], T], timeout: float) -> T:
        with self._lock:
            self._ready()
            self._printed.truncate(self._printed.seek(0))  # the process shares our offset in it
            with contextlib.suppress(EOFError, OSError):
                self._connection.send(function)
                if not self._connection.poll(timeout):
                    self._stop()
                    raise TrialFailure(f"hang: no answer in {timeout:.0f} s")
                answer: T = self._connection.recv()
                if isinstance(answer, TrialFailure):
                    self._stop()  # after a fault, a GPU's driver refuses everything that the process asks
                    raise answer
                return answer
            raise TrialFailure(f"crash: the process {self._ending()}")

    def close(self) -> None:
        """Safe while another thread waits for an answer."""
        self._closed = True
        self._process.kill()
        with self._lock:
            self._stop()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._printed = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # `_stop` closes it
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno()), self._module],
                stdin=subprocess.PIPE,
                stderr=self._printed,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # out of Ctrl-C's reach: the tuner decides what that means
            )
        self._greeted = False

    def _ready(self) -> None:
        for _ in range(2):  # something outside may have killed it
            self._check_open()
            if self._process.poll() is not None:
                self._stop()
                self._start()
            with contextlib.suppress(EOFError, OSError):
                self._greeted = self._greeted or (self._connection.poll(_STARTUP) and self._connection.recv())
            if self._greeted:
                return
            ending = self._ending()
        raise TuningError(f"cannot start a process with {sys.executable}: it {ending}.")

    def _check_open(self) -> None:
        if self._closed:
            raise TuningError("tuning has stopped.")

    def _ending(self) -> str:
        """How a process that stopped answering ended by itself. A signal of ours is never the cause."""
        try:
            status = self._process.wait(_DYING)
            how = f"ended with status {status}"
            if status < 0:
                how = f"ended with signal {-status} ({signal.strsignal(-status)})"
        except subprocess.TimeoutExpired:
            how = "stopped answering"
        self._printed.seek(max(self._printed.seek(0, os.SEEK_END) - _MOST_READ, 0))
        printed = self._printed.read().decode(errors="replace").strip()
        self._stop()
        self._check_open()
        if not printed:
            return how
        # Python ends with the cause, and LLVM starts with it.
        cause = printed.splitlines()[-1 if "Traceback (most recent call last)" in printed else 0]
        return f"{how} after printing {cause[:_MOST_QUOTED]!r}"

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._connection, self._process.stdin, self._printed):
            if pipe:
                pipe.close()


# Not `python -m`, which would make its TrialFailure another class than ours.
_SERVE = f"import sys; from {__name__} import serve; serve(int(sys.argv[1]), sys.argv[2])"


def serve(descriptor: int, module: str) -> None:
    """The worker process's main loop."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    __import__(module)
    gc.freeze()  # the collector would look through all the modules, again and again
    with contextlib.suppress(ConnectionError), Connection(descriptor) as connection:
        connection.send(True)
        while True:
            try:
                connection.send(connection.recv()())
            except Exception as error:  # if the connection itself has gone, this raises too
                connection.send(failure_of(error))


def _end_with_parent() -> None:
    """Standard input closes however the parent ends. Kernels run without the GIL, so even a hung one ends."""
    os.read(0, 1)
    os._exit(0)
