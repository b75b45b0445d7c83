"""Tasks whose space is a function that schedules a kernel, calling `choose` where it would guess."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

from tilewright.errors import ScheduleError, TuningError
from tilewright.ir.choose import Choices, Choose, Chooser
from tilewright.ir.index import Var
from tilewright.lower import lower_for_gpu
from tilewright.schedule import Schedule
from tilewright.spaces import Candidate
from tilewright.target import Device, Gpu
from tilewright.tuning.task import Task, count_flops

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
        self._random, self._refusal = Random(0), ""
        self._seen: set[str] = set()

    @cached_property
    def candidates(self) -> Sequence[Candidate]:
        found = [*self._visit(Chooser()), *self.more_candidates({}, _FIRST_SAMPLES)]
        for _ in range(_MOST_SAMPLES // _FIRST_SAMPLES):
            found = found or list(self.more_candidates({}, _FIRST_SAMPLES))
        if not found:
            raise TuningError(
                f"no point in the space of {self.title} is valid. One refusal was: {self._refusal}"
            )
        return found

    @cached_property
    def flops(self) -> int:
        return count_flops(self.schedule(self.candidates[0].choices).plan.kernel.stages, self.sizes)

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

    def more_candidates(self, best: Choices, attempts: int) -> Sequence[Candidate]:
        found = []
        for attempt in range(attempts):
            changed = (
                self._random.sample(list(best), min(len(best), 1 + attempt % 2)) if attempt % 4 else best
            )
            kept = {name: option for name, option in best.items() if name not in changed}
            found += self._visit(Chooser(kept, random=self._random))
        return found

    def _within_limits(self, chooser: Chooser) -> Schedule:
        """Only lowering knows how much of a GPU a schedule takes."""
        s = self.make(chooser)
        if isinstance(self.target, Gpu):
            lower_for_gpu(s.plan, self.target)
        return s

    def _visit(self, chooser: Chooser) -> list[Candidate]:
        try:
            self._within_limits(chooser)
        except ScheduleError as error:
            self._refusal = self._refusal or str(error)
            return []
        if (point := repr(chooser.taken)) in self._seen:
            return []
        self._seen.add(point)
        return [Candidate(chooser.taken, 1 + 0.05 * chooser.depth)]


@dataclass(eq=False)
class RankedTask(TemplateTask):
    """One of our own spaces, which lists all its points with an estimate for each."""

    rank: Callable[[], Sequence[Candidate]] = list

    def __post_init__(self) -> None:
        self.uncertainty = 0.15

    @cached_property
    def candidates(self) -> Sequence[Candidate]:
        return self.rank()

    def more_candidates(self, best: Choices, attempts: int) -> Sequence[Candidate]:
        return ()

    def _within_limits(self, chooser: Chooser) -> Schedule:
        """Our own spaces keep to them by construction."""
        return self.make(chooser)
