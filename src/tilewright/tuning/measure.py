"""The tuner's side of the worker process: racing candidates, and checking their numbers."""

import contextlib
import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from tilewright.errors import Error
from tilewright.ir.index import resolve
from tilewright.runtime.gpu import FaultError
from tilewright.tuning.builder import Built
from tilewright.tuning.reference import Reference, random_inputs


class TrialFailure(Exception):
    """A candidate crashed, hung, was refused by the driver or gave a wrong answer."""


def failure_of(error: Error) -> str:
    """One line, whose first word is the kind of failure."""
    kind = "fault" if isinstance(error, FaultError) else "refused"
    return f"{kind}: {' '.join(line.strip() for line in str(error).splitlines()[:2])}"


class Measurer:
    """Starts a worker when one is needed, and again after a candidate has killed it."""

    def __init__(self, weight_bytes: int, patience: float = 60.0) -> None:
        self._weight_bytes, self._patience = weight_bytes, patience
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._reference = Reference()

    def race(self, candidate: Built, rival: Built | None, seconds: float) -> tuple[float, float]:
        """The candidate's time, and its ratio to the rival's."""
        kernel = candidate.plan.kernel
        programs = [built.program for built in (candidate, rival) if built]
        time, ratio = self._ask("race", programs, [t in kernel.constants for t in kernel.inputs], seconds)
        return float(time), float(ratio)

    def check(self, built: Built) -> None:
        """Compare with the reference interpreter, on random inputs."""
        plan, kernel, sizes = built.plan, built.plan.kernel, built.sizes
        inputs = random_inputs(kernel, sizes)
        flats = self._ask("run", [built.program], [plan.layout(t).pack(a) for t, a in inputs.items()], 0)
        got = [
            plan.layout(t).unpack(flat, [resolve(n, sizes) for n in t.shape])
            for t, flat in zip(kernel.outputs, flats)
        ]
        if not self._reference.accepts(kernel, sizes, inputs, got):
            raise TrialFailure("wrong answer")

    def close(self) -> None:
        if self._worker:
            process, connection = self._worker
            self._worker = None
            connection.close()
            process.kill()
            process.wait()

    def _ask(self, *request: object) -> Any:
        process, connection = self._worker = self._worker or self._start()
        with contextlib.suppress(EOFError, OSError):
            connection.send(request)
            if not connection.poll(self._patience):
                self.close()
                raise TrialFailure(f"hang: no answer in {self._patience:g} s")
            if isinstance(answer := connection.recv(), Error):
                self.close()  # after a fault, a GPU's driver refuses everything that the process asks
                raise TrialFailure(failure_of(answer))
            return answer
        self.close()
        raise TrialFailure(f"crash: the worker ended with status {process.returncode}")

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "tilewright.tuning.worker", str(theirs.fileno())]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            process = subprocess.Popen(
                [*command, str(self._weight_bytes)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        return process, ours
