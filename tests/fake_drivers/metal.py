"""Stand-ins for PyObjC's `Metal` and `objc`. As there, an object lives until its last reference goes."""

import contextlib
import re
import struct
import sys
import threading
import weakref
from collections import namedtuple
from types import SimpleNamespace

import pytest

from fake_drivers.machine import Refusal

Size = namedtuple("Size", "width height depth")
_SHARED, _PRIVATE = 0, 32
_PAGE_FAULT = 3


def install(machine, module):
    machine.api = Metal(machine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "Metal", machine.api)
        patch.setitem(sys.modules, "objc", machine.api)
        module.__spec__.loader.exec_module(module)


def _error(description, code=0):
    return SimpleNamespace(localizedDescription=lambda: description, code=lambda: code)


class _Thread(threading.local):
    pools = 0


class Metal:
    MTLResourceStorageModeShared, MTLResourceStorageModePrivate = _SHARED, _PRIVATE
    MTLCommandBufferErrorOutOfMemory = 8
    MTLSizeMake = Size

    def __init__(self, machine):
        self.machine, self.thread = machine, _Thread()
        self.MTLCompileOptions, self.MTLLanguageVersion2_3 = Options, 0x20003
        self.low_power = ()  # ordinals
        self.pipeline_threads = 1024  # fewer on a real device, for a kernel with many registers

    def MTLCopyAllDevices(self):
        return [Device(self.machine, ordinal) for ordinal in range(len(self.machine.devices))]

    @contextlib.contextmanager
    def autorelease_pool(self):
        self.thread.pools += 1
        try:
            yield
        finally:
            self.thread.pools -= 1


class Options:
    fast_math, version = True, 0x10002

    @classmethod
    def alloc(cls):
        return SimpleNamespace(init=cls)

    def setFastMathEnabled_(self, enabled):
        self.fast_math = enabled

    def setLanguageVersion_(self, version):
        self.version = version


class Resource:
    def __init__(self, machine, handle):
        self.machine, self.handle, self.record = machine, handle, machine.live[handle]
        weakref.finalize(self, machine.live.pop, handle)


class Device:
    def __init__(self, machine, ordinal):
        self.machine, self.ordinal, self.limits = machine, ordinal, machine.devices[ordinal]

    def name(self):
        return self.limits.name

    def isLowPower(self):
        return self.ordinal in self.machine.api.low_power

    def maxThreadsPerThreadgroup(self):
        return Size(*self.limits.max_block)

    def maxThreadgroupMemoryLength(self):
        return self.limits.shared_bytes

    def maxBufferLength(self):
        return self.machine.memory

    def newCommandQueue(self):
        return Queue(self.machine, self.machine.create("queue", self.ordinal))

    def newBufferWithLength_options_(self, nbytes, storage):
        self.machine.check(nbytes <= self.maxBufferLength(), "Metal asserts on so large a buffer")
        try:
            buffer = Buffer(self.machine, self.machine.allocate(nbytes, self.ordinal))
        except Refusal:
            return None
        buffer.storage = storage
        return buffer

    def newLibraryWithSource_options_error_(self, text, options, error):
        self.machine.check(isinstance(text, str) and error is None, "PyObjC takes a string and None")
        self.machine.check(not options.fast_math, "fast math drops NaNs and infinities")
        self.machine.check(options.version >= 0x20003, "the language is too old for 64-bit arguments")
        if "#include <metal_stdlib>" not in text or re.search(r"\bdouble\b", text):
            return None, _error("program_source:1:1: error: this is not Metal")
        return SimpleNamespace(newFunctionWithName_=lambda name: self.machine.signature(text, name)), None

    def newComputePipelineStateWithFunction_error_(self, function, error):
        return Pipeline(self.machine, self.machine.create("function", self.ordinal, **function)), None


class Buffer(Resource):
    def length(self):
        return self.record.data.size

    def contents(self):
        self.machine.check(self.storage == _SHARED, "the host cannot reach a private buffer")
        return self

    def as_buffer(self, nbytes):
        self.machine.check(nbytes <= self.length(), "a view overruns its buffer")
        return self.record.data[:nbytes].data


class Pipeline(Resource):
    def maxTotalThreadsPerThreadgroup(self):
        return self.machine.api.pipeline_threads

    def threadExecutionWidth(self):
        return self.machine.devices[self.record.device].warp


class Queue(Resource):
    def commandBuffer(self):
        self.machine.check(self.machine.api.thread.pools, "with no autorelease pool, command buffers leak")
        return Commands(self.machine, self.record.device)


class Commands:
    def __init__(self, machine, device):
        self.machine, self.device, self.state, self.steps, self.failure = machine, device, "open", [], None
        self.kept = []  # it holds on to its buffers until it has run

    def move(self, before, after):
        self.machine.check(self.state == before, f"a command buffer is {self.state}, not {before}")
        self.state = after

    def blitCommandEncoder(self):
        return BlitEncoder(self)

    def computeCommandEncoder(self):
        return ComputeEncoder(self)

    def commit(self):
        self.move("open", "committed")

    def waitUntilCompleted(self):
        self.move("committed", "completed")
        self.start = self.machine.clock
        try:
            self.machine.drain(self.steps)
        except Refusal:
            self.failure = _error("Caused GPU Address Fault Error", _PAGE_FAULT)
        self.end, self.kept = self.machine.clock, []

    def error(self):
        return self.failure

    def GPUStartTime(self):
        return self.start

    def GPUEndTime(self):
        return self.end


class Encoder:
    def __init__(self, commands):
        commands.move("open", "encoding")
        self.commands, self.machine, self.slots = commands, commands.machine, {}

    def add(self, step):
        self.commands.move("encoding", "encoding")
        self.commands.steps.append(step)

    def endEncoding(self):
        self.commands.move("encoding", "open")


class BlitEncoder(Encoder):
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(self, source, at, target, to, nbytes):
        self.machine.check(at % 4 == to % 4 == nbytes % 4 == 0, "macOS copies only multiples of 4 bytes")
        self.commands.kept += source, target
        self.add(self.machine.move(target.handle + to, source.handle + at, nbytes, self.commands.device))

    def fillBuffer_range_value_(self, buffer, span, value):
        self.machine.check(span[0] % 4 == span[1] % 4 == 0, "macOS fills only multiples of 4 bytes")
        self.add(self.machine.fill(buffer.handle + span[0], value, span[1], self.commands.device))


class ComputeEncoder(Encoder):
    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, slot):
        self.machine.check(offset == 0 and slot < 31, "a buffer is bound in part, or past the last slot")
        self.slots[slot] = buffer.handle

    def setBytes_length_atIndex_(self, data, nbytes, slot):
        self.machine.check(len(data) == nbytes == 8 and slot < 31, "a size is not a long in a slot")
        (self.slots[slot],) = struct.unpack("q", data)

    def dispatchThreadgroups_threadsPerThreadgroup_(self, grid, threads):
        function = self.machine.get("function", self.pipeline.handle, self.commands.device)
        fits = threads.width * threads.height * threads.depth <= self.pipeline.maxTotalThreadsPerThreadgroup()
        self.machine.check(fits, "a threadgroup is too large for its pipeline")
        arguments = [self.slots[slot] for slot in range(function.arguments)]
        self.add(self.machine.launch(function, tuple(grid), tuple(threads), 0, arguments))
