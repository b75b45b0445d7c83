"""One run of the tuner: give each batch to the task that can save most for its cost, then validate."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.compiler import Compilation, brisk_interpreter
from tilewright.errors import InputError, TuningError, printable, warn
from tilewright.ir.choose import Choices
from tilewright.select.records import Path, Record, by_task, read_by_task
from tilewright.select.task import Task
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.measurer import Built, CandidateBuilder, Measurer, TrialResult
from tilewright.tuning.record_files import append_records, records_to_extend
from tilewright.tuning.runner import LocalRunner, Runner, TrialFailure
from tilewright.tuning.search import BATCH, Search
from tilewright.tuning.table import ProgressTable
from tilewright.tuning.timing import timer_for
from tilewright.tuning.validation import Validation

DEFAULT_SECONDS = 60.0
_VALIDATION_SHARE = 0.45  # of the time, at most
_PASSES_SHARE, _SHORT = 0.15, 20  # of the time, and the seconds that are too few to spare any
_WORTH_A_TRIAL = 1e-5  # of the whole model's time: what a trial must be expected to save
_MOST_BATCHES, _NEARLY_AS_NEEDY = 4, 0.25  # that are compiled together, so that LLVM seldom waits
_MOST_CAUSES = 3  # of failure, in one message


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    trials: int | None = None
    start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, amount in (("seconds", self.seconds), ("trials", self.trials)):
            if amount is not None and not (isinstance(amount, int | float) and amount > 0):
                raise InputError(f"{name} must be a number above 0, not {amount!r}.")

    @property
    def length(self) -> float:
        return self.seconds or (math.inf if self.trials else DEFAULT_SECONDS)

    @property
    def deadline(self) -> float:
        return self.start + self.length

    @property
    def deadline_for_passes(self) -> float:
        """A short budget, or one that counts trials, is all for the schedules."""
        left = self.deadline - time.monotonic()
        return time.monotonic() + _PASSES_SHARE * left if left > _SHORT and not self.trials else 0


def run_tuning(
    work: Compilation | Sequence[Task],
    path: Path,
    budget: Budget,
    *,
    runner: Runner | None = None,
    chosen: Iterable[int] | None = None,
    quiet: bool = False,
    on_trial: Callable[[Record], object] | None = None,
) -> None:
    """Tune a model or some kernels, on `runner` or else on this machine. `chosen` picks tasks by number."""
    tasks = work.tasks if isinstance(work, Compilation) else work
    numbers = _numbers(chosen, len(tasks))
    with ExitStack() as stack:
        if tasks:
            runner = runner or stack.enter_context(closing(LocalRunner(tasks[0].target)))
        records = records_to_extend(path)
        append_records(path, [])
        if not (runner and tasks):
            warn("nothing to tune: the model has no convolution, matmul or pooling")
            return
        device, earlier = runner.device, by_task(records)
        builder = stack.enter_context(closing(CandidateBuilder(device)))
        model = CostModel(x for x in records if x.device == device.device)
        searches = [Search(tasks[number], earlier, model, number) for number in numbers]
        table = stack.enter_context(closing(ProgressTable(searches, quiet)))
        validation = Validation(work, searches) if isinstance(work, Compilation) else None
        cold_bytes = min(validation.weight_bytes, 4 * timer_for(device).cache_bytes) if validation else 0

        def deadline() -> float:
            reserved = validation.seconds(budget.length) if validation else 0
            return budget.deadline - min(reserved, _VALIDATION_SHARE * budget.length)

        tuner = _Tuner(searches, builder, Measurer(runner, cold_bytes), model, path, table, on_trial)
        stack.enter_context(brisk_interpreter())
        tuner.run(budget.trials or math.inf, deadline)
        table.notes += _explain_failures(searches)
        if not any(search.queue for search in searches):
            table.notes.append("Every promising candidate has been tried.")
        elif not budget.trials and time.monotonic() < deadline():
            table.notes.append("Stopped early: no task is likely to save much more.")
        elif all(len(search.trials) < 2 for search in searches):
            table.notes.append("No alternative has been tried yet. Tune again, for longer, to carry on.")
        if validation:
            table.notes.append(tuner.validate(validation, time.monotonic() - budget.start))


class _Batch(NamedTuple):
    search: Search
    built: list[Built]
    best: Built | None
    seconds: float  # of the best


_Measured: TypeAlias = tuple[list[TrialResult], float]  # and the seconds that took


@dataclass(frozen=True)
class _Tuner:
    searches: Sequence[Search]
    builder: CandidateBuilder
    measurer: Measurer
    model: CostModel
    path: Path
    table: ProgressTable
    on_trial: Callable[[Record], object] | None

    def run(self, trials: float, deadline: Callable[[], float]) -> None:
        """Until there have been so many trials, or the deadline. With no limit on trials, it stops early."""
        runner = self.measurer.runner
        # Unless the timing needs this machine's cores, a batch can be compiled while others are timed.
        overlaps = runner.remote or not timer_for(runner.device).uses_host_cores
        room = runner.slots + 1 if overlaps else 1
        pending: dict[Future[_Measured], _Batch] = {}
        pool, begun = ThreadPoolExecutor(room), 0
        for search in self.searches:
            search.look_ahead()
        try:
            while True:
                is_open = begun < trials and (not begun or time.monotonic() < deadline())
                if is_open and len(pending) < room and (needy := self._neediest(trials == math.inf)):
                    left = deadline() - time.monotonic()
                    wanted = _taken(needy[: 1 if overlaps else _MOST_BATCHES], trials - begun, left)
                    begun += sum(map(len, wanted.values()))
                    for batch in self._build(wanted):
                        if not batch.built or (overlaps and batch.best):
                            batch.search.look_ahead()
                        if batch.built:
                            pending[pool.submit(self._measure, batch)] = batch
                    ended = [future for future in pending if overlaps and future.done()]
                elif pending:
                    done = wait(pending, return_when=FIRST_COMPLETED if overlaps else ALL_COMPLETED).done
                    ended = [future for future in pending if future in done]
                else:
                    return
                for future in ended:
                    self._conclude(pending.pop(future), *future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for future, batch in pending.items():  # that ended while another failed, or Ctrl-C came
                if future.done() and not future.cancelled() and not future.exception():
                    append_records(self.path, map(batch.search.record, future.result()[0]))

    def validate(self, validation: Validation, elapsed: float) -> str:
        """Keep the quicker of the tuned and the untuned model, by verdicts, and say which that was."""
        searches = [search for search in self.searches if search.best]
        untuned, tuned = ({x.task: pick(x) for x in searches} for pick in (_untuned, _tuned))
        if tuned == untuned:
            return ""
        try:
            ratio = validation.ratio(self.measurer.runner, tuned, untuned, elapsed)
        except TrialFailure as failure:
            return f"The whole model could not be timed on made-up inputs ({failure}). The records stand."
        records = read_by_task(self.path)  # another tuner may have added to them
        for search in searches:
            best, choices = search.task.best(records), (tuned if ratio < 1 else untuned)[search.task]
            if best and best.choices != choices and self._is_right(search, choices):
                self._keep(search, [best.overruled_by(search.record(TrialResult(choices)))])
        if ratio < 1:
            return f"The whole model, tuned, took {ratio:.3f} of its untuned time."
        return "The whole model was no quicker tuned than untuned, so the records keep the untuned schedules."

    def _neediest(self, may_stop: bool) -> list[Search]:
        """Tasks that have no time yet come first, the largest first."""
        if untimed := [x for x in self.searches if x.saving == math.inf]:
            return sorted(untimed, key=lambda x: -x.task.candidates[0].cycles * x.task.uses)
        least = _WORTH_A_TRIAL * sum(x.seconds * x.task.uses for x in self.searches) if may_stop else 0
        needs = {x: x.saving / x.trial_seconds for x in self.searches if x.saving > least}
        near = (x for x, need in needs.items() if need >= _NEARLY_AS_NEEDY * max(needs.values()))
        return sorted(near, key=lambda x: -needs[x])

    def _build(self, wanted: Mapping[Search, Sequence[Choices]]) -> list[_Batch]:
        """Those that cannot be built are recorded as failures."""
        self.builder.wait_until_ready()  # which is no cost of these tasks'
        start, batches = time.monotonic(), []
        started = {search: self.builder.start(search.task, own) for search, own in wanted.items()}
        found = {search: finish() for search, finish in started.items()}
        each = (time.monotonic() - start) / sum(map(len, wanted.values()))
        for search, own in found.items():
            search.build_seconds = each
            for choices, failure in zip(wanted[search], own):
                if not isinstance(failure, Built):
                    self._keep(search, [search.record(TrialResult(choices, failure=str(failure)))])
            built = [x for x in own if isinstance(x, Built)]
            batches.append(_Batch(search, built, self._built_best(search), search.seconds))
        return batches

    def _measure(self, batch: _Batch) -> _Measured:
        start, (search, built, best, seconds) = time.monotonic(), batch
        return self.measurer.measure(search.task, built, best, seconds), time.monotonic() - start

    def _built_best(self, search: Search) -> Built | None:
        if search.best and not search.built:
            (built,) = self.builder.build(search.task, [search.best.choices])
            if not isinstance(built, Built):
                raise TuningError(
                    f"the best record of {search.task.title} no longer builds ({built}). "
                    "If its space has changed, tune into a new file."
                )
            search.built = built
        return search.built

    def _conclude(self, batch: _Batch, outcomes: Sequence[TrialResult], seconds: float) -> None:
        search = batch.search
        self._keep(search, [search.record(outcome) for outcome in outcomes], batch.built)
        search.look_ahead()
        search.trial_seconds = (search.trial_seconds + search.build_seconds + seconds / len(outcomes)) / 2

    def _keep(self, search: Search, records: Sequence[Record], built: Sequence[Built] = ()) -> None:
        append_records(self.path, records)
        for record in records:
            self.model.add(record)
            search.note(record, next((x for x in built if x.choices == record.choices), None))
        self.table.draw(search)
        for record in records:
            if self.on_trial and record.kind == "trial":
                self.on_trial(record)

    def _is_right(self, search: Search, choices: Choices) -> bool:
        """The default has no checked record if the file was pruned, so it is checked now."""
        if any(record.checked and record.choices == choices for record in search.records):
            return True
        (built,) = self.builder.build(search.task, [choices])
        failure = self.measurer.check(search.task, built) if isinstance(built, Built) else built
        if failure:
            self._keep(
                search, [replace(search.record(TrialResult(choices, failure=str(failure))), kind="model")]
            )
        return not failure


def _taken(searches: Sequence[Search], trials: float, seconds: float) -> dict[Search, list[Choices]]:
    """A batch from each, while the trials and the time last. There is at least one candidate."""
    taken: dict[Search, list[Choices]] = {}
    for search in searches:
        most = int(min(BATCH, trials, seconds / search.trial_seconds))
        if most < 1 and taken:
            break
        taken[search] = search.take(max(most, 1))
        trials, seconds = trials - len(taken[search]), seconds - len(taken[search]) * search.trial_seconds
    return taken


def _untuned(search: Search) -> Choices:
    """The default, unless that has failed a trial."""
    has_failed = any(record.failure and record.choices == search.default for record in search.trials)
    return search.best.choices if search.best and has_failed else search.default


def _tuned(search: Search) -> Choices:
    """What compiling takes. If an earlier validation kept the default, the best gets another chance."""
    kept = (record.choices for record in (search.chosen, search.best) if record)
    return next((choices for choices in kept if choices != search.default), search.default)


def _numbers(chosen: Iterable[int] | None, count: int) -> list[int]:
    if chosen is None:
        return list(range(count))
    found = set[int]()
    for number in chosen if isinstance(chosen, Iterable) else [None]:
        if isinstance(number, bool) or not isinstance(number, int | np.integer):
            raise InputError(f"tasks must be a list of numbers, such as [0, 2, 3], not {chosen!r}.")
        if not 0 <= int(number) < count:
            known = f"The tasks are 0 to {count - 1}" if count else "The model has none"
            raise InputError(
                f"there is no task {number}. {known}: `tilewright tune --tasks list` shows them."
            )
        found.add(int(number))
    if not found:
        raise InputError("tasks is empty. Name some by number, or leave it out to tune them all.")
    return sorted(found)


def _explain_failures(searches: Sequence[Search]) -> list[str]:
    """Each cause is told once: as an error if no task has a good trial, else as a warning or in a note."""
    lost: dict[str, list[Search]] = {}
    told = set[str]()
    for search in searches:
        causes = sorted({record.failure for record in search.trials if record.failure})[:_MOST_CAUSES]
        if causes and not search.best:
            lost.setdefault("; ".join(causes), []).append(search)
            told.update(causes)
    if lost and not any(search.best for search in searches):
        shown = "; ".join(sorted(told)[:_MOST_CAUSES])
        raise TuningError(f"every trial failed ({shown}). It still compiles untuned.")
    for why, listed in lost.items():
        named = " and of ".join(f"task {x.number}, {x.task.title}," for x in listed)
        keeps = "It keeps" if len(listed) == 1 else "Each keeps"
        warn(f"every trial of {named} failed ({why}). {keeps} its default schedule.")
    counts = sum((search.failures for search in searches), Counter[str]()).most_common()
    others = [f"{count} failed ({printable(cause)})." for cause, count in counts if cause not in told]
    return others[:_MOST_CAUSES]
