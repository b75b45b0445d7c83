"""Apple's Metal, through PyObjC. The system compiles each kernel's source as it is loaded."""

import contextlib
import math
import struct
from collections.abc import Sequence
from typing import Any

import Metal
import numpy as np
import objc
from numpy.typing import NDArray

from tilewright.errors import TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import BoundLaunch, Copy, Driver, Replay, TimedReplay, fault, out_of_memory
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

    def allocate(self, nbytes: int) -> Any:
        return self._buffer(nbytes, Metal.MTLResourceStorageModePrivate)

    def write(self, copies: Sequence[Copy]) -> None:
        for copy in copies:  # one by one, so that the weights are never staged all at once
            with self.current():
                self.runner(())([copy], ())

    def runner(self, calls: Sequence[BoundLaunch]) -> Replay:
        stages: list[Any] = []

        def run(writes: Sequence[Copy], reads: Sequence[Copy]) -> None:
            if not stages:
                shared = Metal.MTLResourceStorageModeShared
                stages.extend([self._buffer(round_up(data.size, 4), shared) for _, data in (*writes, *reads)])
            incoming, outgoing = list(zip(writes, stages)), list(zip(reads, stages[len(writes) :]))
            for (_, data), stage in incoming:
                _contents(stage, data.size)[:] = data
            commands = self._queue.commandBuffer()
            _encode_copies(commands, [(stage, buffer, stage.length()) for (buffer, _), stage in incoming])
            _encode_calls(commands, calls)
            _encode_copies(commands, [(buffer, stage, stage.length()) for (buffer, _), stage in outgoing])
            _finish(commands)
            for (_, data), stage in outgoing:
                data[:] = _contents(stage, data.size)

        return run

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        def time() -> float:
            commands = self._queue.commandBuffer()
            _encode_calls(commands, calls)
            _finish(commands)
            return float(commands.GPUEndTime() - commands.GPUStartTime())

        return time

    def close(self) -> None:
        """Each of Metal's objects goes with the last reference to it."""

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


def _contents(buffer: Any, nbytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(buffer.contents().as_buffer(nbytes), np.uint8)


def _encode_copies(commands: Any, copies: Sequence[tuple[Any, Any, int]]) -> None:
    """macOS copies only multiples of 4 bytes."""
    if copies:
        encoder = commands.blitCommandEncoder()
        for source, target, nbytes in copies:
            encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(source, 0, target, 0, nbytes)
        encoder.endEncoding()


def _encode_calls(commands: Any, calls: Sequence[BoundLaunch]) -> None:
    if not calls:
        return
    encoder = commands.computeCommandEncoder()  # serial: each dispatch sees what the last one wrote
    try:
        for call in calls:
            encoder.setComputePipelineState_(call.function)
            for slot, buffer in enumerate(call.buffers):
                encoder.setBuffer_offset_atIndex_(buffer, 0, slot)
            for slot, size in enumerate(call.sizes, len(call.buffers)):
                encoder.setBytes_length_atIndex_(struct.pack("q", size), 8, slot)
            grid, threads = Metal.MTLSizeMake(*call.grid), Metal.MTLSizeMake(*call.kernel.threads)
            encoder.dispatchThreadgroups_threadsPerThreadgroup_(grid, threads)
    finally:
        encoder.endEncoding()  # even after Ctrl-C: Metal ends the process if an open encoder is dropped


def _finish(commands: Any) -> None:
    commands.commit()
    commands.waitUntilCompleted()
    if (error := commands.error()) is not None:
        explain = out_of_memory if error.code() == Metal.MTLCommandBufferErrorOutOfMemory else fault
        raise explain(str(error.localizedDescription()))
