"""A stand-in for the functions of `cuda.bindings.driver`, with its real enums, structures and handles."""

import ctypes
import functools
import struct
import threading
from types import SimpleNamespace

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
        self.contexts = []


class Driver:
    def __init__(self, machine):
        self.machine, self.thread = machine, _Thread()
        self.version, self.started, self.retained = real.CUDA_VERSION, False, []
        self.graphs = []  # for each one instantiated, whether each of its kernels may start early
        self.swept = []  # what was left for the end of its context to free
        self.updates = 0  # of a node
        self.on_each_node = lambda: None

    def __getattr__(self, name):
        assert not name.startswith("cu"), f"the fake lacks {name}"
        return getattr(real, name)

    @property
    def device(self):
        self.machine.check(self.thread.contexts, "this thread has no current context")
        return self.thread.contexts[-1]

    def get(self, sort, handle):
        return self.machine.get(sort, handle, self.device)

    def enqueue(self, stream, step):
        self.machine.stream(stream, self.device).steps.append(step)

    def copy(self, buffer, address, nbytes, stream, to_host):
        for block in self.machine.held("pinned block"):
            start, end = block.data.ctypes.data, block.data.ctypes.data + block.data.size
            self.machine.check(not start <= address < end < address + nbytes, "a copy overruns pinned memory")
        self.enqueue(stream, self.machine.copy(buffer, address, nbytes, self.device, to_host))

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
        self.machine.wait_for(self.machine.stream(stream, self.device))

    @entry
    def cuCtxSynchronize(self):
        self.machine.wait_for_all(self.device)

    @entry
    def cuModuleLoadData(self, image):
        return real.CUmodule(self.machine.load_image(image, self.device))

    @entry
    def cuModuleUnload(self, module):
        self.machine.unload(module, self.device)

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
        return real.CUdeviceptr(self.machine.allocate(nbytes, self.device))

    @entry
    def cuMemFree(self, buffer):
        self.machine.destroy("buffer", buffer, self.device)

    @entry
    def cuMemHostAlloc(self, nbytes, flags):
        block = self.machine.allocate(nbytes, self.device, "pinned block")
        return self.get("pinned block", block).data.ctypes.data

    @entry
    def cuMemFreeHost(self, address):
        handles = {block.data.ctypes.data: block.handle for block in self.machine.held("pinned block")}
        self.machine.destroy("pinned block", handles.get(address), self.device)

    @entry
    def cuMemcpyHtoDAsync(self, buffer, address, nbytes, stream):
        self.copy(buffer, address, nbytes, stream, to_host=False)

    @entry
    def cuMemcpyDtoHAsync(self, address, buffer, nbytes, stream):
        self.copy(buffer, address, nbytes, stream, to_host=True)

    @entry
    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self.enqueue(stream, self.machine.move(target, source, nbytes, self.device))

    @entry
    def cuMemsetD8Async(self, buffer, value, nbytes, stream):
        self.enqueue(stream, self.machine.fill(buffer, value, nbytes, self.device))

    @entry
    def cuEventCreate(self, flags):
        return real.CUevent(self.machine.create("event", self.device, time=None))

    @entry
    def cuEventDestroy(self, event):
        self.machine.destroy("event", event, self.device)

    @entry
    def cuEventElapsedTime(self, start, end):
        times = [self.get("event", event).time for event in (start, end)]
        self.machine.check(None not in times, "an event has not happened yet")
        return 1e3 * (times[1] - times[0])

    @entry
    def cuGraphCreate(self, flags):
        return real.CUgraph(self.machine.create("graph", self.device, nodes=[]))

    def add_node(self, graph, dependencies, count, step, function=None):
        """A node's handle is its graph's, plus its position from 1."""
        graph, after = self.get("graph", graph), [*map(int, dependencies or ())]
        self.machine.check(len(after) == count, "the count of dependencies is wrong")
        graph.nodes.append(SimpleNamespace(step=step, function=function, after=after, is_early=False))
        return real.CUgraphNode(graph.handle + len(graph.nodes))

    def launch(self, parameters):
        """The arguments are copied at once. The structure is read as the driver reads it."""
        self.on_each_node()
        handle, *shape, shared_bytes, pointers, extra = struct.unpack(
            "P7IPP", ctypes.string_at(parameters.getPtr(), 56)
        )
        function = self.get("function", handle)
        self.machine.check(shared_bytes <= function.shared_bytes, "no opt-in to that shared memory")
        self.machine.check(not extra, "the arguments are given in two ways")
        pointers = (ctypes.c_void_p * function.arguments).from_address(pointers)
        arguments = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        step = self.machine.launch(function, tuple(shape[:3]), tuple(shape[3:]), shared_bytes, arguments)
        return step, function

    @entry
    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        return self.add_node(graph, dependencies, count, *self.launch(parameters))

    @entry
    def cuGraphAddEventRecordNode(self, graph, dependencies, count, event):
        return self.add_node(graph, dependencies, count, self.machine.stamp(self.get("event", event)))

    @entry
    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        graph, (source,), (target,), (edge,) = self.get("graph", graph), sources, targets, edges
        earlier, later = (graph.nodes[int(node) - graph.handle - 1] for node in (source, target))
        kind = real.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        wanted = real.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, int(kind), 1
        self.machine.check((edge.from_port, edge.to_port, edge.type, count) == wanted, "an unknown edge")
        self.machine.check(self.version >= 12030, "this driver has no programmatic edges")
        self.machine.check(earlier.function and later.function, "only a kernel can be overlapped")
        later.after, later.is_early = [*later.after, int(source)], True

    cuGraphAddDependencies_v2 = cuGraphAddDependencies

    @entry
    def cuGraphInstantiate(self, graph, flags):
        graph = self.get("graph", graph)
        in_order = all(x.after == [graph.handle + k] * (k > 0) for k, x in enumerate(graph.nodes))
        self.machine.check(graph.nodes and in_order, "a graph's nodes could run in another order")
        self.graphs.append([node.is_early for node in graph.nodes if node.function])
        steps = [node.step for node in graph.nodes]
        return real.CUgraphExec(
            self.machine.create("executable graph", self.device, steps=steps, of=graph.handle)
        )

    @entry
    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        """It changes no launch that is already queued."""
        executable = self.get("executable graph", executable)
        nodes, position = self.get("graph", executable.of).nodes, int(node) - executable.of - 1
        step, function = self.launch(parameters)
        self.machine.check(
            0 <= position < len(nodes) and nodes[position].function is function, "another node"
        )
        executable.steps[position] = step
        self.updates += 1

    @entry
    def cuGraphDestroy(self, graph):
        self.machine.destroy("graph", graph, self.device)

    @entry
    def cuGraphExecDestroy(self, graph):
        self.machine.destroy("executable graph", graph, self.device)

    @entry
    def cuGraphUpload(self, graph, stream):
        self.get("executable graph", graph), self.get("stream", stream)

    @entry
    def cuGraphLaunch(self, graph, stream):
        self.machine.stream(stream, self.device).steps += self.get("executable graph", graph).steps
