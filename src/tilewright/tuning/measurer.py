"""Compile a batch of candidates, time it against the best schedule so far, and check the winner's numbers."""

import functools
import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from tilewright.backends import backend_of
from tilewright.codegen import RunnableCode
from tilewright.errors import ScheduleError, TargetError, UnsupportedError
from tilewright.ir.choose import Choices
from tilewright.ir.index import Var, resolve
from tilewright.runtime import AnyProgram, available_threads
from tilewright.schedule import Plan
from tilewright.select.task import Task
from tilewright.target import Device
from tilewright.tuning.reference import Reference, case_of
from tilewright.tuning.runner import Runner, TrialFailure, WorkerProcess, failure_of
from tilewright.tuning.timing import TIMEOUT, RunKernel, TimeKernels, Timing, timer_for

FIRST_LOOK, SECOND_LOOK = 0.008, 0.03  # seconds of timing, for each candidate
CLEAR_WIN = 0.985  # a candidate must be this fast in both looks, or noise would pick the winners
_LEAST_TIMEOUT, _SLOWEST = 10.0, 2000  # seconds, and further runs of the best, before a batch has hung
_REFUSALS = (ScheduleError, TargetError, UnsupportedError)  # what only lowering or a compiler knows
_MOST_AT_ONCE = 4  # that compile: one thread of lowering could not feed more


class Built(NamedTuple):
    choices: Choices
    plan: Plan
    program: AnyProgram


class TrialResult(NamedTuple):
    """The fields of a record that a trial finds out."""

    choices: Choices
    seconds: float | None = None
    checked: bool = False
    failure: str | None = None


class CandidateBuilder:
    """A CPU's code is made in other processes, since LLVM aborts on code that it cannot handle."""

    def __init__(self, device: Device) -> None:
        count = min(available_threads(), _MOST_AT_ONCE)
        self._processes = [] if timer_for(device).gpu else [WorkerProcess(__name__) for _ in range(count)]
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._pool = ThreadPoolExecutor(count)

    def build(self, task: Task, wanted: Sequence[Choices]) -> list[Built | TrialFailure]:
        """Each is lowered while the one before it is compiled. All threads are idle when this returns."""
        return self.start(task, wanted)()

    def start(self, task: Task, wanted: Sequence[Choices]) -> Callable[[], list[Built | TrialFailure]]:
        """As `build`, but the last are still compiling until the function that this returns is called."""
        started = [self._start(task, choices) for choices in wanted]
        return lambda: [x if isinstance(x, TrialFailure) else x.result() for x in started]

    def wait_until_ready(self) -> None:
        for process in self._processes:
            process.wait_until_ready()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    def _start(self, task: Task, choices: Choices) -> Future[Built | TrialFailure] | TrialFailure:
        try:  # on this thread, since a user's space need not be safe on another
            plan = task.schedule(choices).plan
            loops = backend_of(task.target).lower(plan, task.target)
        except _REFUSALS as error:
            return failure_of(error)
        make = functools.partial(_program_of, loops, len(plan.kernel.inputs), task.target, task.sizes)

        def finish() -> Built | TrialFailure:
            try:
                found = self._in_a_process(make) if self._processes else make()
            except TrialFailure as failure:
                return TrialFailure(f"{failure}, while compiling")
            return TrialFailure(found) if isinstance(found, str) else Built(choices, plan, found)

        return self._pool.submit(finish)

    def _in_a_process(self, make: Callable[[], AnyProgram | str]) -> AnyProgram | str:
        process = self._idle.get()
        try:
            return process.call(make, TIMEOUT)
        finally:
            self._idle.put(process)


def _program_of(loops: object, inputs: int, device: Device, sizes: Mapping[Var, int]) -> AnyProgram | str:
    """Or else why it is refused."""
    try:
        return cast(RunnableCode, backend_of(device).emit(loops, inputs, device, False)).program(sizes)
    except _REFUSALS as error:
        return str(failure_of(error))


@dataclass(frozen=True)
class Measurer:
    runner: Runner
    cold_bytes: int = 0  # of other weights, which pass through the cache between two runs of a kernel
    reference: Reference = field(default_factory=Reference)

    def measure(
        self, task: Task, batch: Sequence[Built], best: Built | None, seconds: float
    ) -> list[TrialResult]:
        """Only a winner is `checked`. The `best` took `seconds`; with none yet, the batch is of one."""
        timings = self._time(batch, best, seconds, FIRST_LOOK)

        def leaders() -> list[int]:
            ratios = {n: x.ratio for n, x in enumerate(timings) if isinstance(x, Timing)}
            return sorted((n for n in ratios if not best or ratios[n] < CLEAR_WIN), key=ratios.__getitem__)

        if best and (again := leaders()):
            for n, timing in zip(again, self._time([batch[n] for n in again], best, seconds, SECOND_LOOK)):
                timings[n] = timing
        winner = None
        for n in leaders():
            failure = self.check(task, batch[n])
            if not failure:
                winner = batch[n]
                break
            timings[n] = failure
        return [
            TrialResult(built.choices, seconds * x.ratio if best else x.seconds, checked=built is winner)
            if isinstance(x, Timing)
            else TrialResult(built.choices, failure=str(x))
            for built, x in zip(batch, timings)
        ]

    def check(self, task: Task, built: Built) -> TrialFailure | None:
        """Compare with the reference interpreter, on random inputs."""
        plan, kernel = built.plan, built.plan.kernel
        case = case_of(task, kernel, built.choices)
        job = RunKernel(built.program, [plan.layout(t).pack(case.given[t]) for t in kernel.inputs])
        try:
            flats = self.runner.measure(job)
        except TrialFailure as failure:
            return failure
        got = [
            plan.layout(t).unpack(flat, [resolve(n, task.sizes) for n in t.shape])
            for t, flat in zip(kernel.outputs, flats)
        ]
        is_right = self.reference.accepts(case.kernel, task.sizes, case.inputs, got)
        return None if is_right else TrialFailure("wrong answer")

    def _time(
        self, batch: Sequence[Built], best: Built | None, seconds: float, look: float, retry: bool = True
    ) -> list[Timing | TrialFailure]:
        """After a failure each candidate runs alone, so the blame falls only on one that fails by itself."""
        everyone = [best, *batch] if best else batch
        constant = [[t in x.plan.kernel.constants for t in x.plan.kernel.inputs] for x in everyone]
        timeout = TIMEOUT
        if best and not timer_for(self.runner.device).gpu:  # a GPU's driver may compile as it loads
            timeout = _LEAST_TIMEOUT + _SLOWEST * seconds
        job = TimeKernels([x.program for x in everyone], constant, self.cold_bytes, look, timeout)
        try:
            return list(self.runner.measure(job)[-len(batch) :])
        except TrialFailure as failure:
            # A crash may have been a kill from outside.
            if not retry or (len(batch) == 1 and not str(failure).startswith("crash")):
                return [failure]
        return [self._time([built], best, seconds, look, retry=False)[0] for built in batch]
