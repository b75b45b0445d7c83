"""The tuning loop: give each heat to the task that can still save the most for its cost."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from tilewright.errors import TuningError
from tilewright.select.records import Path, Record, append_records
from tilewright.target import Gpu
from tilewright.tuning.builder import Built, CandidateBuilder
from tilewright.tuning.heats import Best, Referee
from tilewright.tuning.learned import Experience
from tilewright.tuning.progress import HEAT, Progress

_WORTH_A_TRIAL = 1e-4  # of the whole time: what a trial must be expected to save


@dataclass(frozen=True)
class _Heat:
    progress: Progress
    entrants: list[Built]
    start: float


@dataclass(frozen=True)
class Tuner:
    tasks: Sequence[Progress]
    builder: CandidateBuilder
    referee: Referee
    experience: Experience
    path: Path
    report: Callable[[Progress, Record], None]

    def search(self, trials: float, deadline: Callable[[], float]) -> None:
        """Until there have been so many trials, or the deadline. With no limit on trials, it stops early."""
        rig, device = self.referee.rig, self.referee.rig.device
        # A CPU must be left idle while it is timed, and OpenCL's device may be this one.
        room = rig.slots + (rig.remote or (isinstance(device, Gpu) and bool(device.arch)))
        flying: dict[Future[list[Record]], _Heat] = {}
        pool, begun = ThreadPoolExecutor(room), 0
        for progress in self.tasks:
            progress.look_ahead()
        try:
            while True:
                is_open = begun < trials and (not begun or time.monotonic() < deadline())
                if is_open and len(flying) < room and (current := self._neediest(trials == math.inf)):
                    most = min(HEAT, trials - begun, (deadline() - time.monotonic()) / current.trial_seconds)
                    count, heat = self._prepare(current, max(int(most), 1))
                    begun += count
                    if heat.entrants:
                        best = self.best_of(current)
                        flying[pool.submit(self.referee.heat, current.task, best, heat.entrants)] = heat
                    if not heat.entrants or (room > 1 and current.best):
                        current.look_ahead()
                    ended = [future for future in flying if future.done()]
                elif flying:
                    ended = list(wait(flying, return_when=FIRST_COMPLETED).done)
                else:
                    return
                for future in ended:
                    self._conclude(flying.pop(future), future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for future in flying:  # that ended while another failed, or Ctrl-C came
                if future.done() and not future.cancelled() and not future.exception():
                    append_records(self.path, future.result())

    def keep(self, progress: Progress, records: Sequence[Record], entrants: Sequence[Built] = ()) -> None:
        append_records(self.path, records)
        self.experience.add(records)
        for record in records:
            progress.note(record, next((x for x in entrants if x.choices == record.choices), None))
        for record in records:
            self.report(progress, record)

    def best_of(self, progress: Progress) -> Best | None:
        if not progress.best:
            return None
        built = progress.built or self.builder.build(progress.task, [progress.best.choices])[0]
        if not isinstance(built, Built):
            raise TuningError(
                f"the best record of {progress.task.title} no longer builds ({built}). "
                "If its space has changed, tune into a new file."
            )
        progress.built = built
        return Best(built, progress.seconds)

    def _neediest(self, may_stop: bool) -> Progress | None:
        """Tasks that have no time yet come first, the largest first."""
        if untimed := [p for p in self.tasks if p.saving == math.inf]:
            return max(untimed, key=lambda p: p.task.candidates[0].cycles * p.task.uses)
        least = may_stop * _WORTH_A_TRIAL * sum(p.seconds * p.task.uses for p in self.tasks)
        worthy = [p for p in self.tasks if p.saving > least]
        return max(worthy, key=lambda p: p.saving / p.trial_seconds, default=None)

    def _prepare(self, progress: Progress, most: int) -> tuple[int, _Heat]:
        """Build a task's next candidates. Gives their number, with those that could not be built."""
        if progress.best and self.experience.refit():
            for other in self.tasks:
                other.search.correct(self.experience.correction(other.task))
                if other.queue:
                    other.look_ahead()
        if len(progress.trials) == 1 and (seeds := self.experience.seeds(progress.task)):
            progress.search.seed(seeds)
            progress.look_ahead()
        self.builder.wait_until_ready()  # which is no cost of this task's
        start, wanted = time.monotonic(), progress.take(most)
        found = self.builder.build(progress.task, wanted)
        progress.build_seconds = (time.monotonic() - start) / len(wanted)
        for choices, failure in zip(wanted, found):
            if not isinstance(failure, Built):
                self.keep(progress, [replace(progress.task.record(choices), failure=str(failure))])
        return len(wanted), _Heat(progress, [x for x in found if isinstance(x, Built)], start)

    def _conclude(self, heat: _Heat, records: Sequence[Record]) -> None:
        progress = heat.progress
        self.keep(progress, records, heat.entrants)
        progress.look_ahead()
        progress.trial_seconds += (
            (time.monotonic() - heat.start) / len(records) - progress.trial_seconds
        ) / 2
