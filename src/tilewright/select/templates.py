"""Tasks whose space is a function that schedules a kernel, calling `choose` where it would guess."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

from tilewright.errors import ScheduleError, TuningError
from tilewright.ir.choose import Choices, Choose, Chooser, key_of
from tilewright.ir.index import Var
from tilewright.ir.stage import Stage
from tilewright.lower import lower_for_gpu
from tilewright.schedule import Schedule
from tilewright.select.task import Task
from tilewright.spaces import Candidate
from tilewright.target import Device, Gpu

_FIRST_SAMPLES = 40
_MOST_SAMPLES = 2000  # in search of one point that is valid


@dataclass(eq=False)
class TemplateTask(Task):
    """The space is explored by running `make`. A point that is refused, or over a limit, costs no trial."""

    key: str
    make: Callable[[Choose], Schedule]
    target: Device
    title: str = ""
    sizes: Mapping[Var, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.title, self.uncertainty = self.title or self.key, 0.6
        self._refusal = ""

    @cached_property
    def candidates(self) -> Sequence[Candidate]:
        random, found = Random(0), {}
        for attempt in range(_MOST_SAMPLES):
            if point := self._visit(Chooser(random=random if attempt else None)):
                found[key_of(point.choices)] = point
            if found and attempt >= _FIRST_SAMPLES:
                break
        if not found:
            raise TuningError(
                f"no point in the space of {self.title} is valid. One refusal was: {self._refusal}"
            )
        return list(found.values())

    @cached_property
    def work(self) -> tuple[Sequence[Stage], Mapping[Var, int]]:
        return self.schedule(self.candidates[0].choices).plan.kernel.stages, self.sizes

    @property
    def is_large(self) -> bool:
        return True

    def point(self, chooser: Chooser) -> Candidate | None:
        if found := self._visit(chooser):
            self._by_choices[key_of(found.choices)] = found
        return found

    def schedule(self, choices: Choices, report: bool = False) -> Schedule:
        """With no choices: the first options or, if they are refused, the first point found that is not."""
        chooser = Chooser(choices)
        try:
            s = self.make(chooser) if choices else self._within_limits(chooser)
        except ScheduleError:
            if choices or not chooser.taken:
                raise
            return self.schedule(self.candidates[0].choices)
        if report:
            self.report_missed(chooser)
        return s

    def _within_limits(self, chooser: Chooser) -> Schedule:
        """Only lowering knows how much of a GPU a schedule takes."""
        s = self.make(chooser)
        if isinstance(self.target, Gpu):
            lower_for_gpu(s.plan, self.target)
        return s

    def _visit(self, chooser: Chooser) -> Candidate | None:
        """All that is known of a point's cost is that options come best first."""
        try:
            self._within_limits(chooser)
        except ScheduleError as error:
            self._refusal = self._refusal or str(error)
            return None
        return Candidate(chooser.taken, 1000 * (2 - math.exp(-0.05 * chooser.depth)))


@dataclass(eq=False)
class RankedTask(TemplateTask):
    """One of our own spaces, which lists all its points with an estimate for each."""

    rank: Callable[[], Sequence[Candidate]] = list

    def __post_init__(self) -> None:
        self.uncertainty = 0.15

    @cached_property
    def candidates(self) -> Sequence[Candidate]:
        return self.rank()

    is_large, point = Task.is_large, Task.point

    def _within_limits(self, chooser: Chooser) -> Schedule:
        """Our own spaces keep to them by construction."""
        return self.make(chooser)
