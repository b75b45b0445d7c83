"""A program loaded on a device, and the engine over it.

The script runs ahead of the device, and its launches gather into a batch, which goes out when the script
reads a result or ends. A driver turns each batch into a runner (on CUDA, a graph), and the latest few are
kept. If a whole run was one batch, later runs at the same sizes replay it and skip the script. So a model
with fixed shapes interprets its script once, and is then one graph.

A driver frees only everything that it made, so each thing that may go by itself has a driver of its own.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.fork import new_lock
from tilewright.runtime.files import SourceFile
from tilewright.runtime.gpu import driver as drivers
from tilewright.runtime.gpu.driver import (
    BoundLaunch,
    Driver,
    Replay,
    TimedReplay,
    check_not_forked,
    out_of_memory,
)
from tilewright.runtime.gpu.program import GpuKind, GpuProgram, Interpreter, Launch, exchanged
from tilewright.runtime.memory import new_array, round_up
from tilewright.runtime.model import Arrays, Buffers, LocalEngine
from tilewright.runtime.program import FINISHED, ProfileHook

_Copies: TypeAlias = list[tuple[int, NDArray[np.uint8]]]  # by the buffer's number

_MOST_BATCHES = 8
_MOST_TIMERS = 4096  # a profile has one for each launch
_LONGEST_BATCH = 4096  # launches
_MOST_BYTES = 2**47

_inherited: list[Driver] = []  # a forked child must not free what is its parent's


class GpuEngine(LocalEngine):
    """Compiling and saving need no device, so it is opened when it is first needed."""

    program: GpuProgram

    def __init__(self, program: GpuProgram, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        super().__init__(program, threads, sources)
        self._executable: GpuExecutable | None = None
        self._opening = new_lock()

    @property
    def where(self) -> str:
        return f"{self.program.kind} device {self.program.device}"

    def open(self) -> "GpuExecutable":
        check_not_forked(self.program.kind)
        with self._opening:
            if self._executable is None:
                self._executable = GpuExecutable(self.program)
            return self._executable

    def _execute(
        self, inputs: Arrays, sizes: Sequence[int], hook: ProfileHook | None, into: Buffers
    ) -> Arrays | str:
        return (self._executable or self.open()).call(inputs, sizes, hook)

    def __str__(self) -> str:
        return f"on {self.where}"


@dataclass(frozen=True)
class _Results:
    """What to read at the end of a run."""

    shapes: list[tuple[int, ...]]  # of the outputs
    failures: list[tuple[int, str]]  # the program's, but for those whose buffers are empty


@dataclass(frozen=True)
class _Segment:
    driver: Driver
    runner: Replay
    results: _Results | None  # if it is a whole run


class GpuExecutable:
    """Safe to call from several threads, which take turns. It holds device memory until it is dropped.

    With `poison`, each run starts with its outputs and temporaries full of 0xFF. That is for tests.
    """

    def __init__(self, program: GpuProgram, *, poison: bool = False) -> None:
        self.program, self.limits, self._poison = program, drivers.check_device(program), poison
        self._lock, self._drivers = threading.Lock(), set[Driver]()
        self._batches: dict[Hashable, _Segment] = {}  # the latest to be used is the last
        self._timers: dict[tuple[tuple[Launch, ...], int], TimedReplay] = {}
        self._clock: Driver | None = None  # the owner of the timers
        spans = dict(enumerate(program.constant_spans, len(program.inputs) + len(program.outputs)))
        self.least = [0 if k in spans else n for k, n in enumerate(program.least_bytes)]
        self._room = [0] * len(self.least)  # bytes of each buffer, and 0 for a constant
        self._buffers: dict[int, Any] = {}
        self._constants: dict[int, Any] = {}
        close = weakref.finalize(self, _close_all, self._drivers, program.kind)
        close.atexit = False  # a daemon thread may still be running a model
        try:
            self._driver = driver = self._new_driver()  # the owner of the code and the constants
            with driver.current():
                self._functions = [driver.load(kernel) for kernel in program.kernels]
                self._constants = {k: driver.allocate(_padded(n)) for k, (_, n) in spans.items()}
                weights = {k: program.constants[at : at + n] for k, (at, n) in spans.items() if n}
                driver.write([(self._constants[k], data) for k, data in weights.items()])
                self._grow(self.least, keep=False)
        except BaseException:
            close()  # now, since a traceback would keep the memory from whoever handles the error
            self._constants.clear()  # Metal frees a buffer with the last reference to it
            raise

    def call(
        self,
        inputs: Arrays,
        sizes: Sequence[int] = (),
        hook: ProfileHook | None = None,
        outputs: Arrays | None = None,
    ) -> Arrays | str:
        """The outputs, in new arrays unless some are given, or why the run failed. It trusts its arguments.

        With a hook, each launch is made and timed alone.
        """
        key = tuple(sizes)
        with self._turn():
            if self._poison:
                self._write_poison()
            if hook or key not in self._batches:
                run = _Run(self, inputs, sizes, hook)
                if status := run.script.run(self.program.script):
                    return self.program.refusals[status - 1]
                if not run.is_replayable:
                    return self._finish(run.results(), outputs, run.flush)
                self.make_room(run.needed, keep=False)
                self._record(key, run.pending, run.results())
            batch = self._recall(key)
            assert batch.results
            return self._finish(batch.results, outputs, partial(self._play, batch, _as_bytes(inputs, 0)))

    def run(self, inputs: Arrays, outputs: Arrays) -> str | None:
        """For a program with fixed shapes: fill `outputs` from `inputs`. Returns why it failed, if it did."""
        first_output = len(self.program.inputs)
        _check_arrays("inputs", inputs, self.least[:first_output])
        _check_arrays("outputs", outputs, self.least[first_output : first_output + len(self.program.outputs)])
        result = self.call(inputs, outputs=outputs)
        return result if isinstance(result, str) else None

    def timer(self, inputs: Arrays, outputs: Arrays) -> Callable[[int], float]:
        """`time`, after a run that has put the inputs on the device."""
        self.run(inputs, outputs)
        return self.time

    def time(self, repeats: int, launches: tuple[Launch, ...] | None = None) -> float:
        """The mean seconds of a pass over some launches, or over all, by the device's clock.

        Nothing is copied: the buffers hold what the last run left.
        """
        if repeats < 1:
            raise InputError(f"repeats must be 1 or more, not {repeats}.")
        if launches is None:
            launches = self.program.fixed_launches
        if launches is None:
            raise InputError("the program's launches depend on the run. Run it as a Model, or fix its sizes.")
        with self._turn():
            return self.clock(launches, repeats) if launches else 0.0

    # What a run of the script asks for, during its turn.

    def make_room(self, needed: Sequence[int], keep: bool) -> None:
        """Give each buffer at least so many bytes. With `keep`, they go on holding what they hold."""
        if not self._buffers or any(n > room for n, room in zip(needed, self._room)):
            self._grow(needed, keep)

    def send(self, writes: _Copies, launches: Sequence[Launch], reads: _Copies) -> None:
        """Make a part of a run."""
        key = tuple(launches), len(writes), *((number, data.size) for number, data in (*writes, *reads))
        if key not in self._batches:
            self._record(key, launches)
        self._play(self._recall(key), writes, reads)

    def clock(self, launches: tuple[Launch, ...], repeats: int) -> float:
        """Make some launches so many times, and return the mean seconds of a pass."""
        if (launches, repeats) not in self._timers:
            if self._clock and len(self._timers) == _MOST_TIMERS:
                self._drop(self._clock)
                self._clock, self._timers = None, {}
            self._clock = self._clock or self._new_driver()
            self._timers[launches, repeats] = self._clock.timer(self._bind(launches) * repeats)
        return self._timers[launches, repeats]() / repeats

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        check_not_forked(self.program.kind)  # first, since a fork may have left the lock held
        with self._lock, self._driver.current():
            yield

    def _finish(
        self, results: _Results, outputs: Arrays | None, send: Callable[[_Copies], None]
    ) -> Arrays | str:
        """`send` makes the last batch, which ends with the reads that it is given."""
        if outputs is None:
            outputs = [new_array(x, spec.dtype) for x, spec in zip(results.shapes, self.program.outputs)]
        flags = [(number, np.zeros(1, np.uint8)) for number, _ in results.failures]
        send(_as_bytes(outputs, len(self.program.inputs)) + flags)
        return next((message for (_, flag), (_, message) in zip(flags, results.failures) if flag[0]), outputs)

    def _recall(self, key: Hashable) -> _Segment:
        batch = self._batches[key] = self._batches.pop(key)
        return batch

    def _record(self, key: Hashable, launches: Sequence[Launch], results: _Results | None = None) -> None:
        with self._tentative_driver() as driver:
            self._batches[key] = _Segment(driver, driver.runner(self._bind(launches)), results)
        if len(self._batches) > _MOST_BATCHES:
            self._drop(self._batches.pop(next(iter(self._batches))).driver)

    def _play(self, batch: _Segment, writes: _Copies, reads: _Copies) -> None:
        buffers = self._buffers
        batch.runner([(buffers[k], data) for k, data in writes], [(buffers[k], data) for k, data in reads])

    def _bind(self, launches: Sequence[Launch]) -> list[BoundLaunch]:
        kernels, functions, buffers = self.program.kernels, self._functions, self._buffers
        bound = []
        for x in launches:
            handles = tuple(buffers[k] for k in x.buffers)
            bound.append(BoundLaunch(kernels[x.kernel], functions[x.kernel], x.grid, handles, x.sizes))
        return bound

    def _grow(self, needed: Sequence[int], keep: bool) -> None:
        """All the buffers but the constants move, and the runners and timers that name them go."""
        contents = {k: np.empty(n, np.uint8) for k, n in enumerate(self._room) if n and keep}
        if contents:
            self.send([], (), [*contents.items()])
        room = [*map(_next_room, needed, self._room, self.least)]
        for driver in self._drivers - {self._driver}:
            self._drop(driver)
        self._buffers, self._room, self._batches = {}, [0] * len(room), {}
        self._clock, self._timers = None, {}
        with self._tentative_driver() as driver:
            own = {k: driver.allocate(_padded(n)) for k, n in enumerate(room) if k not in self._constants}
            driver.write([(own[k], data) for k, data in contents.items()])
        self._buffers, self._room = own | self._constants, room

    def _write_poison(self) -> None:
        sizes = {k: n for k, n in enumerate(self._room) if n and k >= len(self.program.inputs)}
        poison = np.full(max(sizes.values(), default=0), 0xFF, np.uint8)
        self._driver.write([(self._buffers[k], poison[:n]) for k, n in sizes.items()])

    def _new_driver(self) -> Driver:
        driver = drivers.driver_for(self.program.kind)(self.program.device)
        self._drivers.add(driver)
        return driver

    @contextlib.contextmanager
    def _tentative_driver(self) -> Iterator[Driver]:
        """A new driver, which is dropped with all that it has made if the block raises."""
        driver = self._new_driver()
        try:
            yield driver
        except BaseException:
            self._drop(driver)
            raise

    def _drop(self, driver: Driver) -> None:
        self._drivers.remove(driver)
        driver.close()


class _Run:
    """The device as one run of the script sees it."""

    def __init__(
        self, executable: GpuExecutable, inputs: Arrays, sizes: Sequence[int], hook: ProfileHook | None
    ) -> None:
        self._executable, self._program = executable, executable.program
        self._inputs, self._sizes, self._hook = inputs, sizes, hook
        self.script = Interpreter(weakref.proxy(self), [*sizes])  # a cycle would keep the device's memory
        self.needed = [*(x.nbytes for x in inputs), *executable.least[len(inputs) :]]  # bytes of each buffer
        self.pending: list[Launch] = []
        self.is_replayable = hook is None  # so far it is one batch, which depends on the sizes alone
        self._has_sent = False
        self._fetched: dict[tuple[int, int], Any] = {}  # since the last launch

    def reserve(self, buffer: int, nbytes: int) -> None:
        if nbytes > _MOST_BYTES:
            raise out_of_memory(f"a tensor would have {nbytes:,} bytes")
        self.needed[buffer] = max(self.needed[buffer], nbytes)

    def launch(self, template: int, x: int, y: int, z: int, *sizes: int) -> None:
        if min(x, y, z) < 1:
            return
        launch = self._program.templates[template].launch((x, y, z), sizes)
        self._check_grid(launch)
        self._fetched.clear()
        if self._hook:
            self.flush([])
            self._report(self._hook, template, self._executable.clock((launch,), 1))
            return
        # A loop may make any number of launches, but a script without one makes each at most once.
        if len(self.pending) >= max(_LONGEST_BATCH, len(self._program.templates)):
            self.flush([])
        self.pending.append(launch)

    def read(self, dtype: str, buffer: int, position: int) -> Any:
        self.is_replayable = False
        if buffer < len(self._inputs):
            return self._inputs[buffer].flat[position]
        if (buffer, position) not in self._fetched:
            values = np.empty(position + 1, dtype)
            self.flush(_as_bytes([values], buffer))
            self._fetched[buffer, position] = values[position]
        return self._fetched[buffer, position]

    def flush(self, reads: _Copies) -> None:
        """Send the inputs if they have not gone yet, then the pending launches, and then read."""
        self._executable.make_room(self.needed, keep=self._has_sent)
        writes = [] if self._has_sent else _as_bytes(self._inputs, 0)
        if writes or self.pending or reads:
            self._executable.send(writes, self.pending, reads)
        self.pending, self._has_sent, self.is_replayable = [], True, False

    def results(self) -> _Results:
        """Once the script has ended."""
        names = self.script.names
        found = (names[exchanged(k)] for k in range(len(self._sizes), len(names)))
        return _Results(
            [spec.shape_with(found) for spec in self._program.outputs],
            [(k, message) for k, message in self._program.failures if self.needed[k]],
        )

    def _check_grid(self, launch: Launch) -> None:
        kernel, limits = self._program.kernels[launch.kernel], self._executable.limits
        for axis, blocks, most in zip("xyz", launch.grid, limits.most_blocks(kernel.threads)):
            if blocks > most:
                raise InputError(
                    f"at these sizes kernel '{kernel.name}' needs {blocks:,} blocks along {axis}, and "
                    f"{limits.name} allows {most:,}. Use smaller inputs, or compile with input_shapes."
                )

    def _report(self, hook: ProfileHook, template: int, seconds: float) -> None:
        """A step's work is counted with its first launch. A copy belongs to no step."""
        for number, step in enumerate(self._program.steps or ()):
            if template in step.launches:
                work = step.work if template == step.launches[0] else (0, 0, 0)
                hook(number, *map(self.script.value, work))
                hook(FINISHED, max(round(seconds * 1e9), 1), 0, 0)


def _next_room(needed: int, held: int, least: int) -> int:
    """A buffer that grows for the second time will probably grow again, as a decoder's cache does."""
    if needed <= held:
        return held
    return needed + needed // 2 if held > least else needed


def _padded(nbytes: int) -> int:
    """No API has empty buffers."""
    return round_up(max(nbytes, 1), 16)


def _as_bytes(arrays: Arrays, first: int) -> _Copies:
    return [(number, x.ravel().view(np.uint8)) for number, x in enumerate(arrays, first) if x.size]


def _check_arrays(role: str, arrays: Arrays, nbytes: list[int]) -> None:
    if [x.nbytes for x in arrays] != nbytes or not all(x.flags.c_contiguous for x in arrays):
        raise InputError(f"the program's {role} must be contiguous arrays of {nbytes} bytes.")


def _close_all(opened: set[Driver], kind: GpuKind) -> None:
    if drivers.is_forked(kind):
        _inherited.extend(opened)
    else:
        for driver in opened:
            driver.close()
