"""One heat: a few candidates race a task's best, the quickest race it again, and the winner is checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.ir.index import resolve
from tilewright.select.records import Record
from tilewright.select.task import Task
from tilewright.target import Gpu
from tilewright.tuning.builder import Built
from tilewright.tuning.jobs import PATIENCE, Race, RunKernel
from tilewright.tuning.racing import Timing
from tilewright.tuning.reference import Reference, case_of
from tilewright.tuning.rig import Rig, TrialFailure

FIRST_LOOK, SECOND_LOOK = 0.008, 0.03  # seconds of racing, for each entrant
CLEAR_WIN = 0.985  # a challenger must be this fast in both looks, or noise would pick the winners
_LEAST_PATIENCE, _SLOWEST = 10.0, 2000  # seconds, and further runs of the best, before a race has hung


@dataclass(frozen=True)
class Best:
    built: Built
    seconds: float


@dataclass(frozen=True)
class Referee:
    rig: Rig
    cold_bytes: int = 0  # of other weights, which pass through the cache between two runs of a kernel
    reference: Reference = field(default_factory=Reference)

    def heat(
        self, task: Task, best: Best | None, entrants: Sequence[Built], look: float = FIRST_LOOK
    ) -> list[Record]:
        """A record for each entrant. Only the winner's is `checked`. With no best, one races alone."""
        if best is None:
            (only,) = entrants
            return [self._first(task, only)]
        found = dict(enumerate(self._race(task, best, entrants, look)))

        def leaders() -> list[int]:
            ratios = {n: x.ratio for n, x in found.items() if isinstance(x, Timing) and x.ratio < CLEAR_WIN}
            return sorted(ratios, key=ratios.__getitem__)

        if again := leaders():
            found.update(
                zip(again, self._race(task, best, [entrants[n] for n in again], max(look, SECOND_LOOK)))
            )
        winner = None
        for n in leaders():
            if not (failure := self.check(task, entrants[n])):
                winner = n
                break
            found[n] = failure
        return [
            replace(record, seconds=best.seconds * x.ratio, checked=n == winner)
            if isinstance(x, Timing)
            else replace(record, failure=str(x))
            for n, x in found.items()
            for record in [task.record(entrants[n].choices)]
        ]

    def check(self, task: Task, built: Built) -> TrialFailure | None:
        """Compare with the reference interpreter, on random inputs."""
        plan, kernel = built.plan, built.plan.kernel
        case = case_of(task, kernel, built.choices)
        job = RunKernel(built.program, [plan.layout(t).pack(case.given[t]) for t in kernel.inputs])
        try:
            flats = self.rig.measure(job)
        except TrialFailure as failure:
            return failure
        got = [
            plan.layout(t).unpack(flat, [resolve(n, task.sizes) for n in t.shape])
            for t, flat in zip(kernel.outputs, flats)
        ]
        is_right = self.reference.accepts(case.kernel, task.sizes, case.inputs, got)
        return None if is_right else TrialFailure("wrong answer")

    def _first(self, task: Task, built: Built) -> Record:
        (found,) = self._race(task, None, [built], FIRST_LOOK)
        if isinstance(found, Timing) and not (failure := self.check(task, built)):
            return replace(task.record(built.choices), seconds=found.seconds, checked=True)
        return replace(
            task.record(built.choices), failure=str(failure if isinstance(found, Timing) else found)
        )

    def _race(
        self, task: Task, best: Best | None, entrants: Sequence[Built], look: float, retry: bool = True
    ) -> list[Timing | TrialFailure]:
        """After a failure each entrant goes alone, so the blame falls only on one that fails by itself."""
        everyone = [best.built, *entrants] if best else entrants
        programs, kernels = [built.program for built in everyone], [built.plan.kernel for built in everyone]
        # A GPU's driver may compile a kernel as it loads it.
        known = best and not isinstance(task.target, Gpu)
        patience = _LEAST_PATIENCE + _SLOWEST * best.seconds if best and known else PATIENCE
        constant = [[t in kernel.constants for t in kernel.inputs] for kernel in kernels]
        try:
            return list(
                self.rig.measure(Race(programs, constant, self.cold_bytes, look, patience))[bool(best) :]
            )
        except TrialFailure as failure:
            # A crash may have been a kill from outside.
            if not retry or (len(entrants) == 1 and not str(failure).startswith("crash")):
                return [failure]
        return [self._race(task, best, [built], look, retry=False)[0] for built in entrants]
