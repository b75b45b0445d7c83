"""WebGPU, through wgpu. `webgpu_limits.py` says how a kernel is called."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import wgpu

from tilewright.errors import Error, InputError, TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import BoundLaunch, Bytes, Driver, Held, TimedReplay, fault, out_of_memory
from tilewright.runtime.gpu.webgpu_limits import LIMITS, MOST_BLOCKS, MOST_BUFFERS, UNIFORM_WORDS
from tilewright.runtime.memory import round_up

_SIZE_LIMITS = ("max-buffer-size", "max-storage-buffer-binding-size")
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_ORDER = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")

# Once a thread has taken 65,535 steps of loops, llvmpipe ends each of its loops after one step, and says
# nothing. So there a kernel ends with a loop of two steps, and raises a flag if it took fewer.
_FLAG_BINDING = MOST_BUFFERS + 1
_LAST_LOOP = f"""\
  var tw_steps = 0;
  while (tw_steps < 2 + tw_sizes[{UNIFORM_WORDS // 4 - 1}].w) {{ tw_steps++; }}
  if (tw_steps < 2) {{ tw_flag = 1; }}
}}
@group(0) @binding({_FLAG_BINDING}) var<storage, read_write> tw_flag: i32;
"""


@dataclass(frozen=True)
class _Dispatch:
    pipeline: Any
    bindings: Any
    grid: tuple[int, int, int]


class WebGpu(Driver):
    def __init__(self, ordinal: int) -> None:
        self._buffers: set[Held] = set()
        with self.current():
            self._device = _device(ordinal)
            self._queue = self._device.queue
            self._flag = Held(self._device.create_buffer(size=16, usage=_USAGE))
            self._cuts_loops = "llvmpipe" in _adapters()[ordinal].info["device"]

    @staticmethod
    def devices() -> list[Limits]:
        return [replace(LIMITS, name=adapter.info["device"]) for adapter in _adapters()]

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _explained()

    def load(self, kernel: GpuKernel) -> Any:
        code = kernel.image.decode()
        if self._cuts_loops:
            code = code.removesuffix("}\n") + _LAST_LOOP
        try:
            module = self._device.create_shader_module(code=code)
            return self._device.create_compute_pipeline(layout="auto", compute={"module": module})
        except wgpu.GPUError as error:
            raise TargetError(
                f"WebGPU cannot compile kernel '{kernel.name}'. Update wgpu and the GPU's driver, or choose "
                f"another target.\n{error}"
            ) from error

    def allocate(self, nbytes: int) -> Held:
        most = min(2**31 - 1, *(self._device.limits[name] for name in _SIZE_LIMITS))
        if nbytes > most:
            raise out_of_memory(f"a tensor has {nbytes:,} bytes, and this WebGPU device allows {most:,}")
        self._buffers.add(held := Held(self._device.create_buffer(size=nbytes, usage=_USAGE)))
        return held

    def write(self, buffer: Held, data: Bytes) -> None:
        self._queue.write_buffer(
            buffer.buffer, 0, np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
        )

    def read(self, buffer: Held, data: Bytes) -> None:
        words = self._queue.read_buffer(buffer.buffer, 0, round_up(data.size, 4))
        data[:] = np.frombuffer(words, np.uint8, data.size)

    def copy(self, target: Held, to: int, source: Held, at: int, nbytes: int) -> None:
        if target is not source:  # which is so for a tensor that is both given and asked for
            with self._commands() as encoder:
                encoder.copy_buffer_to_buffer(source.buffer, at, target.buffer, to, round_up(nbytes, 4))

    def clear(self, buffer: Held, nbytes: int) -> None:
        with self._commands() as encoder:
            encoder.clear_buffer(buffer.buffer, 0, nbytes)

    def record(self, calls: Sequence[BoundLaunch]) -> list[_Dispatch]:
        return list(map(self._dispatch, calls))

    def update(self, recording: list[_Dispatch], position: int, call: BoundLaunch) -> None:
        recording[position] = self._dispatch(call)

    def play(self, recording: Sequence[_Dispatch]) -> None:
        with self._commands() as encoder:
            work = encoder.begin_compute_pass()
            for dispatch in recording:
                work.set_pipeline(dispatch.pipeline)
                work.set_bind_group(0, dispatch.bindings)
                work.dispatch_workgroups(*dispatch.grid)
            work.end()

    def finish(self) -> None:
        if any(self._queue.read_buffer(self._flag.buffer)):  # a read waits for all before it
            self.clear(self._flag, 16)
            raise TargetError(
                "a kernel's loops take more than 65,535 steps, and llvmpipe, the software adapter, stops "
                "there. Use smaller inputs, a GPU, or the target 'cpu'."
            )

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        """By the host's clock, since a device need not have one."""
        recording = self.record(calls)

        def seconds() -> float:
            start = time.perf_counter()
            self.play(recording)
            self.finish()
            return time.perf_counter() - start

        return seconds

    def free(self, buffer: Held) -> None:
        self._buffers.discard(buffer)
        buffer.buffer = None  # which releases it, once no recording has it

    def close(self) -> None:
        for buffer in list(self._buffers):
            self.free(buffer)

    @contextlib.contextmanager
    def _commands(self) -> Iterator[Any]:
        yield (encoder := self._device.create_command_encoder())
        self._queue.submit([encoder.finish()])

    def _dispatch(self, call: BoundLaunch) -> _Dispatch:
        (x, y, z), words = call.grid, np.zeros(UNIFORM_WORDS, np.int32)
        z *= -(-x // MOST_BLOCKS)
        if z > MOST_BLOCKS or any(abs(n) >= 2**31 for n in call.sizes):
            raise InputError(
                f"at these sizes kernel '{call.kernel.name}' would count beyond 32 bits, which WebGPU "
                "cannot. Use smaller inputs, or the target 'cpu'."
            )
        words[: 1 + len(call.sizes)] = x, *call.sizes
        uniform = self._device.create_buffer_with_data(data=words, usage=wgpu.BufferUsage.UNIFORM)
        buffers = dict(enumerate([uniform, *(held.buffer for held in call.buffers)]))
        if self._cuts_loops:
            buffers[_FLAG_BINDING] = self._flag.buffer
        entries = [{"binding": k, "resource": {"buffer": buffer}} for k, buffer in buffers.items()]
        bindings = self._device.create_bind_group(
            layout=call.function.get_bind_group_layout(0), entries=entries
        )
        return _Dispatch(call.function, bindings, (min(x, MOST_BLOCKS), y, z))


DRIVER: type[Driver] = WebGpu


@functools.cache
def _adapters() -> list[Any]:
    """GPUs first. OpenGL's fall short of WebGPU."""
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    if not found:
        raise TargetError(
            "WebGPU finds no adapter. Install your GPU's Vulkan driver, or Mesa's (mesa-vulkan-drivers) to "
            "run on the CPU. Or choose another target."
        )
    ranks = {kind: rank for rank, kind in enumerate(_ORDER)}
    return sorted(found, key=lambda x: ranks.get(x.info["adapter_type"], ranks["Unknown"]))


@functools.cache
def _device(ordinal: int) -> Any:
    adapter = _adapters()[ordinal]
    wanted = (*_SIZE_LIMITS, "max-storage-buffers-per-shader-stage")
    return adapter.request_device_sync(required_limits={name: adapter.limits[name] for name in wanted})


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError as error:
        if isinstance(error, MemoryError) or "memory" in str(error).lower():
            raise out_of_memory(str(error)) from error
        if "lost" in str(error):
            raise fault(str(error)) from error
        raise Error(f"WebGPU failed: {error}. Update wgpu and the GPU's driver.") from error
