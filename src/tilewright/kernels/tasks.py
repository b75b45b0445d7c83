"""The tasks of single kernels: in one of our own spaces, or in a template that a user wrote."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

from tilewright.backends import backend_of
from tilewright.errors import ScheduleError, TuningError
from tilewright.ir.choose import Choices, Choose, Chooser, key_of
from tilewright.ir.index import Var
from tilewright.ir.stage import Stage
from tilewright.schedule import Schedule
from tilewright.select.task import Task
from tilewright.spaces import Candidate
from tilewright.target import Device

_FIRST_SAMPLES = 40
_MOST_SAMPLES = 2000  # in search of one point that is valid


@dataclass(eq=False)
class KernelTask(Task):
    """`make` schedules the kernel, and calls `choose` where it would have to guess."""

    key: str
    make: Callable[[Choose], Schedule]
    target: Device
    title: str = ""
    sizes: Mapping[Var, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.title = self.title or self.key

    @cached_property
    def work(self) -> tuple[Sequence[Stage], Mapping[Var, int]]:
        return self.schedule(self.candidates[0].choices).plan.kernel.stages, self.sizes

    def schedule(self, choices: Choices, report: bool = False) -> Schedule:
        s = self.make(chooser := Chooser(choices))
        if report:
            self.report_missed(chooser)
        return s


@dataclass(eq=False)
class RankedTask(KernelTask):
    """One of our own spaces, which lists all its points with an estimate for each."""

    rank: Callable[[], Sequence[Candidate]] = list

    @cached_property
    def candidates(self) -> Sequence[Candidate]:
        return self.rank()


class TemplateTask(KernelTask):
    """A user's space. Its points are found only by running `make`, so its candidates are a sample."""

    _refusal = ""

    @cached_property
    def candidates(self) -> Sequence[Candidate]:
        random, found = Random(0), {}
        for attempt in range(_MOST_SAMPLES):
            if point := self.visit(Chooser(random=random if attempt else None)):
                found[key_of(point.choices)] = point
            if found and attempt >= _FIRST_SAMPLES:
                break
        if not found:
            raise TuningError(
                f"no point in the space of {self.title} is valid. One refusal was: {self._refusal}"
            )
        return list(found.values())

    def schedule(self, choices: Choices, report: bool = False) -> Schedule:
        """With no choices: the first options or, if they are refused, the first point found that is not."""
        if choices:
            return super().schedule(choices, report)
        chooser = Chooser()
        try:
            return self._within_limits(chooser)
        except ScheduleError:
            if not chooser.taken:
                raise
            return self.schedule(self.candidates[0].choices)

    def visit(self, chooser: Chooser) -> Candidate | None:
        """The point that a chooser takes, if it is valid. Its estimate favours earlier options."""
        try:
            self._within_limits(chooser)
        except ScheduleError as error:
            self._refusal = self._refusal or str(error)
            return None
        return Candidate(chooser.taken, 1000 * (2 - math.exp(-0.05 * chooser.depth)))

    def _within_limits(self, chooser: Chooser) -> Schedule:
        """Only lowering knows how much of a GPU a schedule takes."""
        s = self.make(chooser)
        backend = backend_of(self.target)
        if backend.has_limits:
            backend.lower(s.plan, self.target)
        return s
