"""A program loaded on a device.

The script runs ahead of the device, and its launches gather into a batch, which goes out when the script
reads a result or ends. The driver records each sequence of kernels once (on CUDA, as a graph). When it comes
again with other sizes or buffers, only the launches that differ are updated. If a whole run depends on its
sizes alone, later runs at those sizes skip the script too.
"""

import enum
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime.gpu import driver as drivers
from tilewright.runtime.gpu.driver import BoundLaunch, Driver, Queue, TimedReplay, out_of_memory, padded
from tilewright.runtime.gpu.program import (
    GpuProgram,
    Interpreter,
    Launch,
    LaunchTemplate,
    exchanged,
    interned,
)
from tilewright.runtime.gpu.tensors import DEFAULT_STREAMS, DeviceOutput, DeviceTensor, GpuId, as_bytes
from tilewright.runtime.memory import new_array
from tilewright.runtime.model import Arrays
from tilewright.runtime.program import FINISHED, ProfileHook

Tensor: TypeAlias = NDArray[Any] | DeviceTensor
_Step: TypeAlias = tuple[int, ...]  # a launch as the script makes it: its template, its grid and its sizes

_MOST_BATCHES, _MOST_PLANS = 8, 64
_MOST_TIMERS = 4096  # a profile has one for each launch
_LONGEST_BATCH = 4096  # launches
_MOST_BYTES = 2**47


class Place(enum.Enum):
    """Where to make an output."""

    HOST, DEVICE = "host", "device"


@dataclass(frozen=True)
class _Plan:
    """What is left to do once the script has ended."""

    steps: list[_Step]
    needed: list[int]  # bytes of each buffer
    shapes: list[tuple[int, ...]]  # of the outputs


@dataclass
class _Batch:
    """A recording, and what its launches were last given."""

    recording: Any
    steps: list[_Step]
    buffers: list[Any]


