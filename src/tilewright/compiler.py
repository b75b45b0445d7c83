"""The way from a graph to a program, whatever the front end and the device."""

import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright.activity import announce, counted
from tilewright.backends import PRECISIONS, backend_of
from tilewright.errors import InputError, ScheduleError, UnsupportedError, warn
from tilewright.fork import Threads
from tilewright.graph.graph import Graph
from tilewright.graph.layers import Precision
from tilewright.graph.origins import refusal
from tilewright.graph.passes import Partition
from tilewright.graph.typical_sizes import raise_typical_sizes
from tilewright.ir.choose import Choices, Choose, Chooser
from tilewright.link import CompiledKernel, KernelCall, pack_constants
from tilewright.link.memory import Planned
from tilewright.options import DEFAULTS, LOG_REPORT, Options, RecordsSnapshot, Report
from tilewright.runtime import AnyProgram, available_threads
from tilewright.schedule import Schedule
from tilewright.select.coverage import coverage, why_none
from tilewright.select.model_tasks import ModelTask
from tilewright.select.passes_task import PassesTask
from tilewright.select.records import read_by_task
from tilewright.select.selector import Selection, Selector
from tilewright.select.task import Task
from tilewright.target import Device

_SWITCH_SECONDS, _YOUNG_OBJECTS = 1e-4, 100_000


def compile_graph(
    graph: Graph,
    device: Device,
    options: Options = DEFAULTS,
    report: Report = LOG_REPORT,
    tuned: Precision | None = None,
) -> AnyProgram:
    """For any device, since nothing is loaded. The graph is used up."""
    options = options.with_records_read()
    compilation = Compilation(run_passes(graph, device, options, tuned), device, options)
    del graph  # it holds the weights from before they were folded or compressed
    return compilation.build(report=report)


def check_precision(device: Device, precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"the precision is one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}.")
    if precision not in (offered := backend_of(device).precisions):
        raise UnsupportedError(
            f"precision={precision!r} is not supported on {device.device}, which has: {', '.join(offered)}."
        )


def run_passes(
    graph: Graph,
    device: Device,
    options: Options = DEFAULTS,
    tuned: Precision | None = None,
    choose: Choose | None = None,
) -> Partition:
    """`tuned` is the arithmetic for the options' tolerance. Without `choose`, the records decide."""
    check_precision(device, options.precision)
    if graph.state and not backend_of(device).keeps_state:
        raise UnsupportedError(
            f"a cache that grows in place is not supported on {device.device}. Use the target 'cpu'. "
            "An .onnx file, given by itself, passes its cache in and out, and works on any target."
        )
    raise_typical_sizes(graph)
    precision, records = tuned or options.precision, options.with_records_read().records
    if not choose and isinstance(records, RecordsSnapshot):
        choose = Chooser(PassesTask.of(graph, device, precision).recorded(records.by_task))
    return backend_of(device).passes(graph, device, precision, choose or Chooser())


class Compilation:
    """The steps after the graph passes, for jobs that look between them.

    The tuner lowers one model many times, so each kernel that is compiled is kept.
    """

    def __init__(self, partition: Partition, device: Device, options: Options = DEFAULTS) -> None:
        self.partition, self.graph, self.device = partition, partition.graph, device
        self.options, self._backend = options, backend_of(device)
        self._selector = Selector(partition, device, self._backend, options.winograd)
        self._kernels: dict[Schedule, CompiledKernel] = {}

    @property
    def tasks(self) -> Sequence[ModelTask]:
        return self._selector.tasks

    def build(
        self, wanted: Mapping[Task, Choices | None] | None = None, report: Report = LOG_REPORT
    ) -> AnyProgram:
        """All the remaining steps at once."""
        with brisk_interpreter():
            program: AnyProgram = self.link(self.lower(wanted, report, builds=True))
        return program

    def lower(
        self,
        wanted: Mapping[Task, Choices | None] | None = None,
        report: Report = LOG_REPORT,
        builds: bool = False,
    ) -> list[KernelCall]:
        """Select, lower and emit every kernel, with the `wanted` choices or else those of the records.

        With `builds`, the native compiler works on each kernel while the next is emitted.
        """
        try:
            selections = self._selector.select(self._recorded(report) if wanted is None else wanted)
            self._emit([*selections, *(x.gemv for x in selections if x.gemv)], builds)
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
        with Threads(1) as packer:  # LLVM and NumPy both work without the GIL
            constants = packer.submit(pack_constants, calls)
            for kernel in counted(kernels, "compiling kernels"):
                kernel.code.build()
        announce("linking")
        return self._backend.link(self.graph, calls, constants.result(), self.device, planned)

    def _recorded(self, report: Report) -> dict[Task, Choices | None]:
        path = self.options.records
        if path is None:
            return {}
        records = path.by_task if isinstance(path, RecordsSnapshot) else read_by_task(path)
        schedules = {task: own for task, own in records.items() if not own[0].tolerance}
        if records and not schedules:
            if not self.options.tolerance:
                warn(f"{os.fspath(path)!r} holds only arithmetic for a tolerance. Give that, to use it.")
        elif reason := why_none(self.tasks, schedules):
            warn(f"no record in {os.fspath(path)!r} is for {reason}, so the model is untuned.")
        summary = coverage(self.tasks, records, len(self.partition.groups))
        report(summary)
        return {task: task.recorded(records) for task in self.tasks}

    def _emit(self, selections: Sequence[Selection], builds: bool) -> None:
        new = {x.schedule: x.measured for x in selections if x.schedule not in self._kernels}
        checks: dict[Schedule, Future[CompiledKernel]] = {}
        with _in_background(available_threads() if self._backend.avoid_spills else 1) as compilers:
            for schedule, measured in counted(new.items(), "generating kernels"):
                kernel = self._kernels[schedule] = self._backend.compile(schedule, self.device)
                if self._backend.avoid_spills and not measured:  # what was measured stands, spills and all
                    checks[schedule] = compilers.submit(self._backend.avoid_spills, kernel)
                elif builds or self._backend.avoid_spills:
                    compilers.submit(kernel.code.build)
            self._kernels |= {schedule: check.result() for schedule, check in checks.items()}

    def _call(self, selection: Selection) -> KernelCall:
        gemv = self._call(selection.gemv) if selection.gemv else None
        return KernelCall(selection.group, self._kernels[selection.schedule], gemv)


@contextmanager
def _in_background(threads: int) -> Iterator[Threads]:
    pool = Threads(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # linking builds whatever is left


@contextmanager
def brisk_interpreter() -> Iterator[None]:
    """Two of Python's settings, changed for the length of a compile.

    A native compiler's thread asks for the GIL between its many calls, and would wait 5 ms each time. And
    the collector would spend a seventh of the time looking through expressions that are all still in use.
    """
    interval, (young, *older) = sys.getswitchinterval(), gc.get_threshold()
    with ExitStack() as restore:  # a setting that is already so was changed by someone who will put it back
        if interval > 2 * _SWITCH_SECONDS:
            restore.callback(sys.setswitchinterval, interval)
            sys.setswitchinterval(_SWITCH_SECONDS)
        if 0 < young < _YOUNG_OBJECTS:
            restore.callback(gc.set_threshold, young, *older)
            gc.set_threshold(_YOUNG_OBJECTS, *older)
        yield
