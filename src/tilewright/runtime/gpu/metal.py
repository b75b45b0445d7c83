"""Apple's Metal, through PyObjC. The system compiles each kernel's source as it is loaded."""

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import Metal
import numpy as np
import objc

from tilewright.errors import TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import (
    STAGING_BYTES,
    BoundLaunch,
    Bytes,
    Driver,
    Held,
    TimedReplay,
    fault,
    out_of_memory,
)
from tilewright.runtime.memory import round_up

_BUFFER_SLOTS = 31
_MAX_BLOCKS = 2**31 - 1  # Metal states no limit
_INTEL_WARP = 8  # the narrowest that its compiler picks
_WARP = 32  # only a pipeline knows its own, so each is checked as it is loaded
_UNITS = 8  # Metal does not say: those of an M1


class Mtl(Driver):
    """Buffers are private and reached by copying, since a separate GPU reads shared ones over the bus."""

    def __init__(self, ordinal: int) -> None:
        self._device = _devices()[ordinal]
        self._queue = self._device.newCommandQueue()
        self._buffers: set[Held] = set()
        self._staging: Any = None
        # Since the last `finish`:
        self._commands: Any = None
        self._staged, self._arrivals = 0, list[tuple[Bytes, Any, int]]()

    @staticmethod
    def devices() -> list[Limits]:
        return [_limits(device) for device in _devices()]

    def current(self) -> contextlib.AbstractContextManager[object]:
        # Without a pool, command buffers and all that they refer to would live until the thread ends.
        pool: contextlib.AbstractContextManager[object] = objc.autorelease_pool()
        return pool

    def load(self, kernel: GpuKernel) -> Any:
        device, options = self._device, Metal.MTLCompileOptions.alloc().init()
        options.setFastMathEnabled_(False)
        options.setLanguageVersion_(Metal.MTLLanguageVersion2_3)  # the default follows how Python was built
        library, error = device.newLibraryWithSource_options_error_(kernel.image.decode(), options, None)
        pipeline = None
        if library is not None and (function := library.newFunctionWithName_(kernel.name)) is not None:
            pipeline, error = device.newComputePipelineStateWithFunction_error_(function, None)
        if pipeline is None:
            raise TargetError(
                f"Metal cannot compile kernel '{kernel.name}' for {device.name()}. Update macOS, or choose "
                f"another device.\n{error.localizedDescription() if error else 'The source lacks it.'}"
            )
        for what, needed, limit in (
            ("threads in a block", math.prod(kernel.threads), pipeline.maxTotalThreadsPerThreadgroup()),
            ("threads in a warp", kernel.warp, pipeline.threadExecutionWidth()),
        ):
            if needed > limit:
                raise TargetError(
                    f"kernel '{kernel.name}' needs {needed:,} {what}, and its pipeline on {device.name()} "
                    f"allows {limit:,}. Compile and tune for the target 'metal' on this machine."
                )
        return pipeline

    def allocate(self, nbytes: int) -> Held:
        self._buffers.add(held := Held(self._buffer(nbytes, Metal.MTLResourceStorageModePrivate)))
        return held

    def write(self, buffer: Held, data: Bytes) -> None:
        stage, at = self._stage(data.size)
        _contents(stage, at, data.size)[:] = data
        self.copy(buffer, 0, Held(stage), at, data.size)

    def read(self, buffer: Held, data: Bytes) -> None:
        stage, at = self._stage(data.size)
        self.copy(Held(stage), at, buffer, 0, data.size)
        self._arrivals.append((data, stage, at))

    def copy(self, target: Held, to: int, source: Held, at: int, nbytes: int) -> None:
        with _ended(self._open().blitCommandEncoder()) as encoder:
            blit = encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_
            blit(source.buffer, at, target.buffer, to, round_up(nbytes, 4))

    def clear(self, buffer: Held, nbytes: int) -> None:
        with _ended(self._open().blitCommandEncoder()) as encoder:
            encoder.fillBuffer_range_value_(buffer.buffer, (0, nbytes), 0)

    def play(self, recording: Sequence[BoundLaunch]) -> None:
        # The encoder is serial: each dispatch sees what the last one wrote.
        with _ended(self._open().computeCommandEncoder()) as encoder:
            for call in recording:
                encoder.setComputePipelineState_(call.function)
                for slot, held in enumerate(call.buffers):
                    encoder.setBuffer_offset_atIndex_(held.buffer, 0, slot)
                for slot, size in enumerate(call.sizes, len(call.buffers)):
                    encoder.setBytes_length_atIndex_(struct.pack("q", size), 8, slot)
                grid, threads = Metal.MTLSizeMake(*call.grid), Metal.MTLSizeMake(*call.kernel.threads)
                encoder.dispatchThreadgroups_threadsPerThreadgroup_(grid, threads)

    def finish(self) -> None:
        commands, arrivals = self._commands, self._arrivals
        self._commands, self._arrivals, self._staged = None, [], 0
        if commands is None:
            return
        commands.commit()
        commands.waitUntilCompleted()
        if (error := commands.error()) is not None:
            explain = out_of_memory if error.code() == Metal.MTLCommandBufferErrorOutOfMemory else fault
            raise explain(str(error.localizedDescription()))
        for data, stage, at in arrivals:
            data[:] = _contents(stage, at, data.size)

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        def time() -> float:
            self.play(calls)
            commands = self._commands
            self.finish()
            return float(commands.GPUEndTime() - commands.GPUStartTime())

        return time

    def free(self, buffer: Held) -> None:
        """Each of Metal's objects goes with the last reference to it."""
        self._buffers.discard(buffer)
        buffer.buffer = None

    def close(self) -> None:
        self._staging = None
        for buffer in list(self._buffers):
            self.free(buffer)

    def _open(self) -> Any:
        if self._commands is None:
            self._commands = self._queue.commandBuffer()
        return self._commands

    def _stage(self, nbytes: int) -> tuple[Any, int]:
        """A buffer that the host can reach, and a place in it."""
        start, room, shared = self._staged, round_up(nbytes, 16), Metal.MTLResourceStorageModeShared
        if start + room > STAGING_BYTES:
            return self._buffer(room, shared), 0
        if self._staging is None:
            self._staging = self._buffer(STAGING_BYTES, shared)
        self._staged += room
        return self._staging, start

    def _buffer(self, nbytes: int, storage: int) -> Any:
        fits = nbytes <= self._device.maxBufferLength()
        if not fits or (buffer := self._device.newBufferWithLength_options_(nbytes, storage)) is None:
            raise out_of_memory(f"Metal has no buffer of {nbytes:,} bytes")
        return buffer


