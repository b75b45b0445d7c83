"""A process that calls the functions sent to it, so that a crash or a hang in one costs that call alone."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tilewright.errors import Error, TuningError
from tilewright.runtime.gpu import FaultError

T = TypeVar("T")

_STARTUP = 120.0  # seconds for the interpreter and its imports, which are not a candidate's doing
# BLAS's threads would spin on the cores that are being timed.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")


class TrialFailure(Exception):
    """A candidate crashed, hung, was refused or gave a wrong answer. Its text starts with which."""


def failure_of(error: Error) -> TrialFailure:
    kind = "fault" if isinstance(error, FaultError) else "refused"
    return TrialFailure(f"{kind}: {' '.join(line.strip() for line in str(error).splitlines()[:2])}")


class Child:
    """Starts at once, and again when it is needed after it has died. It never outlives this process."""

    def __init__(self, module: str) -> None:
        """The child imports `module` while we do other things."""
        self._module, self._closed, self._lock = module, False, threading.Lock()
        self._start()

    def wait_until_ready(self) -> None:
        with self._lock:
            self._ready()

    def ask(self, request: Callable[[], T], patience: float) -> T:
        with self._lock:
            self._ready()
            with contextlib.suppress(EOFError, OSError):
                self._connection.send(request)
                if not self._connection.poll(patience):
                    self._stop()
                    raise TrialFailure(f"hang: no answer in {patience:.0f} s")
                answer: T = self._connection.recv()
                if isinstance(answer, Error):
                    self._stop()  # after a fault, a GPU's driver refuses everything that the process asks
                    raise failure_of(answer)
                return answer
            raise TrialFailure(f"crash: the process ended with {self._stop()}")

    def close(self) -> None:
        """Safe while another thread waits for an answer."""
        self._closed = True
        self._process.kill()
        with self._lock:
            self._stop()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), self._module],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # out of Ctrl-C's reach: the tuner decides what that means
            )
        self._greeted = False

    def _ready(self) -> None:
        for _ in range(2):  # something outside may have killed it
            if self._closed:
                raise TuningError("tuning has stopped.")
            if self._process.poll() is not None:
                self._stop()
                self._start()
            with contextlib.suppress(EOFError, OSError):
                self._greeted = self._greeted or (self._connection.poll(_STARTUP) and self._connection.recv())
            if self._greeted:
                return
            ending = self._stop()
        raise TuningError(f"cannot start a process with {sys.executable}: it ended with {ending}.")

    def _stop(self) -> str:
        self._process.kill()
        status = self._process.wait()
        for pipe in (self._connection, self._process.stdin):
            if pipe:
                pipe.close()
        return f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"


def _serve(connection: Connection) -> None:
    def answer(request: Callable[[], Any]) -> Any:
        try:
            return request()
        except Error as error:
            return error

    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            connection.send(answer(connection.recv()))


def _end_with_parent() -> None:
    """Standard input closes however the parent ends. Kernels run without the GIL, so even a hung one ends."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    __import__(sys.argv[2])
    _serve(Connection(int(sys.argv[1])))
