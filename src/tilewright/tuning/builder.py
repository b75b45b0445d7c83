"""Turn a task's choices into a program, ahead of its trial where compiling is slow."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tilewright.codegen import standalone
from tilewright.ir.choose import Choices
from tilewright.ir.index import Var
from tilewright.runtime import Program, available_threads
from tilewright.runtime.gpu import GpuProgram
from tilewright.schedule import Plan
from tilewright.target import Device, Gpu
from tilewright.tuning.task import Task

_MOST_THREADS = 8
_MOST_AHEAD = (
    4  # of a task's candidates. They are picked before the trials ahead of them have taught anything.
)


@dataclass(frozen=True)
class Built:
    plan: Plan
    program: Program | GpuProgram
    sizes: Mapping[Var, int]


def depth(target: Device) -> int:
    """How many of a task's next candidates are worth having in hand.

    A CPU must be left idle while it is timed, and Metal's and OpenCL's drivers compile in the worker.
    """
    return min(available_threads(), _MOST_AHEAD) if isinstance(target, Gpu) and target.arch else 1


class Builder:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(available_threads(), _MOST_THREADS))
        self._started: dict[tuple[Task, str], Future[Built]] = {}

    def start(self, task: Task, choices: Choices) -> None:
        if (key := (task, repr(choices))) not in self._started:
            # Scheduled on this thread, since a user's space need not be safe on another.
            self._started[key] = self._pool.submit(_compile, task, task.schedule(choices).plan)

    def build(self, task: Task, choices: Choices) -> Built:
        started = self._started.pop((task, repr(choices)), None)
        if started and not started.cancel():
            return started.result()
        return _compile(task, task.schedule(choices).plan)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _compile(task: Task, plan: Plan) -> Built:
    return Built(plan, standalone(plan, task.target).program(task.sizes), task.sizes)