DRIVER: type[Driver] = Mtl


def _devices() -> list[Any]:
    """On a Mac with two GPUs, the faster first."""
    if not (devices := list(Metal.MTLCopyAllDevices())):
        raise TargetError("Metal finds no device, as in some virtual machines. Choose another target.")
    return sorted(devices, key=lambda device: bool(device.isLowPower()))


def _limits(device: Any) -> Limits:
    block = device.maxThreadsPerThreadgroup()
    return Limits(
        kind="metal",
        name=str(device.name()),
        arch="",
        warp=_INTEL_WARP if "Intel" in device.name() else _WARP,
        max_threads=int(block.width),
        max_block=(int(block.width), int(block.height), int(block.depth)),
        max_grid=(_MAX_BLOCKS, _MAX_BLOCKS, _MAX_BLOCKS),
        shared_bytes=int(device.maxThreadgroupMemoryLength()),
        max_arguments=_BUFFER_SLOTS,
        units=_UNITS,
        float64=False,
    )


def _contents(buffer: Any, at: int, nbytes: int) -> Bytes:
    return np.frombuffer(buffer.contents().as_buffer(at + nbytes), np.uint8)[at:]


@contextlib.contextmanager
def _ended(encoder: Any) -> Iterator[Any]:
    try:
        yield encoder
    finally:
        encoder.endEncoding()  # even after Ctrl-C: Metal ends the process if an open encoder is dropped
