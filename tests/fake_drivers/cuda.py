"""A stand-in for the functions of `cuda.bindings.driver`, with its real enums, structures and handles."""

import ctypes
import functools
import threading

from cuda.bindings import driver as real

from fake_drivers.machine import Refusal

Status = real.CUresult
REFUSALS = {
    "memory": Status.CUDA_ERROR_OUT_OF_MEMORY,
    "image": Status.CUDA_ERROR_NO_BINARY_FOR_GPU,
    "fault": Status.CUDA_ERROR_ILLEGAL_ADDRESS,
    "injected": Status.CUDA_ERROR_UNKNOWN,
}
_CONTEXT = 0x7D0000000000  # plus the ordinal


def install(machine, module):
    module.__spec__.loader.exec_module(module)
    module.cu = machine.api = Driver(machine)


def entry(method):
    """Results come as the bindings give them: the status and then the value, which is None after an error."""
    assert hasattr(real, method.__name__)

    @functools.wraps(method)
    def call(self, *arguments):
        try:
            result = method(self, *arguments)
        except Refusal as refusal:
            return REFUSALS[refusal.args[0]], None
        return (Status.CUDA_SUCCESS,) if result is None else (Status.CUDA_SUCCESS, result)

    return call


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.capturing = [], None


class Driver:
    def __init__(self, machine):
        self.machine, self.thread = machine, _Thread()
        self.version, self.started, self.retained = real.CUDA_VERSION, False, []
        self.graphs = []  # for each one captured, whether each of its kernels may start early
        self.swept = []  # what was left for the end of its context to free
        self.during_capture = lambda: None

    def __getattr__(self, name):
        assert not name.startswith("cu"), f"the fake lacks {name}"
        return getattr(real, name)

    @property
    def device(self):
        self.machine.check(self.thread.contexts, "this thread has no current context")
        return self.thread.contexts[-1]

    @property
    def idle_device(self):
        """For the calls that would spoil a capture."""
        self.machine.check(not self.thread.capturing, "a forbidden call is made during a capture")
        return self.device

    def get(self, sort, handle):
        return self.machine.get(sort, handle, self.device)

    def enqueue(self, stream, step):
        stream = self.get("stream", stream)
        (stream.captured if stream is self.thread.capturing else stream.steps).append(step)

    def copy(self, buffer, address, nbytes, stream, to_host):
        for block in self.machine.held("pinned block"):
            start, end = block.data.ctypes.data, block.data.ctypes.data + block.data.size
            self.machine.check(not start <= address < end < address + nbytes, "a copy overruns pinned memory")
        self.enqueue(stream, self.machine.copy(buffer, address, nbytes, self.idle_device, to_host))

    def cuInit(self, flags):
        self.started = bool(self.machine.devices)
        return (Status.CUDA_SUCCESS if self.started else Status.CUDA_ERROR_NO_DEVICE,)

    @entry
    def cuDriverGetVersion(self):
        return self.version

    @entry
    def cuDeviceGetCount(self):
        self.machine.check(self.started, "cuInit was not called")
        return len(self.machine.devices)

    @entry
    def cuDeviceGet(self, ordinal):
        self.machine.check(self.started and 0 <= ordinal < len(self.machine.devices), "no such device")
        return real.CUdevice(ordinal)

    @entry
    def cuDeviceGetName(self, length, device):
        return (self.machine.devices[int(device)].name.encode() + b"\0").ljust(length)

    @entry
    def cuDeviceGetAttribute(self, attribute, device):
        limits = self.machine.devices[int(device)]
        return {
            "COMPUTE_CAPABILITY_MAJOR": int(limits.arch[3:-1]),
            "COMPUTE_CAPABILITY_MINOR": int(limits.arch[-1]),
            "WARP_SIZE": limits.warp,
            "MAX_THREADS_PER_BLOCK": limits.max_threads,
            **{f"MAX_BLOCK_DIM_{axis}": n for axis, n in zip("XYZ", limits.max_block)},
            **{f"MAX_GRID_DIM_{axis}": n for axis, n in zip("XYZ", limits.max_grid)},
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": limits.shared_bytes,
            "MULTIPROCESSOR_COUNT": limits.units,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @entry
    def cuDevicePrimaryCtxRetain(self, device):
        self.retained.append(int(device))
        return real.CUcontext(_CONTEXT + int(device))

    @entry
    def cuDevicePrimaryCtxRelease(self, device):
        self.retained.remove(int(device))
        if int(device) not in self.retained:  # the context ends, and all that was made in it
            for thing in self.machine.held():
                if thing.device == int(device):
                    self.swept.append(self.machine.live.pop(thing.handle).sort)

    @entry
    def cuCtxPushCurrent(self, context):
        self.machine.check(int(context) - _CONTEXT in self.retained, "the context was not retained")
        self.thread.contexts.append(int(context) - _CONTEXT)

    @entry
    def cuCtxPopCurrent(self):
        return real.CUcontext(_CONTEXT + self.thread.contexts.pop())

    @entry
    def cuStreamCreate(self, flags):
        self.machine.check(flags == 1, "a blocking stream would wait for other libraries' work")
        return real.CUstream(self.machine.create("stream", self.device, steps=[]))

    @entry
    def cuStreamDestroy(self, stream):
        self.machine.destroy("stream", stream, self.device)

    @entry
    def cuStreamSynchronize(self, stream):
        self.machine.drain(self.machine.get("stream", stream, self.idle_device).steps)

    @entry
    def cuModuleLoadData(self, image):
        return real.CUmodule(self.machine.load_image(image, self.idle_device))

    @entry
    def cuModuleUnload(self, module):
        self.machine.unload(module, self.idle_device)

    @entry
    def cuModuleGetFunction(self, module, name):
        function = self.machine.function(module, name.decode(), self.device)
        self.get("function", function).shared_bytes = 48 << 10
        return real.CUfunction(function)

    @entry
    def cuFuncSetAttribute(self, function, attribute, value):
        wanted = real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        fits = value <= self.machine.devices[self.device].shared_bytes
        self.machine.check(attribute == wanted and fits, f"cannot set {attribute.name} to {value}")
        self.get("function", function).shared_bytes = value

    @entry
    def cuMemAlloc(self, nbytes):
        return real.CUdeviceptr(self.machine.allocate(nbytes, self.idle_device))

    @entry
    def cuMemFree(self, buffer):
        self.machine.destroy("buffer", buffer, self.idle_device)

    @entry
    def cuMemHostAlloc(self, nbytes, flags):
        block = self.machine.allocate(nbytes, self.idle_device, "pinned block")
        return self.get("pinned block", block).data.ctypes.data

    @entry
    def cuMemFreeHost(self, address):
        handles = {block.data.ctypes.data: block.handle for block in self.machine.held("pinned block")}
        self.machine.destroy("pinned block", handles.get(address), self.idle_device)

    @entry
    def cuMemcpyHtoDAsync(self, buffer, address, nbytes, stream):
        self.copy(buffer, address, nbytes, stream, to_host=False)

    @entry
    def cuMemcpyDtoHAsync(self, address, buffer, nbytes, stream):
        self.copy(buffer, address, nbytes, stream, to_host=True)

    @entry
    def cuEventCreate(self, flags):
        return real.CUevent(self.machine.create("event", self.device, time=None))

    @entry
    def cuEventDestroy(self, event):
        self.machine.destroy("event", event, self.device)

    @entry
    def cuEventRecordWithFlags(self, event, stream, flags):
        self.machine.check(flags == bool(self.thread.capturing), "in a graph, only external events keep time")
        self.enqueue(stream, self.machine.stamp(self.get("event", event)))
        self.get("stream", stream).after_kernel = False

    @entry
    def cuEventElapsedTime(self, start, end):
        times = [self.get("event", event).time for event in (start, end)]
        self.machine.check(None not in times, "an event has not happened yet")
        return 1e3 * (times[1] - times[0])

    @entry
    def cuStreamBeginCapture(self, stream, mode):
        local = mode == real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self.machine.check(local, "a global capture forbids other threads to allocate")
        stream = self.thread.capturing = self.machine.get("stream", stream, self.idle_device)
        stream.captured, stream.early, stream.after_kernel = [], [], False

    @entry
    def cuStreamEndCapture(self, stream):
        stream = self.get("stream", stream)
        self.machine.check(stream is self.thread.capturing, "this thread is not capturing that stream")
        self.thread.capturing = None
        self.graphs.append(stream.early)
        return real.CUgraph(self.machine.create("graph", self.device, steps=stream.captured))

    @entry
    def cuLaunchKernelEx(self, config, function, parameters, extra):
        function, stream = self.get("function", function), self.get("stream", config.hStream)
        self.machine.check(stream is self.thread.capturing, "a kernel is launched outside a graph")
        self.machine.check(config.sharedMemBytes <= function.shared_bytes, "no opt-in to that shared memory")
        self.during_capture()
        # The structure is read as the driver reads it: `attrs` would give copies.
        early = config.numAttrs == 1
        if early:
            attribute = ctypes.c_void_p.from_address(config.getPtr() + 40).value
            name, _, value = (ctypes.c_int * 3).from_address(attribute)
            wanted = real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            self.machine.check((name, value) == (wanted, 1), "an unknown launch attribute")
            self.machine.check(stream.after_kernel, "only a kernel can be overlapped")
        stream.early.append(early)
        stream.after_kernel = True
        pointers = (ctypes.c_void_p * function.arguments).from_address(parameters)
        arguments = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        grid, threads = ([getattr(config, f"{of}Dim{axis}") for axis in "XYZ"] for of in ("grid", "block"))
        step = self.machine.launch(function, tuple(grid), tuple(threads), config.sharedMemBytes, arguments)
        self.enqueue(config.hStream, step)

    @entry
    def cuGraphInstantiate(self, graph, flags):
        steps = self.get("graph", graph).steps
        return real.CUgraphExec(self.machine.create("executable graph", self.idle_device, steps=steps))

    @entry
    def cuGraphDestroy(self, graph):
        self.machine.destroy("graph", graph, self.device)

    @entry
    def cuGraphExecDestroy(self, graph):
        self.machine.destroy("executable graph", graph, self.idle_device)

    @entry
    def cuGraphUpload(self, graph, stream):
        self.get("executable graph", graph), self.get("stream", stream)

    @entry
    def cuGraphLaunch(self, graph, stream):
        self.get("stream", stream).steps += self.get("executable graph", graph).steps
