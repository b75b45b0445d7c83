"""The job that runs a whole model. The measuring process keeps the latest loaded, so it travels once."""

import time
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.runtime.model import AnyProgram, Feeds, LocalEngine, Outputs, RunCounter
from tilewright.tuning.timing import Timer

_MOST_KEPT = 2  # enough for an encoder and its decoder; each holds its weights
_ONE_TURN = 5.0  # seconds of timing, after which others may have the device

_loaded: dict[str, LocalEngine] = {}  # the latest to be used is the last


@dataclass(frozen=True)
class Run:
    name: str
    program: AnyProgram | None
    threads: int
    feeds: Feeds
    number: int  # of this run, which random numbers depend on
    timed: int  # the most further runs to time
    timeout: float = 3600.0

    def perform(self, timer: Timer) -> tuple[Outputs, list[float]] | str | None:
        """The outputs and the times, or what is wrong with the inputs, or None to be sent the program."""
        if not (engine := _loaded.pop(self.name, None)):
            if not self.program:
                return None
            while len(_loaded) >= _MOST_KEPT:
                del _loaded[next(iter(_loaded))]
            engine = self.program.on_device(timer.ordinal).realigned().engine(self.threads)
        _loaded[self.name] = engine
        engine.runs = RunCounter(self.number)  # another worker may have had the last
        try:
            outputs = engine.run(self.feeds)
        except InputError as error:
            return str(error)
        times: list[float] = []
        end = time.perf_counter() + _ONE_TURN
        while len(times) < self.timed and time.perf_counter() < end:
            times += engine.time(self.feeds, 1)
        return outputs, times
