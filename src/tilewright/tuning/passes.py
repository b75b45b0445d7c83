"""Tune the choices of the graph passes, such as fusions and layouts, by timing whole models.

One choice is changed at a time, and kept if the model is then clearly quicker. The schedules are tuned after
this, since it decides which kernels there are.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from tilewright.activity import announce
from tilewright.compiler import Compilation, run_passes
from tilewright.errors import ScheduleError
from tilewright.graph.graph import Graph
from tilewright.graph.layers import Precision
from tilewright.ir.choose import Choices, Chooser, Option
from tilewright.ir.expr import itemsize
from tilewright.options import Options
from tilewright.runtime import AnyProgram
from tilewright.select.passes_task import PassesTask
from tilewright.select.records import ByTask, Path, Record, best_of, by_task
from tilewright.tuning.record_files import append_records, records_to_extend
from tilewright.tuning.reference import TOLERANCE, agrees
from tilewright.tuning.runner import Runner, TrialFailure, failure_of
from tilewright.tuning.timing import RunModels, TimeModels
from tilewright.tuning.validation import made_up_feeds

T = TypeVar("T")

_CLEAR_WIN = 0.98  # in both looks
_LOOKS = ((5, 0.2), (11, 0.6))  # the fewest rounds, and the seconds for each model
_ROUNDED_TOLERANCE = 1e-2  # where a last bit can tip a rounding
_SLOWER_TO_TRY = 3  # than to run the passes, before any trial has been timed


@dataclass
class _Offers(Chooser):
    """Keeps what the passes offer."""

    options: dict[str, list[Option]] = field(default_factory=dict)

    def __call__(self, name: str, options: Iterable[T]) -> T:
        self.options[name] = [x for x in options if isinstance(x, int | str)]
        return super().__call__(name, options)


@dataclass(frozen=True)
class _Variant:
    choices: Choices
    compilation: Compilation
    records: ByTask

    @cached_property
    def program(self) -> AnyProgram:
        """With the schedules tuned so far, so that a change must make up for those that it loses."""
        return self.compilation.build({task: task.recorded(self.records) for task in self.compilation.tasks})

    @property
    def outline(self) -> Hashable:
        model = self.compilation.partition
        return tuple((len(group.nodes), model.layouts.get(group.output)) for group in model.groups)


@dataclass
class PassesTuner:
    graph: Callable[[], Graph]
    options: Options
    tuned: Precision | None
    runner: Runner
    path: Path

    def tune(self, deadline: float) -> tuple[Compilation, list[str]]:
        """The best model after its passes, and what was gained. It carries on from the records."""
        start, graph = time.monotonic(), self.graph()
        task = PassesTask.of(graph, self.runner.device, self.tuned or self.options.precision)
        records = task.own(earlier := by_task(records_to_extend(self.path)))
        best = self._variant(graph, offers := _Offers(task.recorded(earlier)), earlier)
        cost, notes = _SLOWER_TO_TRY * (time.monotonic() - start), []
        for name, option in [(name, x) for name, listed in offers.options.items() for x in listed]:
            choices, start = {**best.choices, name: option}, time.monotonic()
            if choices == best.choices or any(record.choices == choices for record in records):
                continue
            if start + cost > deadline:
                break
            announce("trying", f" {name} = {option}")
            is_first, other = (
                "program" not in vars(best),
                self._variant(self.graph(), Chooser(choices), earlier),
            )
            if other.outline == best.outline:
                continue
            try:
                found, ratio = self._trial(task, best, other, best_of(records))
            except (TrialFailure, ScheduleError) as error:
                if not self._runs(best):
                    break
                failure = error if isinstance(error, TrialFailure) else failure_of(error)
                found, ratio = [task.record(other.choices, None, failure=str(failure))], 1
            append_records(self.path, found)
            records += found
            if found[-1].checked:
                best = other
                notes.append(f"With {name} = {option}, the model took {ratio:.3f} of its time.")
            cost = (time.monotonic() - start) * (0.6 if is_first else 1)
        return best.compilation, notes

    def _variant(self, graph: Graph, chooser: Chooser, records: ByTask) -> _Variant:
        options, device = replace(self.options, records=None), self.runner.device
        partition = run_passes(graph, device, options, self.tuned, chooser)
        return _Variant(chooser.taken, Compilation(partition, device, options), records)

    def _runs(self, variant: _Variant) -> bool:
        """A sound model may not, since its inputs are made up."""
        try:
            self.runner.measure(RunModels([variant.program], made_up_feeds(variant.compilation.graph)))
        except (TrialFailure, ScheduleError):
            return False
        return True

    def _trial(
        self, task: PassesTask, best: _Variant, other: _Variant, leader: Record | None
    ) -> tuple[list[Record], float]:
        """The records to add, of which the last is the other's, and the ratio of its time to the best's."""
        feeds, programs = made_up_feeds(best.compilation.graph), [best.program, other.program]
        for rounds, seconds in _LOOKS:
            own, (_, ratio) = self.runner.measure(TimeModels(programs, feeds, rounds, seconds))
            if ratio >= _CLEAR_WIN:
                break
        found = [] if leader else [task.record(best.choices, own.seconds, checked=True)]
        seconds = ratio * ((leader and leader.seconds) or own.seconds)
        if ratio >= _CLEAR_WIN:
            return [*found, task.record(other.choices, seconds)], ratio
        expected, got = self.runner.measure(RunModels(programs, feeds))
        stored = {x.dtype for x in best.compilation.partition.layouts} - {"bool"}
        tolerance = _ROUNDED_TOLERANCE if any(itemsize(x) < 4 for x in stored) else TOLERANCE
        if len(got) == len(expected) and all(
            a.shape == b.shape and agrees(a, b, tolerance) for a, b in zip(got, expected)
        ):
            return [*found, task.record(other.choices, seconds, checked=True)], ratio
        return [*found, task.record(other.choices, None, failure="wrong answer")], ratio