class GpuExecutable:
    """Safe to call from several threads, which take turns. It holds device memory until it is dropped.

    With `poison`, each run starts with its outputs and temporaries full of 0xFF. That is for tests.
    """

    def __init__(self, program: GpuProgram, *, poison: bool = False) -> None:
        self.program, self.limits, self._poison = program, drivers.check_device(program), poison
        self.script, gpu = interned(program.script), GpuId(program.kind, program.device)
        self.outputs = [DeviceOutput(gpu, spec.dtype) for spec in program.outputs]
        self.least, self.used = program.least_bytes, {k for x in program.templates for k in x.buffers}
        self._most_blocks = [self.limits.most_blocks(kernel.threads) for kernel in program.kernels]
        self._plans: dict[tuple[int, ...], _Plan] = {}  # by the sizes
        self._batches: dict[tuple[int, ...], _Batch] = {}  # by the templates; the latest used is the last
        self._timers: dict[tuple[object, ...], TimedReplay] = {}
        self._clock: Queue | None = None  # the owner of the timers
        self._unfinished: int | None = None  # the stream of a run that was not waited for
        spans = dict(enumerate(program.constant_spans, len(program.inputs) + len(program.outputs)))
        self._room = {k: 0 for k in range(len(self.least)) if k not in spans}  # bytes
        self.buffers: list[Any] = [None] * len(self.least)
        self._queue = Queue(*gpu)
        try:
            with self._queue.turn() as driver:
                self._functions = [driver.load(kernel) for kernel in program.kernels]
            for k, (at, nbytes) in spans.items():
                with self._queue.turn() as driver:  # one by one, so that they are never staged all at once
                    self.buffers[k] = driver.allocate(padded(nbytes))
                    if nbytes:
                        driver.write(self.buffers[k], program.constants[at : at + nbytes])
                        driver.finish()
            with self._queue.turn():
                self.make_room(self.least, (), keep=False)
        except BaseException:
            self._queue.close()  # now, since a traceback would keep the memory from whoever handles the error
            raise

    def call(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int] | _Plan,
        outputs: Sequence[Tensor | Place],
        hook: ProfileHook | None = None,
        stream: int | None = None,
    ) -> list[Tensor] | str:
        """The outputs, or why the run failed. It trusts its arguments, but replaces an output that is unfit.

        With a hook, each launch is made and timed alone. On a `stream`, it waits only if the host has a part.
        """
        tensors = [x for x in (*inputs, *outputs) if isinstance(x, DeviceTensor)]
        is_shared = stream is None and any(x.streams for x in tensors)  # with a library, on its default one
        with self._queue.turn(DEFAULT_STREAMS[self.program.kind] if is_shared else stream) as driver:
            self._catch_up(driver)
            for tensor in tensors:
                tensor.get_ready(driver)
            if self._poison:
                self._write_poison(driver)
            run = _Run(self, driver, inputs, hook)
            if isinstance(plan := sizes if isinstance(sizes, _Plan) else self._plan(run, sizes), str):
                return plan
            results, flags = run.end(plan, outputs)
            if stream is None or run.needs_host:
                driver.finish()
            else:
                self._unfinished = stream
                for x in (*inputs, *results):
                    if isinstance(x, DeviceTensor):
                        x.streams.add(stream)
        return next((message for flag, message in flags if flag[0]), results)

    def run(self, inputs: Arrays, outputs: Arrays) -> str | None:
        """For a program with fixed shapes: fill `outputs` from `inputs`. Returns why it failed, if it did."""
        first_output = len(self.program.inputs)
        _check_arrays("inputs", inputs, self.least[:first_output])
        _check_arrays("outputs", outputs, self.least[first_output : first_output + len(self.program.outputs)])
        views = [x.reshape(spec.shape_with()) for x, spec in zip(outputs, self.program.outputs)]
        result = self.call(inputs, (), views)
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
        with self._queue.turn() as driver:
            self._catch_up(driver)
            return self.clock(launches, self.buffers, repeats) if launches else 0.0

    # What a run asks for, during its turn.

    def make_room(self, needed: Sequence[int], lent: Container[int], keep: bool) -> None:
        """Give each buffer that is not `lent` so many bytes. With `keep`, it keeps what it holds."""
        driver = self._queue.driver
        for k, held in self._room.items():
            if k in lent or (needed[k] <= held and self.buffers[k] is not None):
                continue
            # A buffer that grows for the second time will probably grow again, as one does with a cache.
            room, old = needed[k] + needed[k] // 2 if held > self.least[k] else needed[k], self.buffers[k]
            if old is not None and not (keep and held):
                self.buffers[k], self._room[k] = None, 0
                driver.free(old)
            new = driver.allocate(padded(room))
            if self.buffers[k] is not None:
                driver.copy(new, 0, old, 0, held)
                driver.finish()
                driver.free(old)
            self.buffers[k], self._room[k] = new, room

    def recording(self, steps: list[_Step], buffers: list[Any]) -> Any:
        """Of one or more launches."""
        driver, templates, key = self._queue.driver, self.program.templates, tuple([x[0] for x in steps])

        def bound(step: _Step) -> BoundLaunch:
            return self._bound(templates[step[0]], step[1:4], step[4:], buffers)

        if (batch := self._batches.pop(key, None)) is None:
            if len(self._batches) == _MOST_BATCHES:
                driver.discard(self._batches.pop(next(iter(self._batches))).recording)
            batch = _Batch(driver.record([*map(bound, steps)]), steps, buffers)
        elif batch.steps is not steps or batch.buffers != buffers:
            moved = {k for k, (old, new) in enumerate(zip(batch.buffers, buffers)) if old != new}
            try:
                for position, (old, new) in enumerate(zip(batch.steps, steps)):
                    if old != new or (moved and not moved.isdisjoint(templates[new[0]].buffers)):
                        driver.update(batch.recording, position, bound(new))
            except BaseException:
                driver.discard(batch.recording)  # which is partly the one and partly the other
                raise
            batch.steps, batch.buffers = steps, buffers
        self._batches[key] = batch
        return batch.recording

    def clock(self, launches: tuple[Launch, ...], buffers: Sequence[Any], repeats: int) -> float:
        """Make some launches so many times, and return the mean seconds of a pass."""
        key = launches, repeats, *(buffers[k] for x in launches for k in x.buffers)
        if key not in self._timers:
            if self._clock is None or len(self._timers) == _MOST_TIMERS:
                self._clock, self._timers = Queue(self.program.kind, self.program.device), {}
            calls = [self._bound(x.template, x.grid, x.sizes, buffers) for x in launches]
            self._timers[key] = self._clock.driver.timer(calls * repeats)
        return self._timers[key]() / repeats

    def _plan(self, run: "_Run", sizes: Sequence[int]) -> _Plan | str:
        if run.is_replayable and (known := self._plans.get(tuple(sizes))):
            return known
        plan = run.interpret(sizes)
        if run.is_replayable and not isinstance(plan, str):
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[tuple(sizes)] = plan
        return plan

    def _catch_up(self, driver: Driver) -> None:
        """All runs share the temporaries."""
        if self._unfinished not in (None, driver.stream):
            driver.synchronize()
            self._unfinished = None

    def _bound(
        self, template: LaunchTemplate, grid: Sequence[int], sizes: Sequence[int], buffers: Sequence[Any]
    ) -> BoundLaunch:
        kernel = self.program.kernels[template.kernel]
        for axis, blocks, most in zip("xyz", grid, self._most_blocks[template.kernel]):
            if blocks > most:
                raise InputError(
                    f"at these sizes kernel '{kernel.name}' needs {blocks:,} blocks along {axis}, and "
                    f"{self.limits.name} allows {most:,}. Use smaller inputs, or compile with input_shapes."
                )
        handles = [buffers[k] for k in template.buffers]
        return BoundLaunch(kernel, self._functions[template.kernel], grid, handles, sizes)

    def _write_poison(self, driver: Driver) -> None:
        sizes = {k: n for k, n in self._room.items() if n and k >= len(self.program.inputs)}
        poison = np.full(max(sizes.values(), default=0), 0xFF, np.uint8)
        for k, n in sizes.items():
            driver.write(self.buffers[k], poison[:n])
        driver.finish()


