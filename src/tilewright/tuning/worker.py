"""The process that runs candidates, so that a crash or a hang costs one trial and nothing more."""

import signal
import statistics
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.gpu import GpuProgram
from tilewright.tuning.benches import CpuBench, GpuBench, Timer

_WARM_UP = 0.008  # seconds, for the pool's threads to wake and reach their own cores
_FEWEST_ROUNDS = 4
_CLEAR_LOSS = 1.25  # after the fewest rounds, a ratio that ends a race early


def race(timers: Sequence[Timer], seconds: float) -> tuple[float, float]:
    """Run the candidates in turns. Returns the first's time, and its median ratio to the last's."""
    warm = time.perf_counter() + _WARM_UP
    while time.perf_counter() < warm:
        for timer in timers:
            timer()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([timer() for timer in timers])
        if len(rounds) == _FEWEST_ROUNDS and min(r[0] / r[-1] for r in rounds) > _CLEAR_LOSS:
            break
    return statistics.median(r[0] for r in rounds), statistics.median(r[0] / r[-1] for r in rounds)


def serve(connection: Connection, weight_bytes: int) -> None:
    """Answer each request with its result, or with the error that the device's driver gave."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the tuner decides what Ctrl-C means
    cpu, gpu = CpuBench(weight_bytes), GpuBench()

    def answer(method: str, programs: Sequence[Any], inputs: Sequence[Any], seconds: float) -> object:
        bench = gpu if isinstance(programs[0], GpuProgram) else cpu
        try:
            return (
                bench.run(programs[0], inputs)
                if method == "run"
                else race(bench.timers(programs, inputs), seconds)
            )
        except Error as error:
            return error

    while True:
        try:
            connection.send(answer(*connection.recv()))
        except (EOFError, BrokenPipeError, ConnectionResetError):
            return


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
