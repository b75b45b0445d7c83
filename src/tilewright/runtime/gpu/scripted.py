"""A program with a script, loaded on a device.

The script runs ahead of the device, and its launches gather into a batch, which goes out when the script
reads a result or ends. A driver turns each batch into a runner (on CUDA, a graph), and the latest few are
kept. A script that read nothing is not even run again for the same sizes.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.fork import new_lock
from tilewright.runtime.files import SourceFile
from tilewright.runtime.gpu.driver import (
    BoundLaunch,
    Driver,
    Runner,
    check_device,
    check_not_forked,
    driver_for,
    find_devices,
    out_of_memory,
)
from tilewright.runtime.gpu.executable import GpuExecutable, close_driver
from tilewright.runtime.gpu.profiling import report_launch
from tilewright.runtime.gpu.program import GpuProgram, Triple
from tilewright.runtime.gpu.script import Interpreter, exchanged
from tilewright.runtime.memory import new_array, round_up
from tilewright.runtime.model import LocalEngine
from tilewright.runtime.program import ProfileHook

T = TypeVar("T")
_Launch = tuple[int, Triple, tuple[int, ...]]  # the template, the grid and the sizes
_Copies = list[tuple[int, NDArray[np.uint8]]]  # by the buffer's number

_MOST_KEPT = 8
_LONGEST_BATCH = 4096  # launches
_MOST_BYTES = 2**47


class GpuEngine(LocalEngine):
    """Compiling and saving need no device, so it is opened when it is first needed."""

    program: GpuProgram

    def __init__(self, program: GpuProgram, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        super().__init__(program, threads, sources)
        self._executable: GpuExecutable | ScriptedExecutable | None = None
        self._opening = new_lock()

    @property
    def where(self) -> str:
        return f"{self.program.kind} device {self.program.device}"

    def open(self) -> "GpuExecutable | ScriptedExecutable":
        check_not_forked(self.program.kind)
        with self._opening:
            kind = GpuExecutable if self.program.script is None else ScriptedExecutable
            self._executable = self._executable or kind(self.program)
            return self._executable

    def _execute(
        self, inputs: Sequence[NDArray[Any]], sizes: Sequence[int], hook: ProfileHook | None
    ) -> list[NDArray[Any]] | str:
        if isinstance(executable := self._executable or self.open(), ScriptedExecutable):
            return executable.run(inputs, sizes, hook)
        outputs = [new_array(spec.shape_with(), spec.dtype) for spec in self.outputs]
        failure = executable.run(inputs, outputs)
        if hook and not failure:
            executable.observe(hook)
        return failure or outputs

    def __str__(self) -> str:
        return f"on {self.where}"


class ScriptedExecutable:
    """Safe to call from several threads, which take turns. It holds device memory until it is dropped."""

    def __init__(self, program: GpuProgram) -> None:
        check_device(program)
        self.program, self.limits = program, find_devices(program.kind)[program.device]
        self._lock, self._drivers = threading.Lock(), set[Driver]()
        close = weakref.finalize(self, _close_all, self._drivers, program)
        close.atexit = False  # a daemon thread may still be running a model
        self._runners: dict[Hashable, tuple[Driver, Runner]] = {}
        self._finished: dict[Hashable, _Run] = {}
        self._memory: Driver | None = None  # the owner of all the buffers but the constants
        spans = dict(enumerate(program.constant_spans, len(program.inputs) + len(program.outputs)))
        self.least = [0 if k in spans else n for k, n in enumerate(program.least_bytes)]
        self._room, self._buffers = [0] * len(self.least), dict[int, Any]()
        try:
            self._driver = driver = self._new_driver()
            with driver.current():
                self._functions = [driver.load(kernel) for kernel in program.kernels]
                self._constants = {k: driver.allocate(_padded(n)) for k, (_, n) in spans.items()}
                driver.write(
                    [(self._constants[k], program.constants[a : a + n]) for k, (a, n) in spans.items() if n]
                )
        except BaseException:
            close()
            raise

    def run(
        self, inputs: Sequence[NDArray[Any]], sizes: Sequence[int], observer: ProfileHook | None = None
    ) -> list[NDArray[Any]] | str:
        """The outputs, or why the run failed. With an observer, each launch is made and timed alone."""
        program, key = self.program, tuple(sizes)
        check_not_forked(program.kind)  # first, since a fork may have left the lock held
        with self._lock, self._driver.current():
            if (run := self._finished.get(key)) is None or observer:
                run = _Run(
                    weakref.proxy(self), inputs, [*(x.nbytes for x in inputs), *self.least[len(inputs) :]]
                )
                script = Interpreter(run, list(sizes))
                if observer:
                    run.report = lambda k, time: report_launch(program, k, time, script.value, observer)
                if status := script.run(program.script or []):
                    return program.refusals[status - 1]
                found = (script.names[exchanged(k)] for k in range(len(sizes), len(script.names)))
                run.shapes = [spec.shape_with(found) for spec in program.outputs]
            outputs = [new_array(shape, spec.dtype) for shape, spec in zip(run.shapes, program.outputs)]
            flags = [(number, np.zeros(1, np.uint8)) for number, _ in program.failures]
            run.inputs, repeats = inputs, not (run.has_read or run.has_sent or observer)
            self.send(run, [*_as_bytes(outputs, len(inputs)), *flags], key if repeats else None)
            if repeats:
                run.inputs = ()
                _keep(self._finished, key, run)
        return next((message for (_, flag), (_, message) in zip(flags, program.failures) if flag[0]), outputs)

    def send(self, run: "_Run", reads: _Copies, key: Hashable = None) -> None:
        """Make a run's pending launches. `key` stands for them, if they are all of a run."""
        writes = [] if run.has_sent else _as_bytes(run.inputs, 0)
        if self._memory is None or any(n > room for n, room in zip(run.needed, self._room)):
            self._grow(run.needed, keep=run.has_sent)
        if key is None:
            key = (
                tuple(run.pending),
                len(writes),
                *((number, data.size) for number, data in (*writes, *reads)),
            )
        if key not in self._runners:
            driver = self._new_driver()
            try:
                self._runners[key] = driver, driver.runner([self._call(*launch) for launch in run.pending])
            except BaseException:
                self._drop(driver)
                raise
        runner = self._runners[key][1]
        if oldest := _keep(self._runners, key, self._runners[key]):
            self._drop(oldest[0])
        runner(*([(self._buffers[number], data) for number, data in copies] for copies in (writes, reads)))

    def time(self, launch: _Launch) -> float:
        """Make one launch, and return its seconds by the device's clock."""
        driver = self._new_driver()
        try:
            return driver.timer([self._call(*launch)])()
        finally:
            self._drop(driver)

    def _call(self, template: int, grid: Triple, sizes: tuple[int, ...]) -> BoundLaunch:
        launch = self.program.launches[template]
        buffers = tuple(self._buffers[number] for number in launch.buffers)
        return BoundLaunch(
            self.program.kernels[launch.kernel], self._functions[launch.kernel], grid, buffers, sizes
        )

    def _grow(self, needed: Sequence[int], keep: bool) -> None:
        """A driver frees only everything, so all the buffers move, and the runners that name them go."""
        old = {k: np.empty(n, np.uint8) for k, n in enumerate(self._room) if n and keep}
        if self._memory and old:
            self._memory.runner(())((), [(self._buffers[k], data) for k, data in old.items()])
        room = [held if n <= held else n + n // 2 * bool(held) for n, held in zip(needed, self._room)]
        for driver in self._drivers - {self._driver}:
            self._drop(driver)
        self._memory, self._room, self._runners = None, [0] * len(room), {}
        driver = self._new_driver()
        try:
            own = {k: driver.allocate(_padded(n)) for k, n in enumerate(room) if k not in self._constants}
            driver.write([(own[k], data) for k, data in old.items()])
        except BaseException:
            self._drop(driver)
            raise
        self._memory, self._room, self._buffers = driver, room, own | self._constants

    def _new_driver(self) -> Driver:
        self._drivers.add(driver := driver_for(self.program.kind)(self.program.device))
        return driver

    def _drop(self, driver: Driver) -> None:
        self._drivers.remove(driver)
        driver.close()


@dataclass
class _Run:
    """The device as one run of the script sees it."""

    executable: ScriptedExecutable
    inputs: Sequence[NDArray[Any]]
    needed: list[int]  # bytes of each buffer
    pending: list[_Launch] = field(default_factory=list)
    fetched: dict[tuple[int, int], Any] = field(default_factory=dict)  # since the last launch
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the outputs
    has_read: bool = False
    has_sent: bool = False
    report: Callable[[int, float], None] | None = None  # takes a template, and the seconds of its launch

    def reserve(self, buffer: int, nbytes: int) -> None:
        if nbytes > _MOST_BYTES:
            raise out_of_memory(f"a tensor would have {nbytes:,} bytes")
        self.needed[buffer] = max(self.needed[buffer], nbytes)

    def launch(self, template: int, x: int, y: int, z: int, *sizes: int) -> None:
        program, limits = self.executable.program, self.executable.limits
        kernel = program.kernels[program.launches[template].kernel]
        if min(x, y, z) < 1:
            return
        for axis, blocks, threads, limit in zip("xyz", (x, y, z), kernel.threads, limits.max_grid):
            if blocks > (most := limit if program.kind == "cuda" else min(limit, (2**32 - 1) // threads)):
                raise InputError(
                    f"at these sizes kernel '{kernel.name}' needs {blocks:,} blocks along {axis}, and "
                    f"{limits.name} allows {most:,}. Use smaller inputs, or compile with input_shapes."
                )
        if self.report or len(self.pending) == _LONGEST_BATCH:
            self._flush([])
        if self.report:
            self.report(template, self.executable.time((template, (x, y, z), sizes)))
        else:
            self.pending.append((template, (x, y, z), sizes))
        self.fetched.clear()

    def read(self, dtype: str, buffer: int, position: int) -> Any:
        self.has_read = True
        if buffer < len(self.inputs):
            return self.inputs[buffer].flat[position]
        if (buffer, position) not in self.fetched:
            self._flush(_as_bytes([values := np.empty(position + 1, dtype)], buffer))
            self.fetched[buffer, position] = values[position]
        return self.fetched[buffer, position]

    def _flush(self, reads: _Copies) -> None:
        self.executable.send(self, reads)
        self.pending, self.has_sent = [], True


def _as_bytes(arrays: Sequence[NDArray[Any]], first: int) -> _Copies:
    return [(number, x.ravel().view(np.uint8)) for number, x in enumerate(arrays, first) if x.size]


def _padded(nbytes: int) -> int:
    """No API has empty buffers."""
    return round_up(max(nbytes, 1), 16)


def _keep(latest: dict[Hashable, T], key: Hashable, item: T) -> T | None:
    """Make an item the newest, and return the one that then has to go."""
    latest.pop(key, None)
    latest[key] = item
    return latest.pop(next(iter(latest))) if len(latest) > _MOST_KEPT else None


def _close_all(drivers: set[Driver], program: GpuProgram) -> None:
    for driver in drivers:
        close_driver(driver, program.kind)
