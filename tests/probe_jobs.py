"""Jobs for a rig that tell where and when they ran, or that misbehave."""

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
    patience: float = 120

    def perform(self, ordinal):
        start = time.monotonic()
        time.sleep(self.seconds)
        return start, time.monotonic(), os.getppid(), self.luggage


@dataclass(frozen=True)
class Crash:
    patience: float = 120

    def perform(self, ordinal):
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Mistake:
    patience: float = 120

    def perform(self, ordinal):
        np.dtype("posit8")


@dataclass(frozen=True)
class StopTheFirstWorker:
    """Whichever worker gets it first is sent the signal in mid-job. The next gives its process's id."""

    marker: Path
    signal: int
    patience: float = 120

    def perform(self, ordinal):
        if not self.marker.exists():
            self.marker.write_text(str(os.getpid()))
            os.kill(os.getppid(), self.signal)
            time.sleep(self.patience)
        return os.getppid()
