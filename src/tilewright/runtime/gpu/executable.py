"""A program loaded on a device, called with host arrays."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime.gpu.driver import (
    BoundLaunch,
    Copy,
    Driver,
    Runner,
    Timer,
    check_device,
    check_not_forked,
    driver_for,
    is_forked,
)
from tilewright.runtime.gpu.profiling import report_launch
from tilewright.runtime.gpu.program import GpuKind, GpuProgram
from tilewright.runtime.memory import round_up
from tilewright.runtime.program import ProfileHook

_inherited: list[Driver] = []  # a forked child must not free what is its parent's


class GpuExecutable:
    """Safe to call from several threads, which take turns. It holds device memory until it is dropped.

    With `poison`, each run starts with its outputs and temporaries full of 0xFF. That is for tests.
    """

    def __init__(self, program: GpuProgram, *, poison: bool = False) -> None:
        if program.script is not None:
            raise InputError("the program's launches depend on the run. Run it as a Model, or fix its sizes.")
        check_device(program)
        self._program = program
        self._poison = poison
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._timers: dict[tuple[tuple[BoundLaunch, ...], int], Timer] = {}
        self._nbytes = program.least_bytes
        self._driver = driver_for(program.kind)(program.device)
        # Not at exit, when a daemon thread may still be running a model.
        close = weakref.finalize(self, close_driver, self._driver, program.kind)
        close.atexit = False
        try:
            self._load(len(program.inputs) + len(program.outputs))
        except BaseException:
            close()  # now, since a traceback would keep the memory from whoever handles the error
            raise

    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> str | None:
        """Fill `outputs` from `inputs`, all of them contiguous. Returns the failure's message, if any."""
        program = self._program
        writes = self._copies("inputs", inputs, 0, len(program.inputs))
        reads = self._copies("outputs", outputs, len(inputs), len(program.outputs))
        flags = [(np.zeros(1, np.uint8), *failure) for failure in program.failures]
        reads += [(self._buffers[number], flag) for flag, number, _ in flags if self._nbytes[number]]
        with self._turn():
            if self._poison:
                self._write_poison()
            if self._runner is None:
                self._runner = self._driver.runner(self._calls)
            self._runner(writes, reads)
        return next((message for flag, _, message in flags if flag[0]), None)

    def time(self, repeats: int) -> float:
        """The mean seconds of a pass over the launches, by the device's clock, with no copying.

        The buffers hold what the last run left, so run first.
        """
        return self._time(self._calls, repeats)

    def time_launches(self, repeats: int) -> list[float]:
        """As `time`, for each launch on its own."""
        return [self._time((call,), repeats) for call in self._calls]

    def observe(self, observer: ProfileHook) -> None:
        """Make the last run's launches again, and report each one."""
        for launch, seconds in enumerate(self.time_launches(1)):
            report_launch(self._program, launch, seconds, int, observer)

    def _load(self, first_constant: int) -> None:
        program, driver = self._program, self._driver
        with self._turn():
            functions = [driver.load(kernel) for kernel in program.kernels]
            # No API has empty buffers.
            self._buffers = [driver.allocate(round_up(max(nbytes, 1), 16)) for nbytes in self._nbytes]
            spans = zip(self._buffers[first_constant:], program.constant_spans)
            driver.write([(buffer, program.constants[at : at + n]) for buffer, (at, n) in spans if n])
        self._calls = tuple(
            BoundLaunch(
                program.kernels[launch.kernel],
                functions[launch.kernel],
                launch.grid,
                tuple(self._buffers[number] for number in launch.buffers),
                launch.sizes,
            )
            for launch in program.launches
        )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        check_not_forked(self._program.kind)  # first, since a fork may have left the lock held
        with self._lock, self._driver.current():
            yield

    def _copies(self, role: str, arrays: Sequence[NDArray[Any]], first: int, count: int) -> list[Copy]:
        wanted = self._nbytes[first : first + count]
        if [a.nbytes for a in arrays] != wanted or not all(a.flags.c_contiguous for a in arrays):
            raise InputError(f"the program's {role} must be contiguous arrays of {wanted} bytes.")
        return [(self._buffers[n], a.ravel().view(np.uint8)) for n, a in enumerate(arrays, first) if a.size]

    def _write_poison(self) -> None:
        program = self._program
        outputs = range(len(program.inputs), len(program.inputs) + len(program.outputs))
        temporaries = range(outputs.stop + len(program.constant_spans), len(self._buffers))
        sizes = {n: self._nbytes[n] for n in (*outputs, *temporaries) if self._nbytes[n]}
        poison = np.full(max(sizes.values(), default=0), 0xFF, np.uint8)
        self._driver.write([(self._buffers[n], poison[:nbytes]) for n, nbytes in sizes.items()])

    def _time(self, calls: tuple[BoundLaunch, ...], repeats: int) -> float:
        if repeats < 1:
            raise InputError(f"repeats must be 1 or more, not {repeats}.")
        if not calls:
            return 0.0
        with self._turn():
            if (calls, repeats) not in self._timers:
                self._timers[calls, repeats] = self._driver.timer(calls * repeats)
            return self._timers[calls, repeats]() / repeats


def close_driver(driver: Driver, kind: GpuKind) -> None:
    if is_forked(kind):
        _inherited.append(driver)
    else:
        driver.close()