class Resized:
    """An executable's kernels, launched as a program for other fixed shapes says. It holds no memory."""

    def __init__(self, executable: GpuExecutable, program: GpuProgram) -> None:
        self._executable, self._launches = executable, program.fixed_launches
        steps = [tuple(step) for _, *step in program.script if min(step[1:4]) > 0]
        self._plan = _Plan(steps, program.least_bytes, [spec.shape_with() for spec in program.outputs])

    def run(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor | Place], stream: int | None = None
    ) -> list[Tensor]:
        results = self._executable.call(inputs, self._plan, outputs, stream=stream)
        assert not isinstance(results, str)  # a single kernel has no checks
        return results

    def timer(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor | Place]) -> Callable[[int], float]:
        """The kernels are timed in the executable's own buffers, which only the host's arrays go through."""
        self.run(
            [*map(np.asarray, inputs)], [x if isinstance(x, np.ndarray) else Place.HOST for x in outputs]
        )
        return lambda repeats: self._executable.time(repeats, self._launches)


class _Run:
    """One run, and the device as its script sees it."""

    def __init__(
        self, executable: GpuExecutable, driver: Driver, inputs: Sequence[Tensor], hook: ProfileHook | None
    ) -> None:
        self._executable, self._program, self._driver = executable, executable.program, driver
        self._inputs, self._hook = inputs, hook
        self._lent: dict[int, DeviceTensor] = {}  # which kernels use where they lie, in place of our buffers
        for number, x in enumerate(inputs):
            self._lend(number, x)
        self.is_replayable = hook is None  # so far it is one batch, which depends on the sizes alone
        self.needs_host = self._has_sent = False
        self._previous: int | None = None  # the template that was profiled last

    def interpret(self, sizes: Sequence[int]) -> _Plan | str:
        least, inputs = self._executable.least, self._inputs
        self._needed, self._pending = [*(x.nbytes for x in inputs), *least[len(inputs) :]], list[_Step]()
        self._fetched: dict[tuple[int, int], Any] = {}  # since the last launch
        self._script = Interpreter(weakref.proxy(self), [*sizes])  # a cycle would keep the device's memory
        if status := self._script.run(self._executable.script):
            return self._program.refusals[status - 1]
        names = self._script.names
        found = (names[exchanged(k)] for k in range(len(sizes), len(names)))
        return _Plan(self._pending, self._needed, [spec.shape_with(found) for spec in self._program.outputs])

    def end(
        self, plan: _Plan, outputs: Sequence[Tensor | Place]
    ) -> tuple[list[Tensor], list[tuple[NDArray[np.uint8], str]]]:
        """Queue the last batch. Once that has finished, these are the outputs and the checks' flags."""
        results = [self._output(k, *pair) for k, pair in enumerate(zip(outputs, plan.shapes))]
        changed = {k: x for k, x in enumerate(self._inputs) if self._program.inputs[k].in_place}
        for number, x in enumerate(results, len(self._inputs)):
            changed[number] = x
            if not self._has_sent and plan.needed[number] <= x.nbytes:
                self._lend(number, x, is_written=True)
        buffers = self._send(plan.steps, plan.needed)
        flags = [(k, np.zeros(1, np.uint8), text) for k, text in self._program.failures if plan.needed[k]]
        for number, x in (*changed.items(), *((k, flag) for k, flag, _ in flags)):
            if x.size and number not in self._lent:
                self._transfer(buffers[number], x, outwards=True)
        return results, [(flag, text) for _, flag, text in flags]

    # What the script calls.

    def reserve(self, buffer: int, nbytes: int) -> None:
        if nbytes > self._needed[buffer]:
            if nbytes > _MOST_BYTES:
                raise out_of_memory(f"a tensor would have {nbytes:,} bytes")
            self._needed[buffer] = nbytes

    def launch(self, *step: int) -> None:
        if step[1] < 1 or step[2] < 1 or step[3] < 1:
            return
        self._fetched.clear()
        if self._hook:
            self._profile(self._hook, *step)
            return
        # A loop may make any number of launches, but a script without one makes each at most once.
        if len(self._pending) >= _LONGEST_BATCH and len(self._pending) >= len(self._program.templates):
            self._flush()
            self._driver.finish()
        self._pending.append(step)

    def read(self, dtype: str, buffer: int, position: int) -> Any:
        self.is_replayable = False
        given = self._inputs[buffer] if buffer < len(self._inputs) else None
        if isinstance(given, np.ndarray):
            return given.flat[position]
        if (buffer, position) not in self._fetched:
            values = np.empty(position + 1, dtype)
            self._transfer(self._flush()[buffer] if given is None else given.handle, values, outwards=True)
            self._driver.finish()
            self._fetched[buffer, position] = values[position]
        return self._fetched[buffer, position]

    def _flush(self) -> list[Any]:
        steps, self._pending, self.is_replayable = self._pending, [], False
        return self._send(steps, self._needed)

    def _send(self, steps: list[_Step], needed: Sequence[int]) -> list[Any]:
        """Queue the inputs if they have not gone yet, and then some launches. Returns the buffers."""
        executable = self._executable
        executable.make_room(needed, self._lent, keep=self._has_sent)
        buffers = executable.buffers.copy()
        for number, tensor in self._lent.items():
            buffers[number] = tensor.handle
        recording = executable.recording(steps, buffers) if steps else None
        for number, x in enumerate(() if self._has_sent else self._inputs):
            if x.size and number not in self._lent and number in executable.used:
                self._transfer(buffers[number], x, outwards=False)
        if steps:
            self._driver.play(recording)
        self._has_sent = True
        return buffers

    def _transfer(self, buffer: Any, tensor: Tensor, outwards: bool) -> None:
        if isinstance(tensor, DeviceTensor):
            target, source = (tensor.handle, buffer) if outwards else (buffer, tensor.handle)
            self._driver.copy(target, 0, source, 0, tensor.nbytes)
        else:
            self.needs_host = True
            (self._driver.read if outwards else self._driver.write)(buffer, as_bytes(tensor))

    def _lend(self, number: int, x: Tensor, is_written: bool = False) -> None:
        """Kernels assume that a buffer is aligned, and that one which they write overlaps no other."""
        if not isinstance(x, DeviceTensor) or not x.size or (isinstance(x.handle, int) and x.handle % 16):
            return
        if not (is_written and any(map(x.overlaps, self._lent.values()))):
            self._lent[number] = x

    def _output(self, position: int, wanted: Tensor | Place, shape: tuple[int, ...]) -> Tensor:
        dtype = self._program.outputs[position].dtype
        if not isinstance(wanted, Place) and wanted.shape == shape and wanted.dtype == dtype:
            return wanted
        if wanted is Place.DEVICE or isinstance(wanted, DeviceTensor):
            return self._executable.outputs[position].fresh(shape, self._driver)
        return new_array(shape, dtype)

    def _profile(self, hook: ProfileHook, template: int, x: int, y: int, z: int, *sizes: int) -> None:
        """A step's work is counted with its first launch. A copy belongs to no step."""
        buffers, launch = self._flush(), self._program.templates[template].launch((x, y, z), sizes)
        self._driver.finish()
        seconds = self._executable.clock((launch,), buffers, 1)
        previous, self._previous = self._previous, template
        for number, step in enumerate(self._program.steps or ()):
            if template in step.launches:
                work = (0, 0, 0) if previous == template - 1 and previous in step.launches else step.work
                hook(number, *map(self._script.value, work))
                hook(FINISHED, max(round(seconds * 1e9), 1), 0, 0)


def _check_arrays(role: str, arrays: Arrays, nbytes: list[int]) -> None:
    if [x.nbytes for x in arrays] != nbytes or not all(x.flags.c_contiguous for x in arrays):
        raise InputError(f"the program's {role} must be contiguous arrays of {nbytes} bytes.")
