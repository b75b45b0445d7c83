"""Turn a task's choices into programs. LLVM works in other processes, since it ends one that it dislikes."""

import functools
import queue
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tilewright.backends import compile_kernel
from tilewright.codegen import CpuCode, compile_object
from tilewright.codegen.function import SYMBOL
from tilewright.errors import ScheduleError, TargetError, UnsupportedError
from tilewright.ir.choose import Choices
from tilewright.runtime import available_threads
from tilewright.schedule import Plan
from tilewright.select.task import Task
from tilewright.target import Cpu, Device
from tilewright.tuning.child import Child, TrialFailure, failure_of
from tilewright.tuning.jobs import PATIENCE, AnyProgram

_REFUSALS = (ScheduleError, TargetError, UnsupportedError)  # what only lowering or a compiler knows
_MOST_THREADS = 4
_MOST_CHILDREN = 2  # lowering takes about as long as LLVM, so it could not feed more


@dataclass(frozen=True)
class Built:
    choices: Choices
    plan: Plan
    program: AnyProgram


class CandidateBuilder:
    def __init__(self, device: Device) -> None:
        count = min(max(available_threads() - 1, 1), _MOST_CHILDREN) if isinstance(device, Cpu) else 0
        self._children = [Child(compile_object.__module__) for _ in range(count)]
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for child in self._children:
            self._idle.put(child)
        self._pool = ThreadPoolExecutor(count or min(available_threads(), _MOST_THREADS))

    def build(self, task: Task, wanted: Sequence[Choices]) -> list[Built | TrialFailure]:
        """Each is lowered while the one before it is compiled. All is quiet again when this returns."""
        started = [self._start(task, choices) for choices in wanted]
        return [x if isinstance(x, TrialFailure) else x.result() for x in started]

    def wait_until_ready(self) -> None:
        for child in self._children:
            child.wait_until_ready()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.close()

    def _start(self, task: Task, choices: Choices) -> Future[Built | TrialFailure] | TrialFailure:
        try:  # on this thread, since a user's space need not be safe on another
            plan = task.schedule(choices).plan
            code = compile_kernel(plan, task.target)
        except _REFUSALS as error:
            return failure_of(error)

        def finish() -> Built | TrialFailure:
            try:
                if isinstance(code, CpuCode) and isinstance(task.target, Cpu):
                    code.object = SYMBOL, self._compile(code.code.text, task.target)
                return Built(choices, plan, code.program(task.sizes))
            except _REFUSALS as error:
                return failure_of(error)
            except TrialFailure as failure:
                return TrialFailure(f"{failure}, while compiling")

        return self._pool.submit(finish)

    def _compile(self, text: str, cpu: Cpu) -> bytes:
        child = self._idle.get()
        try:
            return child.ask(functools.partial(compile_object, text, cpu), PATIENCE)
        finally:
            self._idle.put(child)
