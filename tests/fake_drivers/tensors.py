"""Another library on a fake CUDA or ROCm device, which behaves as PyTorch does: all its work is queued."""

import ctypes
import struct

import numpy as np

_DEVICE_TYPES = {"cuda": 2, "rocm": 10}
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Stream:
    def __init__(self, gpu, device=0):
        self.gpu, self.device = gpu, device
        self.cuda_stream = gpu.create("stream", device, steps=[])
        self.record = gpu.live[self.cuda_stream]

    def tensor(self, array, misaligned=False):
        """Its elements arrive only when the stream gets that far."""
        skip = array.itemsize if misaligned else 0
        tensor = Tensor(self, self.gpu.allocate(array.nbytes + skip, self.device) + skip, array)
        tensor.overwrite(array)
        return tensor

    def download(self, tensor):
        """Of any object with DLPack, as this stream sees it."""
        capsule = tensor.__dlpack__(stream=self.cuda_stream)
        fields = struct.unpack("PiiiBBHPPQ", ctypes.string_at(_pointer_of(capsule, b"dltensor"), 48))
        address, *device, rank, code, bits, lanes, shape, _, offset = fields
        assert (*device, lanes) == (_DEVICE_TYPES[self.gpu.devices[0].kind], self.device, 1)
        dtype = {0: f"int{bits}", 1: f"uint{bits}", 2: f"float{bits}", 4: "bfloat16", 6: "bool"}[code]
        array = np.empty(struct.unpack(f"{rank}q", ctypes.string_at(shape, 8 * rank)), dtype)
        target = array.reshape(-1).view(np.uint8)
        self.record.steps.append(self.gpu.move(target, address + offset, array.nbytes, self.device))
        self.gpu.wait_for(self.record)
        return array


class Tensor:
    def __init__(self, stream, address, like):
        self.stream, self.address, self.like = stream, address, like

    def overwrite(self, array):
        gpu, source = self.stream.gpu, array.copy().reshape(-1).view(np.uint8)
        self.stream.record.steps.append(gpu.move(self.address, source, array.nbytes, self.stream.device))

    def __dlpack_device__(self):
        return _DEVICE_TYPES[self.stream.gpu.devices[0].kind], self.stream.device

    def __dlpack__(self, *, stream=None, **_):
        gpu = self.stream.gpu
        if stream != self.stream.cuda_stream:  # which is then made to wait for ours
            gpu.stream(stream, self.stream.device).steps.append(lambda _: gpu.wait_for(self.stream.record))
        capsule = self.like.__dlpack__()
        head = struct.pack("Pii", self.address, *self.__dlpack_device__())
        ctypes.memmove(_pointer_of(capsule, b"dltensor"), head, len(head))
        return capsule
