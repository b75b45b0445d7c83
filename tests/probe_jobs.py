"""Jobs for a runner that tell where and when they ran, or that misbehave."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Nap:
    seconds: float = 0
    luggage: bytes = b""
    timeout: float = 120

    def perform(self, timer):
        start = time.monotonic()
        time.sleep(self.seconds)
        return start, time.monotonic(), os.getppid(), self.luggage


@dataclass(frozen=True)
class Crash:
    timeout: float = 120

    def perform(self, timer):
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Mistake:
    timeout: float = 120

    def perform(self, timer):
        np.dtype("posit8")


@dataclass(frozen=True)
class StopTheFirstWorker:
    """Whichever worker gets it first is sent the signal in mid-job. The next gives its process's id."""

    marker: Path
    signal: int
    timeout: float = 120

    def perform(self, timer):
        if not self.marker.exists():
            self.marker.write_text(str(os.getpid()))
            os.kill(os.getppid(), self.signal)
            time.sleep(self.timeout)
        return os.getppid()
