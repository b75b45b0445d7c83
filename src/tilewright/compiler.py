"""The way from a graph to a program, whatever the front end and the device."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, TypeVar

from tilewright.activity import announce, counted
from tilewright.backends import backend_of
from tilewright.errors import InputError, ScheduleError, UnsupportedError, warn
from tilewright.graph.graph import Graph
from tilewright.graph.origins import refusal
from tilewright.graph.passes import Partition
from tilewright.ir.choose import Choices
from tilewright.link import CompiledKernel, KernelCall, pack_constants
from tilewright.link.memory import Planned
from tilewright.runtime import AnyProgram, available_threads
from tilewright.runtime.feeds import Shapes, Values
from tilewright.schedule import Schedule
from tilewright.select.coverage import coverage, why_none
from tilewright.select.model_tasks import ModelTask
from tilewright.select.records import Path
from tilewright.select.selector import Selection, Selector
from tilewright.select.task import ByTask, Task, read_by_task
from tilewright.target import Device

Report: TypeAlias = Callable[[str], object]  # hears how the records applied
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled, whatever the device. `tw.compile` says what each means."""

    records: Path | None = None
    input_shapes: Shapes | None = None
    winograd: bool = True
    precision: str = "float32"
    input_values: Values | None = None

    @staticmethod
    def given_to(job: str, records: Path | None, keywords: "OptionKeywords") -> "Options":
        for name in keywords.keys() - OptionKeywords.__annotations__.keys():
            raise TypeError(f"{job}() got an unexpected keyword argument {name!r}")
        return Options(records=records, **keywords)


class OptionKeywords(TypedDict, total=False):
    """The same for type checkers, but for `records`, which each job takes for itself."""

    input_shapes: Shapes | None
    winograd: bool
    precision: str
    input_values: Values | None


DEFAULTS = Options()


def takes_options(job: F) -> F:
    """Spell out a public function's `**options` after its `threads`, so that `help` shows them."""
    signature = inspect.signature(job)
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    added = [p for p in inspect.signature(Options).parameters.values() if p.name not in signature.parameters]
    at = own.index(signature.parameters["threads"]) + 1
    vars(job)["__signature__"] = signature.replace(parameters=[*own[:at], *added, *own[at:]])
    return job


@dataclass(frozen=True)
class RecordsSnapshot:
    """Stands for a file of records as it was, for compiling after it has changed or gone."""

    path: str
    by_task: ByTask

    def __fspath__(self) -> str:
        return self.path


def compile_graph(
    graph: Graph, device: Device, options: Options = DEFAULTS, report: Report | None = None
) -> AnyProgram:
    """For any device, since nothing is loaded. The graph is used up."""
    compilation = Compilation(run_passes(graph, device, options), device, options)
    del graph  # it holds the weights from before they were folded or compressed
    program: AnyProgram = compilation.link(compilation.lower(report=report))
    return program


def check_precision(device: Device, precision: str) -> None:
    if precision not in ("float32", "float16"):
        raise InputError(f"the precision is 'float32' or 'float16', not {precision!r}.")
    if precision not in backend_of(device).precisions:
        raise UnsupportedError(f"precision={precision!r} is for GPUs. Leave it out, or choose a GPU target.")


def run_passes(graph: Graph, device: Device, options: Options = DEFAULTS) -> Partition:
    check_precision(device, options.precision)
    return backend_of(device).passes(graph, device, options.precision)


class Compilation:
    """The steps after the graph passes, for jobs that look between them.

    The tuner lowers one model many times, so each kernel that is compiled is kept.
    """

    def __init__(self, partition: Partition, device: Device, options: Options = DEFAULTS) -> None:
        self.partition, self.graph, self.device = partition, partition.graph, device
        self._backend, self._records = backend_of(device), options.records
        self._selector = Selector(partition, device, self._backend, options.winograd)
        self._kernels: dict[Schedule, CompiledKernel] = {}

    @property
    def tasks(self) -> Sequence[ModelTask]:
        return self._selector.tasks

    def lower(
        self, wanted: Mapping[Task, Choices | None] | None = None, report: Report | None = None
    ) -> list[KernelCall]:
        """Select, lower and emit every kernel, with the `wanted` choices or else those of the records."""
        try:
            selections = self._selector.select(self._recorded(report) if wanted is None else wanted)
            self._emit([*selections, *(x.gemv for x in selections if x.gemv)])
        except ScheduleError as error:
            unknown = [var for group in self.partition.groups for var in group.sizes]
            if not unknown:
                raise
            message = f"a kernel needs fixed sizes on {self.device.device}: {error}"
            raise refusal(self.graph, unknown, message) from None
        return [self._call(selection) for selection in selections]

    def link(self, calls: Sequence[KernelCall], planned: Planned | None = None) -> Any:
        """Build the kernels' native code, and make the back end's kind of program from it."""
        kernels = dict.fromkeys(x.kernel for call in calls for x in (call, call.gemv) if x)
        with ThreadPoolExecutor(1) as packer:  # LLVM and NumPy both work without the GIL
            constants = packer.submit(pack_constants, calls)
            for kernel in counted(kernels, "compiling kernels"):
                kernel.code.build()
        announce("linking")
        return self._backend.link(self.graph, calls, constants.result(), self.device, planned)

    def _recorded(self, report: Report | None) -> dict[Task, Choices | None]:
        path = self._records
        if path is None:
            return {}
        records = path.by_task if isinstance(path, RecordsSnapshot) else read_by_task(path)
        if reason := why_none(self.tasks, records):
            message = f"no record in {os.fspath(path)!r} is for {reason}, so the model is untuned."
            warn(message)
        summary = coverage(self.tasks, records, len(self.partition.groups))
        (report or logging.getLogger("tilewright").info)(summary)
        return {task: task.recorded(records) for task in self.tasks}

    def _emit(self, selections: Sequence[Selection]) -> None:
        new = {x.schedule: x.measured for x in selections if x.schedule not in self._kernels}
        checks: dict[Schedule, Future[CompiledKernel]] = {}
        with ThreadPoolExecutor(available_threads()) as compilers:  # a vendor's compiler frees the GIL
            for schedule, measured in counted(new.items(), "generating kernels"):
                kernel = self._kernels[schedule] = self._backend.compile(schedule, self.device)
                if self._backend.avoid_spills and measured:  # which stands, whether or not it spills
                    compilers.submit(kernel.code.build)
                elif self._backend.avoid_spills:
                    checks[schedule] = compilers.submit(self._backend.avoid_spills, kernel)
        self._kernels |= {schedule: check.result() for schedule, check in checks.items()}

    def _call(self, selection: Selection) -> KernelCall:
        gemv = self._call(selection.gemv) if selection.gemv else None
        return KernelCall(selection.group, self._kernels[selection.schedule], gemv)
